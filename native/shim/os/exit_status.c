/* Records the exit status of a script's program for the governor, which is not its parent.
 *
 * The preloaded library does it for a launcher, which never loads the shim. The shim does it in case the
 * script has replaced LD_PRELOAD. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "os/os.h"

static char runtime_folder[sizeof(struct sockaddr_un)];

/* The governor has made this file if it wants the status. This may run in a signal handler. */
void exit_status_record(int status) {
    if (!*runtime_folder) return;
    char text[sizeof runtime_folder + 32];
    snprintf(text, sizeof text, "%s/status-%d", runtime_folder, (int)getpid());
    int file = open(text, O_WRONLY | O_TRUNC | O_CLOEXEC | O_NOFOLLOW);
    if (file < 0) return;
    ssize_t written = write(file, text, (size_t)snprintf(text, sizeof text, "%d", status & 0xff));
    (void)written;
    close(file);
}

static void on_exit_called(int status, void *unused) { (void)unused, exit_status_record(status); }

__attribute__((constructor)) static void watch(void) {
    const char *job = getenv("_ELBOWROOM_JOB"), *socket = job ? strchr(job, '/') : NULL;
    if (!socket || !getenv("_ELBOWROOM_GPUS")) return;
    snprintf(runtime_folder, sizeof runtime_folder, "%.*s", (int)(strrchr(socket, '/') - socket), socket);
    on_exit(on_exit_called, NULL);
}
