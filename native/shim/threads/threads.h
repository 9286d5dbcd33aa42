/* The process's threads that use the GPU, so that one which lacks memory can wait for the others. */
#pragma once
#include <time.h>

#include "reclaim/reclaim.h"

struct pending;

/* registry.c: what each has done. A record is never freed, only used again. */
struct thread {
    _Atomic pid_t id; /* 0 once it has ended */
    clockid_t cpu_clock;
    bool is_delegate;          /* it works for whichever thread called it, as in PyTorch's backward pass */
    atomic_u64 bytes;          /* that it has allocated, and nobody has freed */
    atomic_u64 gpus;           /* on which it has allocated, as bits */
    atomic_u64 worked_ns;      /* its latest call, to within half a second */
    atomic_u64 began_ns;       /* its first call after a pause */
    atomic_int blocking_calls; /* under way */
    /* waiting.c's, under its lock: */
    bool is_waiting, can_overflow, is_blocked;
    uint64_t sampled_ns, cpu_ns;
    struct thread *next;
};
extern struct thread *_Atomic threads;
extern atomic_u64 threads_ended_ns;     /* when the latest did */
struct thread *threads_self(void);      /* NULL for the shim's own, or with no host memory */
struct thread *threads_note_work(void); /* returns the same */
void threads_note_allocation(int gpu, uint64_t bytes);
struct thread *threads_begin_blocking(struct thread *self); /* it is at work until the end, however late */
void threads_end_blocking(struct thread *self);
int threads_invoke_blocking(struct call *call);

/* One thread at a time launches without being noted, until another launches or half a second has passed. */
extern HIDDEN _Atomic pthread_t threads_fast_one;
static inline bool threads_has_fast_path(void) {
    return atomic_load_explicit(&threads_fast_one, memory_order_relaxed) == pthread_self();
}
static inline void threads_take_fast_path(void) { threads_fast_one = pthread_self(); }
static inline void threads_leave_fast_path(void) { threads_fast_one = 0; }

/* waiting.c: retries a failed call while other threads may free memory, and serves it if they all wait. */
enum awaited {
    FOR_HOLDERS,   /* only while those at work beside it hold what it lacks */
    FOR_ANY_THREAD /* since nothing else is left to wait for */
};
bool threads_may_help(const struct need *need, const struct rescue *rescue);
int threads_wait(struct call *call, const struct need *need, struct rescue *rescue, struct pending *pending,
                 enum awaited awaited);
