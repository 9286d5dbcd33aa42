/* Keeps a record of each thread that allocates, frees, copies or launches. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "threads/threads.h"

#define PAUSE (2 * SECOND) /* without a call, after which a thread's work counts as new */
#define CLAIMED -1         /* the id of a record that is being filled in */

struct thread *_Atomic threads;
atomic_u64 threads_ended_ns;
_Atomic pthread_t threads_fast_one __attribute__((aligned(64)));
static pthread_key_t key;
static bool has_key;

static void on_thread_end(void *record) {
    if (threads_has_fast_path()) threads_leave_fast_path(); /* the next thread may get the same pthread_t */
    threads_ended_ns = now_ns();
    ((struct thread *)record)->id = 0;
}

__attribute__((constructor)) static void create_key(void) {
    has_key = !pthread_key_create(&key, on_thread_end);
}

static struct thread *claim_record(void) {
    for (struct thread *thread = threads; thread; thread = thread->next)
        if (!thread->id && !thread->bytes &&
            atomic_compare_exchange_strong(&thread->id, &(pid_t){0}, CLAIMED))
            return thread;
    struct thread *thread = calloc(1, sizeof *thread);
    if (!thread) return NULL;
    thread->id = CLAIMED;
    while (!atomic_compare_exchange_weak(&threads, &thread->next, thread)) {}
    return thread;
}

static struct thread *registered(void) { return has_key ? pthread_getspecific(key) : NULL; }

struct thread *threads_self(void) {
    struct thread *thread = registered();
    if (thread || !has_key || !process_is_attached() || (uint64_t)pthread_self() == helper_thread())
        return thread;
    if (!(thread = claim_record())) return NULL;
    pthread_getcpuclockid(pthread_self(), &thread->cpu_clock);
    thread->is_delegate = caller_is_torch_thread();
    thread->gpus = thread->worked_ns = 0;
    thread->blocking_calls = 0; /* the last owner may have been cancelled in a call */
    thread->id = pthread_setspecific(key, thread) ? 0 : (pid_t)syscall(SYS_gettid);
    return registered();
}

struct thread *threads_note_work(void) {
    struct thread *thread = threads_self();
    if (!thread) return NULL;
    uint64_t now = now_ns();
    if (now - thread->worked_ns > PAUSE && !thread->blocking_calls) thread->began_ns = now;
    thread->worked_ns = now;
    return thread;
}

void threads_note_allocation(int gpu, uint64_t bytes) {
    struct thread *thread = threads_note_work();
    if (!thread) return;
    thread->bytes += bytes;
    thread->gpus |= UINT64_C(1) << gpu;
}

struct thread *threads_begin_blocking(struct thread *self) {
    if (self) self->blocking_calls++;
    return self;
}

void threads_end_blocking(struct thread *self) {
    if (!self) return;
    self->worked_ns = now_ns();
    self->blocking_calls--;
}

/* Makes a call that may wait for the GPU. A thread that does nothing but that gets no record. */
int threads_invoke_blocking(struct call *call) {
    struct thread *self = threads_begin_blocking(registered());
    int result = invoke(call);
    threads_end_blocking(self);
    return result;
}
