/* The thread that empties caches, for a neighbour or for a failing thread of this process.
 *
 * A failing thread never enters Python itself: it may hold a lock that the GIL's holder wants. It hands
 * the errand over, and waits for a bounded time. */
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "shim.h"

#define QUESTION_LIMIT (250 * MS)
#define LOCKED_LIMIT SECOND        /* every thread that wants PyTorch's lock waits along with us */
#define RECLAIM_LIMIT (5 * SECOND) /* a free waits for the kernels that are running */
#define WATCH_LIMIT SECOND
#define MOST_POOLS 64

atomic_int threads_holding_torch_lock;
static void *_Atomic contexts[MAX_GPUS];
static atomic_bool reclaiming, is_watching;
static cell thread_id;

/* LEFT is posted with nobody waiting. ABANDONED had somebody, who gave up: the helper may be stuck. */
enum state { EMPTY, FILLING, POSTED, LEFT, DONE, ABANDONED };
static struct {
    _Atomic enum state state;
    struct errand errand;
} mailbox;

uint64_t helper_thread(void) { return thread_id; }

static bool is_helper(void) { return (uint64_t)pthread_self() == thread_id; }

void helper_use_context(int gpu, void *context) {
    if (context) contexts[gpu] = context;
}

void helper_forget_context(void *context) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (contexts[gpu] == context) contexts[gpu] = NULL;
    helper_await_reclaim();
}

int helper_no_permits(void) { return 0; }

/* Collecting garbage and the user's callbacks free tensors, which takes PyTorch's lock too. */
static int permits(void) {
    if (capture_is_under_way()) return 0;
    if (threads_holding_torch_lock) return PERMIT_CACHES;
    return PERMIT_CACHES | (torch_in_private_pool ? 0 : PERMIT_TORCH) |
           (mailbox.state == POSTED ? PERMIT_DEEP : 0);
}

static uint64_t trim_pools(int gpu) {
    word pools[MOST_POOLS] = {(word)driver_default_pool(gpu)};
    size_t count = 1 + records_list(RECORD_POOL, gpu, pools + 1, MOST_POOLS - 1);
    uint64_t bytes = 0;
    for (size_t index = 0; index < count && !capture_is_under_way(); index++) {
        struct record record; /* it may have been destroyed since it was listed */
        if (!index || records_find(RECORD_POOL, pools[index], &record))
            bytes += driver_trim_pool((void *)pools[index]);
    }
    return bytes;
}

static void reclaim(struct errand *errand) {
    reclaiming = true; /* before the checks: a capture or a destroy that begins later waits for us */
    void *context = gate_is_closed ? NULL : contexts[errand->gpu];
    if (context && !driver_adopt(context)) context = NULL;
    python_serve(&(struct errand){.task = TASK_LOOK}, helper_no_permits);
    python_serve(errand, context ? permits : helper_no_permits);
    if (context) {
        errand->trimmed_bytes = trim_pools(errand->gpu);
        driver_adopt(NULL);
    }
    reclaiming = false;
}

static void reclaim_for_neighbours(void) {
    uint64_t asked = shared_page->reclaims_asked;
    for (int index = 0; index < MAX_GPUS; index++) {
        struct gpu *gpu = &shared_page->gpus[index];
        uint64_t before = gpu->bytes;
        if (contexts[index]) reclaim(&(struct errand){.task = TASK_RECLAIM, .gpu = index});
        uint64_t after = gpu->bytes;
        gpu->reclaimed_bytes = before > after ? before - after : 0;
        gpu->reclaimed_down_to_bytes = after;
    }
    shared_page->reclaims_done = asked;
    process_ring_governor();
}

/* Asking a pool for its figures takes the same locks as emptying it. Returns what `cached` is to hold. */
static uint64_t measure(int gpu) {
    struct errand errand = {.task = TASK_MEASURE, .gpu = gpu};
    reclaiming = true;
    void *context = gate_is_closed ? NULL : contexts[gpu];
    if (context && driver_adopt(context)) {
        python_serve(&errand, permits);
        driver_adopt(NULL);
    }
    reclaiming = false;
    uint64_t bytes = 0;
    for (const char *digit = errand.where; *digit; digit++) bytes = bytes * 10 + (uint64_t)(*digit - '0');
    return errand.where[0] ? 1 + bytes : 0;
}

static uint64_t measure_caches(void) {
    uint64_t asked = shared_page->sizes_asked;
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (shared_page->gpus[gpu].known) shared_page->gpus[gpu].cached = measure(gpu);
    return asked;
}

