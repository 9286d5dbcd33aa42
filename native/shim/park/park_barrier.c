/* Holds every call while the process is parked.
 *
 * The driver holds most calls itself, but crashes on some. And only here can we see that one is waiting. */
#include <errno.h>

#include "intercept/intercept.h"
#include "ipc/ipc.h"
#include "park/park.h"

#define FAIL_FOR SECOND /* a framework makes more calls on its way to raising the error */

atomic_bool barrier_is_closed __attribute__((used)); /* passthrough.c reads it in assembly */
static atomic_u64 fail_until_ns;

/* For elbowroom.available(), which should not restore a process merely to ask. */
EXPORT int elbowroom_is_parked(void) { return barrier_is_closed; }

/* Returns the error with which a call fails instead of waiting, or 0. */
static int immediate_error(void) {
    if (park_is_exiting) return CUDA_ERROR_DEINITIALIZED; /* no restore merely to clean up */
    if (shared_page->residency == RESIDENCY_RESTORE_FAILED) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return now_ns() < fail_until_ns ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

static int own_gpu(void) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (shared_page->gpus[gpu].contexts) return gpu;
    return 0;
}

int barrier_wait(void) {
    if (!process_is_attached()) return CUDA_ERROR_NOT_INITIALIZED; /* as the driver answers a forked child */
    int saved_errno = errno, result = CUDA_SUCCESS;
    struct pending pending = {0};
    for (;;) {
        uint32_t futex = shared_page->futex;
        if (!barrier_is_closed || (result = immediate_error())) break;
        park_restore_wanted_ns = now_ns();
        if (request_restore(&pending, own_gpu()) == ANSWER_FAIL) fail_until_ns = now_ns() + FAIL_FOR;
        else process_sleep(futex, POLL);
    }
    request_withdraw(&pending);
    errno = saved_errno;
    return result;
}
