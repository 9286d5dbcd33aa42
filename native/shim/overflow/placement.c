/* Follows a process that has overflow: samples its heat, and moves the blocks that a plan has marked. */
#include <stdlib.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "threads/threads.h"

#define UNUSABLE_BYTES (16 * MIB) /* of what the driver reports as free */
#define SLICE_BYTES GIB /* at a time, since a block that changes place is in host RAM twice for a moment */

/* Sampling slows launches down, so it is only now and then once the placement has stopped changing. */
#define SETTLED_AFTER (4 * SECOND) /* of work */
#define BURST SECOND
#define BETWEEN_BURSTS (7 * SECOND)
#define ENDED_AFTER (5 * SECOND) /* with no overflow; a pool that is emptied has none for a moment */
#define COLD_SHARE 0.001         /* of the traffic */

static struct {
    uint64_t round_ns, sample_from_ns, exchange_from_ns, backoff_ns, overflowed_ns;
    uint64_t calm_ns;       /* of sampled work since the last change */
    struct traffic traffic; /* in that time */
    uint64_t burst_ns, emptied_at_peak_bytes;
} state;

static bool is_off; /* so that a benchmark can show what placement is worth */

__attribute__((constructor)) static void read_environment(void) {
    is_off = getenv("_ELBOWROOM_NO_PLACEMENT");
}

static void unsettle(void) { state.calm_ns = state.burst_ns = 0, state.traffic = (struct traffic){0}; }

/* What a passing spike has left in a pool's cache keeps other memory in host RAM for nothing. */
static void empty_caches_after_a_spike(void) {
    uint64_t peak_bytes = shared_page->gpus[movable_gpu].peak_bytes;
    if (state.traffic.host_bytes > COLD_SHARE * state.traffic.all_bytes ||
        peak_bytes == state.emptied_at_peak_bytes)
        return;
    state.emptied_at_peak_bytes = peak_bytes;
    helper_post((struct helper_request){.op = OP_RECLAIM, .gpu = movable_gpu});
}

static void end_round(uint64_t now) {
    struct traffic round = heat_collect();
    uint64_t elapsed_ns = now - state.round_ns;
    state.round_ns = now;
    bool was_settled = state.calm_ns >= SETTLED_AFTER;
    double usual_share = state.traffic.host_bytes / (state.traffic.all_bytes + 1);
    if (was_settled && round.host_bytes > (2 * usual_share + 0.05) * round.all_bytes)
        unsettle(); /* a new phase */
    state.traffic.all_bytes += round.all_bytes, state.traffic.host_bytes += round.host_bytes;
    state.calm_ns += round.all_bytes ? elapsed_ns : 0;
    cost_note_traffic(round.host_bytes, elapsed_ns);
    if (state.calm_ns < SETTLED_AFTER || (state.burst_ns += elapsed_ns) < BURST) return;
    cost_announce();
    empty_caches_after_a_spike();
    state.burst_ns = 0;
    state.sample_from_ns = now + BETWEEN_BURSTS;
}

static void set_sampling(bool is_on, uint64_t now) {
    if (is_on && !heat_is_sampling)
        heat_collect(), state.round_ns = now; /* which finds the blocks' addresses */
    heat_is_sampling = is_on;
    threads_leave_fast_path();
}

static uint64_t free_gpu_bytes(void) {
    size_t free_bytes = 0, total_bytes;
    driver.cuMemGetInfo_v2(&free_bytes, &total_bytes);
    return free_bytes;
}

/* Returns whether an exchange is worth making now. */
bool placement_is_due(void) {
    const struct page_gpu *gpu = &shared_page->gpus[movable_gpu];
    uint64_t now = now_ns();
    if (gpu->overflow_bytes) state.overflowed_ns = now;
    if (state.overflowed_ns && now - state.overflowed_ns > ENDED_AFTER) {
        fallback_press_cache();
        cost_announce_end();
        unsettle();
        state.overflowed_ns = state.sample_from_ns = 0;
    }
    bool ends_round = heat_is_sampling && now - state.round_ns >= SAMPLING_ROUND;
    if (ends_round) end_round(now);
    set_sampling(gpu->overflow_bytes && !is_off && now >= state.sample_from_ns, now);
    return ends_round && now >= state.exchange_from_ns && !shared_page->park_blockers && plan_exchange(0);
}

void placement_note_exchange(bool is_done, uint64_t took_ns) {
    /* A pause that fails has held the program up for nothing, so those come ever more rarely. */
    state.backoff_ns = is_done ? 0 : 2 * state.backoff_ns + 10 * took_ns + SAMPLING_ROUND;
    state.round_ns += took_ns;
    state.exchange_from_ns = now_ns() + state.backoff_ns;
    if (is_done) unsettle(), state.sample_from_ns = 0;
}

/* It takes no free memory that another process waits for. */
bool placement_plan_exchange(uint64_t most_free_bytes) {
    uint64_t bytes = shared_page->gpus[movable_gpu].ask_until_ns ? 0 : free_gpu_bytes();
    bytes = bytes > UNUSABLE_BYTES ? bytes - UNUSABLE_BYTES : 0;
    return plan_exchange(bytes < most_free_bytes ? bytes : most_free_bytes);
}

/* Chooses a slice of the planned blocks in that place, within `most_bytes`. Returns its size. */
static uint64_t choose_slice(enum place from, uint64_t most_bytes) {
    LOCK_BLOCKS();
    uint64_t bytes = 0;
    for (struct block *block = blocks; block; block = block->next) {
        block->is_chosen = block->is_planned && block->place == from && bytes < SLICE_BYTES &&
                           bytes + block->bytes <= most_bytes;
        if (block->is_chosen) block->is_planned = false, bytes += block->bytes;
    }
    return bytes;
}

static int swap_in_with(uint64_t overflow_bytes) {
    swap_choose(SWAPPED, overflow_bytes);
    return swap_in();
}

/* These two move the chosen blocks, and return whether any has arrived. The others go back where they were.
 */
static bool evict_slice(void) {
    if (swap_out() || !shared_page->gpus[movable_gpu].swapped_bytes)
        return false; /* the driver would not unmap */
    return !swap_in_with(UINT64_MAX) || (swap_in_with(0), false);
}

static bool promote_slice(void) {
    const struct page_gpu *gpu = &shared_page->gpus[movable_gpu];
    uint64_t before = gpu->overflow_bytes;
    if (swap_out()) return false;
    uint64_t bytes = gpu->swapped_bytes, began_ns = now_ns();
    if (!swap_in_with(0)) cost_note_link(bytes, now_ns() - began_ns);
    else if (swap_in_with(UNUSABLE_BYTES)) return swap_in_with(UINT64_MAX), false;
    return gpu->overflow_bytes < before;
}

bool placement_carry_out(void) {
    for (bool has_moved = false;; has_moved = true) {
        bool evicts = choose_slice(ON_GPU, UINT64_MAX);
        if (evicts && !evict_slice()) return has_moved;
        bool promotes = choose_slice(IN_HOST, free_gpu_bytes());
        if (promotes ? !promote_slice() : !evicts) return has_moved || evicts;
    }
}