static void serve_mailbox(void) {
    if (mailbox.errand.task == TASK_RECLAIM) reclaim(&mailbox.errand);
    else python_serve(&mailbox.errand, helper_no_permits);
    enum state posted = POSTED;
    if (!atomic_compare_exchange_strong(&mailbox.state, &posted, DONE)) mailbox.state = EMPTY;
    process_wake();
}

static void *run(void *unused) {
    prctl(PR_SET_NAME, "elbowroom");
    if (flight_is_recorded()) crash_watch(); /* while the driver makes the first context */
    is_watching = true;
    for (uint64_t sizes_done = 0;;) {
        uint32_t bell = shared_page->bell;
        enum state state = mailbox.state;
        if (state == POSTED || state == LEFT || state == ABANDONED) serve_mailbox();
        else if (shared_page->reclaims_asked != shared_page->reclaims_done) reclaim_for_neighbours();
        else if (shared_page->sizes_asked != sizes_done) sizes_done = measure_caches();
        else process_sleep(bell, SECOND);
    }
    return unused;
}

void helper_start(void) { thread_id = process_start_thread(run); }

/* So that a program which fails at once has its record too. If we have the GIL, it must do without. */
void helper_await_watch(void) {
    static atomic_bool has_waited;
    if (!thread_id || !flight_is_recorded() || !python_is_running() || atomic_exchange(&has_waited, true))
        return;
    crash_spare_a_stack();
    if (python_gil_is_mine()) return;
    for (uint64_t deadline = now_ns() + WATCH_LIMIT; !is_watching && now_ns() < deadline;) usleep(500);
}

static bool claim_mailbox(uint64_t limit_ns) {
    for (uint64_t began = now_ns();;) {
        uint32_t bell = shared_page->bell;
        enum state found = EMPTY;
        if (atomic_compare_exchange_strong(&mailbox.state, &found, FILLING)) return true;
        uint64_t waited = now_ns() - began;
        if (waited >= limit_ns || (found == ABANDONED && waited > QUESTION_LIMIT)) return false;
        process_sleep(bell, 10 * MS);
    }
}

static bool hand_over(struct errand *errand) {
    uint64_t limit_ns = errand->task != TASK_RECLAIM ? QUESTION_LIMIT
                        : errand->holds_torch_lock   ? LOCKED_LIMIT
                                                     : RECLAIM_LIMIT;
    if (!claim_mailbox(limit_ns)) return false;
    mailbox.errand = *errand;
    mailbox.state = POSTED;
    process_wake();
    for (uint64_t deadline = now_ns() + limit_ns;;) {
        uint32_t bell = shared_page->bell;
        if (mailbox.state == DONE) break;
        enum state posted = POSTED;
        if (now_ns() > deadline && atomic_compare_exchange_strong(&mailbox.state, &posted, ABANDONED))
            return false;
        process_sleep(bell, 10 * MS);
    }
    *errand = mailbox.errand;
    mailbox.state = EMPTY;
    process_wake();
    return true;
}

enum obstacle helper_ask(struct errand *errand) {
    if (!thread_id) return OBSTACLE_TIMEOUT;
    errand->thread = (uint64_t)pthread_self();
    if (!python_gil_is_mine()) return hand_over(errand) ? OBSTACLE_NONE : OBSTACLE_TIMEOUT;
    /* Even a library's thread may want PyTorch's lock, to poll its statistics. */
    if (!stacks_others_are_harmless(errand->where) || errand->holds_torch_lock) return OBSTACLE_GIL;
    void *state = python_release_gil();
    bool served = hand_over(errand);
    python_restore_gil(state);
    return served ? OBSTACLE_NONE : OBSTACLE_TIMEOUT;
}

/* For the helper to do when it can. It is dropped if the helper is busy. */
void helper_leave(struct errand errand) {
    if (!thread_id || !claim_mailbox(0)) return;
    mailbox.errand = errand;
    mailbox.state = LEFT;
    process_wake();
}

void helper_await_reclaim(void) {
    if (!reclaiming || is_helper()) return;
    char unused[WHERE_SIZE];
    bool has_gil = python_gil_is_mine();
    /* While we keep the GIL, the helper can only finish the driver call that it is in. */
    void *state = has_gil && stacks_others_are_harmless(unused) ? python_release_gil() : NULL;
    uint64_t deadline = now_ns() + (has_gil && !state ? LOCKED_LIMIT : RECLAIM_LIMIT);
    while (reclaiming && now_ns() < deadline) usleep(500);
    if (state) python_restore_gil(state);
}
