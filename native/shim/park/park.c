/* The thread that carries out the governor's orders to move memory.
 *
 * A process moves itself, so a governor that dies halfway leaves nothing half done. It is not the helper's
 * thread, which can be stuck behind the very call that is waiting for memory. */
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "threads/threads.h"

#define HEARTBEAT (500 * MS)
#define NOTIFY_AFTER (1500 * MS)
#define ORPHANED_AFTER (5 * SECOND)
#define EXIT_LIMIT (300 * SECOND)
#define MOST_RESTORE_ERRORS 3 /* in a row, other than a lack of room; then waiting calls get the error */

/* Unregistering host memory waits for the GPU, so it is done in brief pauses after a restore. */
#define FIRST_RELEASE_AFTER (300 * MS)
#define RELEASE_INTERVAL (50 * MS)
#define RELEASE_BYTES GIB

atomic_bool park_is_exiting;
atomic_u64 park_restore_wanted_ns;
static atomic_bool is_running, is_moving;
static atomic_u64 overflow_wanted_bytes, overflows_done;
static uint64_t release_at_ns, release_backoff_ns;

/* Delays exit until a move has ended, since the driver must not be torn down in the middle of one. */
static void on_exit_begun(void) {
    if (!process_is_attached()) return;
    park_is_exiting = true;
    for (uint64_t deadline = now_ns() + EXIT_LIMIT; is_moving && now_ns() < deadline;) usleep(1000);
}

/* Closes the barrier and drains the GPU. Returns whether the memory may now move. */
static bool pause_process(void) {
    if (!contexts_any()) return false;
    barrier_is_closed = true;
    enum drained drained = drain();
    if (drained == DRAIN_FAILED) blockers_add(BLOCKER_REFUSED);
    return drained == DRAINED && !park_is_exiting && driver_adopt(contexts_any());
}

/* A call that was in flight may have added a blocker. */
static bool pause_for_a_move(void) {
    return blockers_allow_a_move() && pause_process() && blockers_allow_a_move();
}

static enum order_outcome park(uint64_t bytes) {
    if (!pause_for_a_move()) return OUTCOME_IGNORED;
    /* An unused block that is already swapped out has no handle to release, and a place in the host copy. */
    uint64_t trimmed_bytes = shared_page->gpus[movable_gpu].swapped_bytes ? 0 : pools_trim();
    swap_choose(ON_GPU, bytes > trimmed_bytes ? bytes - trimmed_bytes : 0);
    int result = swap_out();
    if (result && result != CUDA_ERROR_OUT_OF_MEMORY) blockers_add(BLOCKER_REFUSED);
    return result == CUDA_ERROR_OUT_OF_MEMORY ? OUTCOME_NO_ROOM : result ? OUTCOME_IGNORED : OUTCOME_DONE;
}

static enum order_outcome restore(uint64_t overflow_bytes) {
    static int errors;
    driver_adopt(contexts_any());
    swap_choose(SWAPPED, overflow_bytes);
    int result = swap_in();
    errors = result && result != CUDA_ERROR_OUT_OF_MEMORY ? errors + 1 : 0;
    if (errors >= MOST_RESTORE_ERRORS) barrier_fail_calls(result);
    return result ? OUTCOME_NO_ROOM : OUTCOME_DONE;
}

/* Moves blocks between the GPU and mapped host RAM. Memory may come and go until the pause, so it plans
 * twice. */
static enum order_outcome remap(planner *plan, uint64_t bytes) {
    if (!plan(bytes)) return OUTCOME_NO_ROOM;
    if (!pause_for_a_move()) return OUTCOME_IGNORED;
    return plan(bytes) && placement_carry_out() ? OUTCOME_DONE : OUTCOME_NO_ROOM;
}

static enum order_outcome promote(uint64_t bytes) { return remap(plan_promotion, bytes); }

static enum order_outcome overflow(uint64_t bytes) { return remap(plan_eviction, bytes); }

static enum order_outcome exchange(uint64_t bytes) { return remap(placement_plan_exchange, bytes); }

static enum order_outcome release_host_copy(uint64_t bytes) {
    uint64_t began_ns = now_ns();
    if (capture_is_under_way() || !pause_process()) return OUTCOME_IGNORED;
    /* A program with a deep queue is paused less often, and for longer. */
    host_copy_release(bytes * (1 + (now_ns() - began_ns) / RELEASE_INTERVAL));
    return OUTCOME_DONE;
}

/* A process that takes turns with others is parked twice as fast if it has kept its host copy. */
static bool keeps_copy(void) { return now_ns() < shared_page->keep_copy_until_ns; }

static void report_outcome(uint64_t order, enum order_outcome outcome) {
    shared_page->order_outcome = outcome;
    shared_page->order_done = order;
}

/* Announces a move, and makes it unless `order` has lapsed. That is 0 for a move of the process's own. The
 * time is checked after the announcement, so that the governor never takes a begun move for a lapsed one. */
static enum order_outcome move(enum residency through, enum order_outcome (*how)(uint64_t), uint64_t bytes,
                               uint64_t order) {
    bool stays_parked = shared_page->residency == RESIDENCY_PARKED,
         changes_memory = through != RESIDENCY_RESIDENT;
    shared_page->residency = through;
    is_moving = true;
    shared_page->changes_begun += changes_memory;
    bool has_lapsed = order && (now_ns() > shared_page->order_until_ns || order != shared_page->order);
    enum order_outcome outcome = has_lapsed || park_is_exiting ? OUTCOME_IGNORED : how(bytes);
    if (outcome == OUTCOME_DONE) stays_parked = through == RESIDENCY_PARKING;
    stays_parked |= shared_page->gpus[movable_gpu].swapped_bytes != 0;
    if (!stays_parked && changes_memory && outcome == OUTCOME_DONE && !keeps_copy())
        host_copy_release(RELEASE_BYTES);
    if (changes_memory) release_at_ns = now_ns() + FIRST_RELEASE_AFTER;
    if (!park_is_exiting) driver_adopt(NULL);
    shared_page->changes_ended += changes_memory;
    if (order) report_outcome(order, outcome);
    shared_page->residency = stays_parked ? RESIDENCY_PARKED : RESIDENCY_RESIDENT;
    barrier_is_closed = stays_parked;
    is_moving = false;
    process_wake();
    if (changes_memory) process_notify_governor();
    return outcome;
}

