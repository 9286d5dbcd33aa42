/* The thread that empties caches, for another process or for a failing thread of this process.
 *
 * A failing thread never enters Python itself: it may hold a lock that the GIL's holder wants. It puts
 * its request in the mailbox, and waits for a bounded time. */
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "move/move.h"
#include "reclaim/reclaim.h"
#include "record/record.h"
#include "trace/trace.h"

#define QUERY_LIMIT (250 * MS)
#define LOCKED_LIMIT SECOND        /* every thread that wants PyTorch's lock waits along with us */
#define RECLAIM_LIMIT (5 * SECOND) /* a free waits for the kernels that are running */
#define WATCH_LIMIT SECOND
#define SAY_LIMIT (750 * MS) /* meanwhile the governor sees no sign of life from the call */
#define MOST_POOLS 64

atomic_int threads_holding_torch_lock;
static void *_Atomic contexts[MAX_GPUS];
static atomic_bool reclaiming, is_watching;
static atomic_u64 thread_id;

/* The mailbox's state. Nobody waits for the reply to an UNAWAITED call. The thread that waited for an
 * ABANDONED one has given up, so the helper may be stuck. */
enum state { EMPTY, FILLING, POSTED, UNAWAITED, DONE, ABANDONED };
static struct {
    _Atomic enum state state;
    struct helper_call call;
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

/* Returns what the helper may do now. Garbage collection and callbacks free tensors, which takes PyTorch's
 * lock too. */
static int allowed_actions(void) {
    if (capture_is_under_way()) return 0;
    if (threads_holding_torch_lock) return ALLOW_CACHES;
    return ALLOW_CACHES | (torch_in_private_pool ? 0 : ALLOW_TORCH) |
           (mailbox.state == POSTED ? ALLOW_CALLBACKS : 0);
}

static uint64_t trim_pools(int gpu) {
    word pools[MOST_POOLS] = {(word)driver_default_pool(gpu)};
    size_t count = 1 + table_list(RESOURCE_POOL, gpu, pools + 1, MOST_POOLS - 1);
    if (!barrier_try_enter()) return 0;
    uint64_t bytes = pools_trim();
    for (size_t index = 0; index < count && !capture_is_under_way(); index++) {
        struct resource resource; /* it may have been destroyed since it was listed */
        if (!index || table_find(RESOURCE_POOL, pools[index], &resource))
            bytes += driver_trim_pool((void *)pools[index]);
    }
    barrier_leave();
    return bytes;
}

static void reclaim(struct helper_call *call) {
    reclaiming = true; /* before the checks: a capture or a destroy that begins later waits for us */
    void *context = shared_page->residency != RESIDENCY_RESIDENT ? NULL : contexts[call->request.gpu];
    if (context && !driver_adopt(context)) context = NULL;
    python_serve(&(struct helper_call){.request.op = OP_CHECK_PRIVATE_POOL}, NULL);
    python_serve(call, context ? allowed_actions : NULL);
    if (context) {
        call->trimmed_bytes = trim_pools(call->request.gpu);
        driver_adopt(NULL);
    }
    reclaiming = false;
}

static void reclaim_for_others(void) {
    uint64_t asked = shared_page->reclaims_asked;
    for (int index = 0; index < MAX_GPUS; index++) {
        struct page_gpu *gpu = &shared_page->gpus[index];
        uint64_t before = gpu->bytes;
        if (contexts[index]) reclaim(&(struct helper_call){.request = {.op = OP_RECLAIM, .gpu = index}});
        uint64_t after = gpu->bytes;
        gpu->reclaimed_bytes = before > after ? before - after : 0;
        gpu->reclaimed_down_to_bytes = after;
    }
    shared_page->reclaims_done = asked;
    process_notify_governor();
}

/* Measuring a pool takes the same locks as emptying it. */
static struct helper_reply measure(int gpu) {
    struct helper_call call = {.request = {.op = OP_MEASURE, .gpu = gpu}};
    reclaiming = true;
    void *context = shared_page->residency != RESIDENCY_RESIDENT ? NULL : contexts[gpu];
    if (context && driver_adopt(context)) {
        python_serve(&call, allowed_actions);
        driver_adopt(NULL);
    }
    reclaiming = false;
    return call.reply;
}

static uint64_t measure_caches(void) {
    uint64_t asked = shared_page->sizes_asked;
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
        if (!shared_page->gpus[gpu].known) continue;
        struct helper_reply reply = measure(gpu);
        shared_page->gpus[gpu].cached = reply.is_measured ? 1 + reply.cached_bytes : 0;
    }
    return asked;
}

static uint64_t note_usage(void) {
    uint64_t asked = shared_page->usage_asked;
    static struct helper_reply replies[MAX_GPUS];
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (shared_page->gpus[gpu].known) replies[gpu] = measure(gpu);
    usage_note("usage", 0, MAX_GPUS, replies);
    return asked;
}

