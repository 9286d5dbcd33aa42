/* Finds what rules out moving the process's memory. With a blocker, new allocations are the driver's own. */
#include <dirent.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "intercept/intercept.h"
#include "ipc/ipc.h"
#include "move/move.h"

/* These reach the GPU through the driver's private functions, which pass no barrier. */
static const char *const private_users[] = {"/libnvcuvid.", "/libnvidia-encode.", "/libnvoptix.",
                                            "/libnvidia-opticalflow.", "/libnvidia-fbc."};
/* These let other hardware reach physical memory, and need no CUDA call to begin doing so. */
static const char *const direct_devices[] = {"/dev/infiniband/", "/dev/cxi", "/dev/hfi1", "/dev/gdrdrv",
                                             "/dev/nvidia-fs"};

static atomic_u64 blockers;

/* No supervisor translates this setting for a standalone process. */
static bool user_opts_out(void) {
    static const char *const words[] = {"1", "true", "yes", "on"};
    const char *value = getenv("_ELBOWROOM_JOB") ? NULL : getenv("ELBOWROOM_NO_PARK");
    for (size_t index = 0; value && index < COUNT(words); index++)
        if (strcasecmp(value, words[index]) == 0) return true;
    return false;
}

/* Read at load, before the program can clear it, and again at the first use of a GPU: a Ray task loads us
 * before it has been given its job. */
__attribute__((constructor)) static void read_environment(void) {
    if (getenv("_ELBOWROOM_NO_PARK") || user_opts_out()) blockers |= BLOCKER_OPTED_OUT;
    if (getenv("CUDA_INJECTION64_PATH") || getenv("NV_SANITIZER_INJECTION_PORT_BASE") ||
        getenv("NV_NSIGHT_INJECTION_PORT_BASE"))
        blockers |= BLOCKER_TOOL;
}

void blockers_publish(void) { shared_page->park_blockers |= blockers; }

void blockers_add(enum park_blocker blocker) {
    blockers |= blocker;
    if (process_is_attached()) blockers_publish();
}

static bool contains_any(const char *text, const char *const parts[], size_t count) {
    for (size_t index = 0; index < count; index++)
        if (strstr(text, parts[index])) return true;
    return false;
}

static int is_private_user(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    return contains_any(library->dlpi_name, private_users, COUNT(private_users));
}

static void look_at_libraries(void) {
    static atomic_u64 searched_loads;
    uint64_t loads = count_library_loads();
    if (loads == searched_loads) return;
    if (dl_iterate_phdr(is_private_user, NULL)) blockers_add(BLOCKER_DIRECT_ACCESS);
    searched_loads = loads;
}

static void look_at_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    if (!folder) return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        char path[32] = "";
        if (readlinkat(dirfd(folder), entry->d_name, path, sizeof path - 1) > 0 &&
            contains_any(path, direct_devices, COUNT(direct_devices)))
            blockers_add(BLOCKER_DIRECT_ACCESS);
    }
    closedir(folder);
}

static void look_at_gpus(void) {
    static atomic_bool has_looked;
    if (has_looked) return;
    read_environment();
    blockers_publish();
    if (!peers_allow_blocks()) blockers_add(BLOCKER_SEVERAL_GPUS);
    /* WSL limits pinned memory, and pages the GPU's out by itself. */
    else if (!blocks_are_supported() || !access("/dev/dxg", F_OK)) blockers_add(BLOCKER_UNSUPPORTED);
    has_looked = true;
}

bool blockers_allow_movable_memory(int gpu) {
    if (gpu < 0 || blockers) return false;
    if (!peers_claim(gpu)) return blockers_add(BLOCKER_SEVERAL_GPUS), false;
    look_at_gpus();
    look_at_libraries();
    return !blockers;
}

bool blockers_allow_a_move(void) {
    look_at_descriptors();
    return contexts_any() && blockers_allow_movable_memory(movable_gpu) && !shared_page->park_blockers;
}
