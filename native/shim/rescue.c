/* Empties this process's own caches, cheapest first, until a call succeeds. helper.py has the rungs. */
#include <string.h>

#include "shim.h"

#define MOST_REPEATS 8
#define LIMIT (30 * SECOND) /* no further rung is begun after this */

static bool ask(struct errand *errand, const struct need *need, struct rescue *rescue) {
    errand->gpu = need->gpu;
    errand->holds_torch_lock = rescue->holds_torch_lock;
    rescue->obstacle = helper_ask(errand);
    if (errand->where[0]) memcpy(rescue->where, errand->where, WHERE_SIZE);
    return rescue->obstacle == OBSTACLE_NONE;
}

int rescue_call(struct call *call, const struct need *need, struct rescue *rescue, bool thoroughly) {
    bool is_hopeless = need->bytes > process_gpu_total(need->gpu);
    if (is_hopeless || capture_is_under_way()) {
        ask(&(struct errand){.task = TASK_WHERE}, need, rescue);
        rescue->obstacle = is_hopeless ? OBSTACLE_NONE : OBSTACLE_CAPTURE;
        return is_hopeless ? CUDA_OUT_OF_MEMORY : retry_attempt(call, need);
    }
    uint64_t deadline = now_ns() + LIMIT, freed_before = memory_freed_bytes;
    bool has_more = true;
    for (int rung = 0, highest = 0, repeats = 0;;) {
        struct errand errand = {.task = TASK_RECLAIM, .rung = rung};
        bool served = ask(&errand, need, rescue);
        uint64_t freed = memory_freed_bytes - freed_before;
        freed_before += freed;
        /* Not their sum: a block that goes back to a pool is counted again when the pool is trimmed. */
        if (errand.trimmed_bytes > freed) freed = errand.trimmed_bytes;
        rescue->reclaimed_bytes += freed;
        /* The next call, at least, finds room: this is done once we have let go of the GIL. */
        if (rescue->obstacle == OBSTACLE_GIL)
            helper_leave((struct errand){.task = TASK_RECLAIM, .gpu = need->gpu});

        int result = retry_attempt(call, need);
        if (result != CUDA_OUT_OF_MEMORY || !served || now_ns() > deadline) return result;
        if (rung == highest) has_more = errand.has_more && thoroughly;
        if (freed && repeats++ < MOST_REPEATS) rung = 0; /* another thread may have cached it again */
        else if (has_more) rung = ++highest;
        else return result;
    }
}
