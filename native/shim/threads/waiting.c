/* Lets a thread that lacks memory wait for the process's other threads.
 *
 * Waiters go on one at a time, the one whose work began first before the others, so that few hold a part of
 * what they need. When no thread is left at work, that one is served from host RAM if it would fit alone. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "threads/threads.h"

#define LOOK_INTERVAL (10 * MS)
#define RECLAIM_INTERVAL (50 * MS) /* a pool frees nothing by itself, and emptying it waits for the GPU */
#define SETTLE (200 * MS)          /* threads that seem blocked may only be passing a lock around */
#define MOST_LATE_TRIES 8
#define NOTICE_AFTER (2 * SECOND)

/* For how long after its last call a thread may yet free something: */
#define HOLDER_DOUBT (30 * SECOND) /* if it holds memory, and only sleeps or waits for input */
#define DOUBT (2 * SECOND)         /* otherwise */

/* For how long the first waiter waits for threads that go on working: */
#define BEFORE_OVERFLOW (10 * SECOND)
#define BEFORE_FAILURE (30 * SECOND)          /* if they do not hold what it lacks */
#define BEFORE_FAILURE_HOLDERS (600 * SECOND) /* if they do, and there is no host RAM to be had */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* Returns whether the thread is in a wait that only another thread can end. */
static bool is_blocked(pid_t id) {
    char path[48], text[160] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", (int)id);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    bool is_read = read(file, text, sizeof text - 1) > 0;
    close(file);
    /* The line has the call's number and then its arguments, of which the fourth is the timeout. */
    const char *timeout = text;
    for (int field = 0; timeout && field < 4; field++) timeout = strchr(timeout + 1, ' ');
    snprintf(path, sizeof path, "%d ", SYS_futex);
    return is_read && timeout && !strncmp(text, path, strlen(path)) && !strncmp(timeout, " 0x0 ", 5);
}

/* A holder that computes on the CPU counts as at work, however long ago its last call was. */
static void sample(struct thread *thread, uint64_t now) {
    struct timespec cpu;
    if (now - thread->sampled_ns < SETTLE / 4 || clock_gettime(thread->cpu_clock, &cpu)) return;
    uint64_t cpu_ns = (uint64_t)cpu.tv_sec * SECOND + (uint64_t)cpu.tv_nsec,
             elapsed_ns = now - thread->sampled_ns;
    if (thread->bytes && elapsed_ns < SECOND && cpu_ns - thread->cpu_ns > elapsed_ns / 4)
        thread->worked_ns = now;
    thread->is_blocked = is_blocked(thread->id);
    thread->sampled_ns = now, thread->cpu_ns = cpu_ns;
}

static bool is_other(const struct thread *thread, const struct thread *self, int gpu) {
    return thread != self && thread->id > 0 && (!thread->gpus || thread->gpus >> gpu & 1);
}

/* Returns the thread that a delegate most likely works for: the latest to have stopped calling. */
static const struct thread *principal_of(const struct thread *self, int gpu) {
    const struct thread *found = NULL;
    for (const struct thread *each = threads; each && self->is_delegate; each = each->next) {
        if (!is_other(each, self, gpu) || each->is_delegate || each->is_waiting) continue;
        if (!found || each->worked_ns > found->worked_ns) found = each;
    }
    return found;
}

static bool goes_before(const struct thread *left, const struct thread *right) {
    return left->began_ns != right->began_ns ? left->began_ns < right->began_ns : left->id < right->id;
}

/* Returns whether the other thread's memory is for work of its own, and not for all, as a model's weights
 * are. If it made its last call before this one began, it may have been waiting for a lock ever since. But
 * that is also how the main thread looks once it has loaded the weights, and so does a thread that once made
 * a shared pool grow. */
static bool is_peer_of(const struct thread *self, const struct thread *other, bool has_pool) {
    if (other->blocking_calls || other->worked_ns >= self->began_ns) return true;
    return other->bytes && other->id != getpid() && (!has_pool || self->began_ns - other->worked_ns < DOUBT);
}

