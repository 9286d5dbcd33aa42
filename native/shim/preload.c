/* Preloaded into every program of a job, in case a script has changed LD_LIBRARY_PATH.
 *
 * The shim is normally found through that path, so programs that never use the GPU never load the
 * driver. If our folder is no longer first in it, we load the shim now, and its soname wins later lookups.
 * If the path has gained another driver, such as a forward-compatibility package's, the shim gets that. */
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/driver_search.h"

#define PLACEHOLDER "libelbowroom-driver.so"

static bool load(const char *folder, size_t length, const char *name) {
    char path[PATH_MAX];
    if (join(path, folder, length, name) && dlopen(path, RTLD_LAZY)) return true;
    dlerror();
    return false;
}

/* Loads the shim through links of its own to `driver`, in a folder within ours, unless it has that anyway. */
static bool load_with(const char *folder, size_t length, const char *driver) {
    char path[PATH_MAX], other[PATH_MAX], name[32];
    if (!join(path, folder, length, PLACEHOLDER) || (realpath(path, other) && !strcmp(other, driver)))
        return false;
    uint64_t hash = 0;
    for (const char *at = driver; *at; at++) hash = (hash ^ (unsigned char)*at) * 0x100000001b3ull;
    snprintf(name, sizeof name, "driver-%016llx", (unsigned long long)hash);
    if (!join(other, folder, length, name)) return false;
    mkdir(other, 0700);
    length = strlen(other);
    if (join(path, other, length, PLACEHOLDER) && symlink(driver, path) && access(path, F_OK)) return false;
    if (join(path, other, length, DRIVER) && symlink("../" DRIVER, path) && access(path, F_OK)) return false;
    return load(other, length, DRIVER);
}

__attribute__((constructor)) static void preload(void) {
    Dl_info self;
    const char *slash = dladdr((void *)preload, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (!slash) return;
    const char *folder = self.dli_fname, *search = getenv("LD_LIBRARY_PATH");
    size_t length = (size_t)(slash - folder);
    char driver[PATH_MAX];
    int saved_errno = errno;
    bool is_loaded = search && !getenv("ELBOWROOM_SIMULATE") && find_driver(search, driver) &&
                     load_with(folder, length, driver);
    if (!search || strncmp(search, folder, length) || (search[length] != ':' && search[length])) {
        if (!is_loaded) load(folder, length, DRIVER);
        load(folder, length, "libnvidia-ml.so.1");
    }
    errno = saved_errno;
}
