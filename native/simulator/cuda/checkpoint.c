// Checkpoint and restore. The data is in host memory all along, so only the target's account changes.
// These calls bypass ENTER(), so that a process that has locked itself can go on to unlock itself.
#include <time.h>

#include "api.h"

struct lock_options {
    unsigned timeout_ms; // 0: none
};

static CUresult find_target(const char *function, pid_t pid, struct account **target) {
    TRY(call_admit(function));
    for (*target = NULL; (*target = ledger_next(*target));)
        if ((*target)->pid == pid) return CUDA_SUCCESS;
    return CUDA_ERROR_NOT_INITIALIZED;
}

static CUresult advance(struct account *target, int from, int to) {
    return atomic_compare_exchange_strong(&target->state, &from, to) ? CUDA_SUCCESS
                                                                     : CUDA_ERROR_ILLEGAL_STATE;
}

static uint64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

API(cuCheckpointProcessGetState, 12080, pid_t pid, int *state) {
    struct account *target;
    TRY(find_target(__func__, pid, &target));
    REQUIRE(state);
    *state = target->state;
    return CUDA_SUCCESS;
}

API(cuCheckpointProcessLock, 12080, pid_t pid, const struct lock_options *options) {
    struct account *target;
    TRY(find_target(__func__, pid, &target));
    TRY(advance(target, PROCESS_RUNNING, PROCESS_LOCKED));
    uint64_t deadline_ms = options && options->timeout_ms ? now_ms() + options->timeout_ms : UINT64_MAX;
    for (; target->in_call; call_pause()) {
        if (!ledger_is_alive(target) || target->pid != pid) return CUDA_ERROR_NOT_INITIALIZED;
        if (now_ms() >= deadline_ms) {
            advance(target, PROCESS_LOCKED, PROCESS_RUNNING);
            return CUDA_ERROR_NOT_READY;
        }
    }
    return CUDA_SUCCESS;
}

API(cuCheckpointProcessCheckpoint, 12080, pid_t pid, const void *options UNUSED) {
    struct account *target;
    TRY(find_target(__func__, pid, &target));
    if (target->state == PROCESS_LOCKED && target->immovable) return CUDA_ERROR_NOT_SUPPORTED;
    return advance(target, PROCESS_LOCKED, PROCESS_CHECKPOINTED);
}

API(cuCheckpointProcessRestore, 12080, pid_t pid, const void *options UNUSED) {
    struct account *target;
    TRY(find_target(__func__, pid, &target));
    if (target->state != PROCESS_CHECKPOINTED) return CUDA_ERROR_ILLEGAL_STATE;
    if (target->restore_failed) return CUDA_ERROR_OPERATING_SYSTEM;
    CUresult result = result_of_grant(ledger_restore(target));
    target->restore_failed = result != CUDA_SUCCESS; // as with driver 580, there is no second try
    return result;
}

API(cuCheckpointProcessUnlock, 12080, pid_t pid, const void *options UNUSED) {
    struct account *target;
    TRY(find_target(__func__, pid, &target));
    return advance(target, PROCESS_LOCKED, PROCESS_RUNNING);
}