/* The other threads, as one waiter sees them. */
struct others {
    uint64_t bytes;       /* that the waiter would have if its peers were gone */
    bool any, any_waits;  /* of the others at all; in this wait */
    bool peer_works;      /* one of them is neither waiting nor blocked */
    bool peer_is_blocked; /* perhaps on a lock that a waiter holds */
    bool may_free;        /* any of the others, peer or not */
    bool is_first, is_last, is_first_to_overflow, any_can_overflow; /* among the waiters */
};

static struct others survey(const struct thread *self, const struct need *need, bool has_pool,
                            uint64_t since_ns) {
    struct others others = {.is_first = true, .is_last = true, .is_first_to_overflow = true};
    const struct thread *principal = principal_of(self, need->gpu);
    uint64_t now = now_ns(), own_bytes = self->bytes + (principal ? principal->bytes : 0);
    for (struct thread *each = threads; each; each = each->next) {
        if (!is_other(each, self, need->gpu) || each == principal) continue;
        if (each->is_delegate && !each->blocking_calls && each->worked_ns < since_ns) {
            own_bytes += each->bytes; /* it is idle, and so may have allocated that for this thread */
            continue;
        }
        if (!each->is_waiting) sample(each, now);
        bool is_in_call = each->blocking_calls, is_peer = is_peer_of(self, each, has_pool);
        uint64_t doubt_ns = each->bytes && !each->is_blocked ? HOLDER_DOUBT : DOUBT;
        bool may_free = !each->is_waiting && (is_in_call || now < each->worked_ns + doubt_ns);
        bool works = may_free && is_peer && (is_in_call || !each->is_blocked);
        others.any |= may_free || each->bytes || is_peer;
        others.may_free |= may_free;
        others.peer_works |= works;
        others.peer_is_blocked |= is_peer && !works && !each->is_waiting;
        others.bytes += is_peer ? each->bytes : 0;
        if (!each->is_waiting) continue;
        others.any_waits = true;
        others.any_can_overflow |= each->can_overflow;
        others.is_first_to_overflow &= !(each->can_overflow && goes_before(each, self));
        *(goes_before(each, self) ? &others.is_first : &others.is_last) = false;
    }
    /* A pool hands memory to a thread that did not allocate it, so peers may have all that is not ours. */
    uint64_t all_bytes = shared_page->gpus[need->gpu].bytes;
    if (has_pool && (others.any_waits || others.peer_works) && all_bytes > own_bytes)
        others.bytes = all_bytes - own_bytes;
    return others;
}

struct wait {
    enum awaited awaited;
    bool can_wait;     /* it holds no lock without which the others could free nothing */
    bool would_fit;    /* if its peers were gone */
    bool can_overflow; /* and host RAM can stand in for what they hold */
    uint64_t waited_ns;
    uint64_t first_ns; /* of that, as the first waiter */
    uint64_t still_ns; /* since a peer was last at work */
};

enum verdict { GO_ON_WAITING, OVERFLOW, STOP_WAITING };

static enum verdict judge(const struct wait *wait, const struct others *others) {
    if (!others->any || (wait->awaited == FOR_HOLDERS && !wait->would_fit)) return STOP_WAITING;
    uint64_t limit_ns = shared_page->max_wait_ns;
    bool must_end = !wait->can_wait || (limit_ns && wait->waited_ns + 1 >= limit_ns);
    bool is_deadlock = !others->peer_works && (!others->peer_is_blocked || wait->still_ns >= SETTLE);
    if (wait->can_overflow)
        return must_end || (others->is_first_to_overflow && is_deadlock) || wait->first_ns >= BEFORE_OVERFLOW
                   ? OVERFLOW
                   : GO_ON_WAITING;
    if (wait->awaited == FOR_HOLDERS)
        return must_end || is_deadlock || wait->first_ns >= BEFORE_OVERFLOW ? STOP_WAITING : GO_ON_WAITING;
    if (must_end || wait->first_ns >= (wait->would_fit ? BEFORE_FAILURE_HOLDERS : BEFORE_FAILURE))
        return STOP_WAITING;
    /* One failure may let the others go on, so only the last waiter fails. */
    bool is_hopeless = !others->may_free && !others->any_can_overflow && wait->still_ns >= SETTLE;
    return is_hopeless && others->is_last ? STOP_WAITING : GO_ON_WAITING;
}

