/* Holds every call while the process is parked.
 *
 * The driver holds most calls itself, but crashes on some. And only here can we see that one is waiting. */
#include <errno.h>

#include "shim.h"

#define REFUSAL SECOND /* a framework makes more calls on its way to raising the error */

atomic_bool gate_is_closed __attribute__((used)); /* gated.c reads it in assembly */
static cell refused_until_ns;

/* For elbowroom.available(), which should not bring a process back merely to ask. */
EXPORT int elbowroom_is_parked(void) { return gate_is_closed; }

static int refusal(void) {
    if (park_is_exiting) return CUDA_DEINITIALIZED; /* it need not come back merely to tidy up */
    if (shared_page->place == PLACE_STRANDED) return CUDA_CONTEXT_IS_DESTROYED;
    return now_ns() < refused_until_ns ? CUDA_OUT_OF_MEMORY : CUDA_SUCCESS;
}

static int own_gpu(void) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (shared_page->gpus[gpu].contexts) return gpu;
    return 0;
}

int gate_wait(void) {
    if (!process_is_attached()) return CUDA_NOT_INITIALIZED; /* as the driver answers a forked child */
    int saved_errno = errno, result = CUDA_SUCCESS;
    struct pending pending = {0};
    for (;;) {
        uint32_t bell = shared_page->bell;
        if (!gate_is_closed || (result = refusal())) break;
        park_knocked_ns = now_ns();
        if (request_knock(&pending, own_gpu()) == VERDICT_FAIL) refused_until_ns = now_ns() + REFUSAL;
        else process_sleep(bell, POLL);
    }
    request_withdraw(&pending);
    errno = saved_errno;
    return result;
}
