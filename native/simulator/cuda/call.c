// Initialisation, and the checks at the start of every other call.
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "api.h"
#include "faults.h"

struct account *own_account;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool initialised;

// Checked before the mutex, which a fork may have copied in its locked state. Unlike a fork handler,
// this also catches a raw clone.
static _Atomic pid_t owner;

static CUresult initialise(void) {
    if (initialised) return CUDA_SUCCESS;
    if (!ledger_open()) return CUDA_ERROR_NO_DEVICE;
    TRY(devices_load());
    own_account = ledger_join();
    if (!own_account) return CUDA_ERROR_OUT_OF_MEMORY;
    initialised = true;
    return CUDA_SUCCESS;
}

API(cuInit, 2000, unsigned flags) {
    TRY(fault_for(__func__, CUDA_ERROR_OUT_OF_MEMORY));
    REQUIRE(flags == 0);
    pid_t earlier = 0, self = getpid();
    if (!atomic_compare_exchange_strong(&owner, &earlier, self) && earlier != self)
        return CUDA_ERROR_NOT_INITIALIZED;
    pthread_mutex_lock(&mutex);
    CUresult result = initialise();
    pthread_mutex_unlock(&mutex);
    return result;
}

API(cuDriverGetVersion, 2020, int *version) {
    TRY(fault_for(__func__, CUDA_ERROR_OUT_OF_MEMORY));
    REQUIRE(version);
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult call_admit(const char *function) {
    if (!initialised || owner != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    return fault_for(function, CUDA_ERROR_OUT_OF_MEMORY);
}

void call_pause(void) { nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL); }

int call_begin(void) {
    pthread_mutex_lock(&mutex);
    // We raise our flag and then read the state; a locker writes the state and then reads the flag.
    // So at least one of us sees the other.
    for (;;) {
        own_account->in_call = true;
        if (own_account->state == PROCESS_RUNNING) return 0;
        own_account->in_call = false;
        while (own_account->state != PROCESS_RUNNING) call_pause();
    }
}

void call_end(int *call) {
    (void)call;
    own_account->in_call = false;
    pthread_mutex_unlock(&mutex);
}