static bool applies(const struct need *need, const struct rescue *rescue) {
    return threads_self() && !task_is_running() && !rescue->caller.waits_itself && !need->ask_first &&
           need->bytes <= process_gpu_total(need->gpu);
}

bool threads_may_help(const struct need *need, const struct rescue *rescue) {
    LOCK(&mutex);
    return applies(need, rescue) && survey(threads_self(), need, false, now_ns()).any;
}

static void announce(enum verdict verdict) {
    static atomic_bool is_said[STOP_WAITING];
    static const char *const texts[] = {
        [GO_ON_WAITING] =
            "elbowroom: a thread is waiting for GPU memory that other threads of its process hold.\n",
        [OVERFLOW] =
            "elbowroom: this process's threads do not fit on the GPU together, so one at a time gets host "
            "RAM for what it lacks, which is slower. Fewer threads would be faster.\n",
    };
    if (!atomic_exchange(&is_said[verdict], true)) cell_say(texts[verdict]);
}

/* Returns how much more of the GPU the process would need, with the request and with no overflow. */
static uint64_t lacking_bytes(const struct need *need) {
    return shared_page->gpus[need->gpu].overflow_bytes + fallback_shortfall(need);
}

int threads_wait(struct call *call, const struct need *need, struct rescue *rescue, struct pending *pending,
                 enum awaited awaited) {
    request_suspend(pending);
    if (!applies(need, rescue)) return CUDA_ERROR_OUT_OF_MEMORY;
    struct thread *self = threads_self();
    struct wait wait = {.awaited = awaited, .can_wait = !python_gil_is_mine() && !rescue->holds_torch_lock};
    int result = CUDA_ERROR_OUT_OF_MEMORY;
    bool has_host_failed = false;
    int tries = MOST_LATE_TRIES;
    for (uint64_t began = now_ns(), behind = began, worked = began, reclaimed = began;;) {
        uint32_t futex = shared_page->futex;
        uint64_t lacking = lacking_bytes(need), now = now_ns();
        bool has_host_ram = !has_host_failed && fallback_has_host_ram(need);
        pthread_mutex_lock(&mutex);
        struct others others = survey(self, need, rescue->caller.has_pool, began);
        if (!others.is_first) behind = now;
        if (others.peer_works) worked = now;
        wait.first_ns = now - behind, wait.still_ns = now - worked, wait.waited_ns = now - pending->since_ns;
        wait.would_fit = lacking <= others.bytes;
        self->can_overflow = wait.can_overflow = wait.would_fit && has_host_ram;
        enum verdict verdict = interrupt_since(pending->since_ns) ? STOP_WAITING : judge(&wait, &others);
        self->is_waiting = verdict == GO_ON_WAITING;
        pthread_mutex_unlock(&mutex);

        if (verdict == STOP_WAITING) {
            /* One that has just ended may have left its memory in a cache. */
            if (threads_ended_ns < rescue->began_ns || interrupt_since(pending->since_ns) || !tries--) break;
            result = rescue_call(call, need, rescue, false);
        } else if (verdict == OVERFLOW) {
            result = fallback_attempt(call, need, LEAST_EVICTION_BYTES);
            if (result == CUDA_SUCCESS && shared_page->gpus[need->gpu].overflow_bytes) announce(OVERFLOW);
            has_host_failed = lacking_bytes(need) <= lacking;
        } else {
            if (wait.waited_ns >= NOTICE_AFTER) announce(GO_ON_WAITING);
            threads_leave_fast_path();
            process_sleep(futex, others.is_first ? LOOK_INTERVAL : 2 * LOOK_INTERVAL);
            if (!others.is_first) continue;
            bool reclaims = python_is_running() && now_ns() - reclaimed >= RECLAIM_INTERVAL;
            result = reclaims ? rescue_call(call, need, rescue, false) : retry_attempt(call, need);
            if (reclaims) reclaimed = now_ns();
        }
        if (result != CUDA_ERROR_OUT_OF_MEMORY) break;
    }
    LOCK(&mutex);
    if (self->is_waiting) process_wake(); /* the next waiter may fit too */
    self->is_waiting = false;
    return result;
}