static void tend_tracing(void) {
    samples_tick();
    if (trace_wants_cupy()) python_serve(&(struct helper_call){.request.op = OP_TRACE_CUPY}, NULL);
}

static void serve_mailbox(void) {
    if (mailbox.call.request.op == OP_RECLAIM) reclaim(&mailbox.call);
    else if (mailbox.call.request.op == OP_MEASURE) mailbox.call.reply = measure(mailbox.call.request.gpu);
    else python_serve(&mailbox.call, NULL);
    enum state posted = POSTED;
    if (!atomic_compare_exchange_strong(&mailbox.state, &posted, DONE)) mailbox.state = EMPTY;
    process_wake();
}

static void *run(void *unused) {
    prctl(PR_SET_NAME, "elbowroom");
    if (flight_is_recorded()) crash_watch(); /* while the driver makes the first context */
    tend_tracing();
    is_watching = true;
    for (uint64_t sizes_done = 0, usage_done = 0;;) {
        uint32_t futex = shared_page->futex;
        enum state state = mailbox.state;
        if (state == POSTED || state == UNAWAITED || state == ABANDONED) serve_mailbox();
        else if (shared_page->reclaims_asked != shared_page->reclaims_done) reclaim_for_others();
        else if (shared_page->sizes_asked != sizes_done) sizes_done = measure_caches();
        else if (shared_page->usage_asked != usage_done) usage_done = note_usage();
        else tend_tracing(), process_sleep(futex, SECOND);
    }
    return unused;
}

void helper_start(void) {
    if (flight_is_recorded()) samples_start();
    thread_id = start_thread(run);
}

/* Waits until crashes are recorded, for a program that fails at once. A thread with the GIL cannot wait. */
void helper_await_watch(void) {
    static atomic_bool has_waited;
    if (!thread_id || !flight_is_recorded() || !(python_is_running() || process_is_standalone()) ||
        atomic_exchange(&has_waited, true))
        return;
    crash_install_alternate_stack();
    if (python_gil_is_mine()) return;
    for (uint64_t deadline = now_ns() + WATCH_LIMIT; !is_watching && now_ns() < deadline;) usleep(500);
}

static bool claim_mailbox(uint64_t limit_ns) {
    for (uint64_t began = now_ns();;) {
        uint32_t futex = shared_page->futex;
        enum state found = EMPTY;
        if (atomic_compare_exchange_strong(&mailbox.state, &found, FILLING)) return true;
        uint64_t waited = now_ns() - began;
        if (waited >= limit_ns || (found == ABANDONED && waited > QUERY_LIMIT)) return false;
        process_sleep(futex, 10 * MS);
    }
}

static bool hand_over(struct helper_call *call) {
    uint64_t limit_ns = call->request.op == OP_SAY       ? SAY_LIMIT
                        : call->request.op != OP_RECLAIM ? QUERY_LIMIT
                        : call->holds_torch_lock         ? LOCKED_LIMIT
                                                         : RECLAIM_LIMIT;
    if (!claim_mailbox(limit_ns)) return false;
    mailbox.call = *call;
    mailbox.state = POSTED;
    process_wake();
    for (uint64_t deadline = now_ns() + limit_ns;;) {
        uint32_t futex = shared_page->futex;
        if (mailbox.state == DONE) break;
        enum state posted = POSTED;
        if (now_ns() > deadline && atomic_compare_exchange_strong(&mailbox.state, &posted, ABANDONED))
            return false;
        process_sleep(futex, 10 * MS);
    }
    *call = mailbox.call;
    mailbox.state = EMPTY;
    process_wake();
    return true;
}

/* Has the helper serve a call, and returns what prevented that, if anything. */
enum obstacle helper_ask(struct helper_call *call) {
    if (!thread_id) return OBSTACLE_TIMEOUT;
    call->request.thread = (uint64_t)pthread_self();
    if (!python_gil_is_mine()) return hand_over(call) ? OBSTACLE_NONE : OBSTACLE_TIMEOUT;
    /* Even a library's thread may want PyTorch's lock, to poll its statistics. */
    if (!stacks_others_are_harmless(call->reply.where) || call->holds_torch_lock) return OBSTACLE_GIL;
    void *state = python_release_gil();
    bool served = hand_over(call);
    python_restore_gil(state);
    return served ? OBSTACLE_NONE : OBSTACLE_TIMEOUT;
}

/* Posts a request, and does not wait for it. It is dropped if the helper is busy. */
void helper_post(struct helper_request request) {
    if (!thread_id || !claim_mailbox(0)) return;
    mailbox.call = (struct helper_call){.request = request};
    mailbox.state = UNAWAITED;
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