/* Registers the exit handler anew if a library has been loaded since, so that it runs before theirs. */
static void watch_exit(void) {
    static uint64_t watched_loads;
    uint64_t loads = count_library_loads();
    if (loads != watched_loads) atexit(on_exit_begun);
    watched_loads = loads;
}

static void carry_out(uint64_t order) {
    uint64_t bytes = shared_page->order_bytes;
    enum order_kind kind = order & ((1 << ORDER_BITS) - 1);
    bool is_parked = shared_page->residency == RESIDENCY_PARKED;
    watch_exit();
    if (kind == ORDER_PARK) move(RESIDENCY_PARKING, park, bytes, order);
    else if (kind == ORDER_RESTORE && is_parked) move(RESIDENCY_RESTORING, restore, bytes, order);
    else if (kind == ORDER_PROMOTE && !is_parked) move(RESIDENCY_REMAPPING, promote, bytes, order);
    else report_outcome(order, OUTCOME_IGNORED);
}

/* Moves `bytes` of the process's coldest memory to mapped host RAM, if it can, to make room for a call that
 * waits. */
void park_overflow(uint64_t bytes) {
    if (!is_running) return;
    uint64_t done = overflows_done;
    overflow_wanted_bytes = bytes;
    process_wake();
    for (uint32_t futex; futex = shared_page->futex, overflows_done == done;) process_sleep(futex, POLL);
}

static void serve_overflow(uint64_t bytes) {
    watch_exit();
    if (shared_page->residency == RESIDENCY_RESIDENT) move(RESIDENCY_REMAPPING, overflow, bytes, 0);
    overflows_done++;
    process_wake();
}

/* Keeps the hottest blocks on the GPU, while there is overflow. Returns how long to sleep. */
static uint64_t follow_heat(void) {
    if (shared_page->residency == RESIDENCY_RESIDENT && placement_is_due()) {
        watch_exit();
        uint64_t began_ns = now_ns();
        /* More free memory than a block is the governor's to give. */
        bool is_done = move(RESIDENCY_REMAPPING, exchange, blocks_largest_bytes(), 0) == OUTCOME_DONE;
        placement_note_exchange(is_done, now_ns() - began_ns);
    }
    return heat_is_sampling ? SAMPLING_ROUND : HEARTBEAT;
}

/* Grows the spare host copy, or gives it back, by a part at a time. Returns how long to sleep. */
static uint64_t resize_host_copy(void) {
    bool is_resident = shared_page->residency == RESIDENCY_RESIDENT;
    if (keeps_copy()) return is_resident && host_copy_grow(shared_page->wanted_copy_bytes) ? 0 : HEARTBEAT;
    if (!host_copy_has_spare()) return HEARTBEAT;
    if (!host_copy_has_registered_spare()) return host_copy_release(RELEASE_BYTES), 0;
    if (!is_resident) return HEARTBEAT;
    if (now_ns() < release_at_ns) return RELEASE_INTERVAL;
    uint64_t began_ns = now_ns();
    bool is_done = move(RESIDENCY_RESIDENT, release_host_copy, RELEASE_BYTES, 0) == OUTCOME_DONE;
    /* A pause that fails has held the program up for nothing, so those come ever more rarely. */
    release_backoff_ns = is_done ? 0 : 2 * release_backoff_ns + 10 * (now_ns() - began_ns);
    release_at_ns = now_ns() + RELEASE_INTERVAL + release_backoff_ns;
    return RELEASE_INTERVAL;
}

/* Returns whether a call waits for a restore that no governor is there to order. */
static bool is_orphaned(void) {
    return shared_page->residency == RESIDENCY_PARKED && now_ns() < park_restore_wanted_ns + SECOND &&
           now_ns() > shared_page->heartbeat_ns + ORPHANED_AFTER;
}

static void *run(void *unused) {
    prctl(PR_SET_NAME, "elbowroom-park");
    for (uint64_t orphan_tried_ns = 0;;) {
        uint32_t futex = shared_page->futex;
        uint64_t order = shared_page->order, overflow_bytes = atomic_exchange(&overflow_wanted_bytes, 0);
        if (overflow_bytes) serve_overflow(overflow_bytes);
        if (order != shared_page->order_done) carry_out(order);
        if (is_orphaned() && now_ns() > orphan_tried_ns + HEARTBEAT / 2) {
            /* Only a governor can make room for it. */
            if (move(RESIDENCY_RESTORING, restore, 0, 0) == OUTCOME_NO_ROOM) starter_run();
            orphan_tried_ns = now_ns();
        }
        uint64_t round_ns = follow_heat(), resize_ns = resize_host_copy();
        threads_leave_fast_path();
        process_sleep(futex, round_ns < resize_ns ? round_ns : resize_ns);
        if (now_ns() > shared_page->heartbeat_ns + NOTIFY_AFTER) process_notify_governor();
    }
    return unused;
}

void park_start(void) {
    atexit(on_exit_begun);
    if (!(is_running = start_thread(run))) blockers_add(BLOCKER_REFUSED);
    blockers_publish();
}
