/* Empties this process's own caches, cheapest first, until a call succeeds. helper.py has the stages. */
#include <string.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"

#define MOST_REPEATS 8
#define LIMIT (30 * SECOND) /* no further stage is begun after this */
#define VAIN_PAUSE 20       /* times as long as it took */

static atomic_u64 vain_until_ns;

bool rescue_was_lately_in_vain(void) { return now_ns() < vain_until_ns; }

static bool ask(struct helper_call *asked, const struct need *need, struct rescue *rescue) {
    asked->request.gpu = need->gpu;
    asked->holds_torch_lock = rescue->holds_torch_lock;
    rescue->obstacle = helper_ask(asked);
    if (asked->reply.where[0]) memcpy(rescue->where, asked->reply.where, WHERE_SIZE);
    return rescue->obstacle == OBSTACLE_NONE;
}

int rescue_call(struct call *call, const struct need *need, struct rescue *rescue, bool thoroughly) {
    rescue->began_ns = now_ns();
    bool is_hopeless = !fallback_could_fit(need);
    if (is_hopeless || capture_is_under_way()) {
        ask(&(struct helper_call){.request.op = OP_WHERE}, need, rescue);
        rescue->obstacle = is_hopeless ? OBSTACLE_NONE : OBSTACLE_CAPTURE;
        return is_hopeless ? CUDA_ERROR_OUT_OF_MEMORY : retry_attempt(call, need);
    }
    uint64_t deadline = now_ns() + LIMIT, freed_before = memory_reclaimed_bytes;
    bool has_more = true;
    for (int stage = 0, highest = 0, repeats = 0;;) {
        struct helper_call reclaim = {.request = {.op = OP_RECLAIM, .stage = stage}};
        bool served = ask(&reclaim, need, rescue);
        uint64_t freed = memory_reclaimed_bytes - freed_before;
        freed_before += freed;
        /* Not their sum: a block that goes back to a pool is counted again when the pool is trimmed. */
        if (reclaim.trimmed_bytes > freed) freed = reclaim.trimmed_bytes;
        rescue->reclaimed_bytes += freed;
        /* The helper does it once we have released the GIL, so at least the next call succeeds. */
        if (rescue->obstacle == OBSTACLE_GIL)
            helper_post((struct helper_request){.op = OP_RECLAIM, .gpu = need->gpu});

        int result = retry_attempt(call, need);
        if (result != CUDA_ERROR_OUT_OF_MEMORY || !served || now_ns() > deadline) return result;
        if (stage == highest) has_more = reclaim.reply.has_next_stage && thoroughly;
        if (freed && repeats++ < MOST_REPEATS) stage = 0; /* another thread may have cached it again */
        else if (has_more) stage = ++highest;
        else break;
    }
    if (thoroughly) vain_until_ns = now_ns() + VAIN_PAUSE * (now_ns() - rescue->began_ns);
    return CUDA_ERROR_OUT_OF_MEMORY;
}
