/* Graph capture: while any stream is capturing, no cache is emptied and no pool gets a trial failure. */
#include <pthread.h>

#include "shim.h"

#define CUDA_CAPTURE_UNMATCHED 903
#define CUDA_CAPTURE_WRONG_THREAD 908

static atomic_int captures;

bool capture_is_under_way(void) { return captures > 0; }

static void count(int change) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    if ((captures += change)) shared_page->ties |= TIE_CAPTURE;
    else shared_page->ties &= ~(uint64_t)TIE_CAPTURE;
    pthread_mutex_unlock(&mutex);
}

int on_begin_capture(struct call *call) {
    if (!process_is_attached()) return invoke(call);
    count(1);
    helper_await_reclaim();
    int result = invoke(call);
    if (result != CUDA_SUCCESS || !records_add((struct record){.kind = RECORD_CAPTURE, .key = call->arg[0]}))
        count(-1);
    return result;
}

int on_end_capture(struct call *call) {
    int result = invoke(call);
    struct record record;
    bool goes_on = result == CUDA_CAPTURE_UNMATCHED || result == CUDA_CAPTURE_WRONG_THREAD;
    if (!goes_on && process_is_attached() && records_take(RECORD_CAPTURE, call->arg[0], &record)) count(-1);
    return result;
}
