/* Records the exit status of a script's program for the governor, which is not its parent.
 *
 * The preloaded library does it for a launcher, which never loads the shim. The shim does it in case the
 * script has replaced LD_PRELOAD. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "os/os.h"

static char runtime_folder[sizeof(struct sockaddr_un)];

/* The governor has made this file if it wants the status. */
static void record(int status, void *unused) {
    (void)unused;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/status-%d", runtime_folder, (int)getpid());
    int file = open(path, O_WRONLY | O_TRUNC | O_CLOEXEC | O_NOFOLLOW);
    if (file < 0) return;
    dprintf(file, "%d", status & 0xff);
    close(file);
}

__attribute__((constructor)) static void watch(void) {
    const char *job = getenv("_ELBOWROOM_JOB"), *socket = job ? strchr(job, '/') : NULL;
    if (!socket || !getenv("_ELBOWROOM_GPUS")) return;
    snprintf(runtime_folder, sizeof runtime_folder, "%.*s", (int)(strrchr(socket, '/') - socket), socket);
    on_exit(record, NULL);
}
