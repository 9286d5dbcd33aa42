/* The preloaded library's stand-in for _exit, as Python's os._exit calls it, which runs no exit handler. */
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/os.h"

static void (*next_exit)(int); /* a sanitizer has one of its own */

__attribute__((constructor)) static void find_next(void) { next_exit = dlsym(RTLD_NEXT, "_exit"); }

EXPORT void _exit(int status) {
    exit_status_record(status);
    if (next_exit) next_exit(status);
    for (;;) syscall(SYS_exit_group, status);
}

EXPORT void _Exit(int status) { _exit(status); }
