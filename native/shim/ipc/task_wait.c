/* Lets a failing call of an Executor's task wait for the Executor's other tasks to end.
 *
 * The thread may hold a library's lock, so it runs no Python. It posts its request in a slot, which the
 * Executor's monitor thread answers, and it gives up if that thread stops looking. */
#include <unistd.h>

#include "abi/executor.h"
#include "ipc/ipc.h"
#include "reclaim/reclaim.h"

#define SILENCE (10 * SECOND)
#define PAUSE_US 2000

static _Thread_local struct task_slot *this_threads;

EXPORT void elbowroom_set_task_slot(struct task_slot *slot) { this_threads = slot; }

bool task_is_running(void) { return this_threads != NULL; }

bool task_wait(const struct need *need, const struct rescue *rescue) {
    struct task_slot *slot = this_threads;
    if (!slot || slot->state != SLOT_READY) return false;
    /* The other tasks could not end without the GIL, or free anything without PyTorch's lock. */
    if (python_gil_is_mine() || rescue->holds_torch_lock || rescue->obstacle == OBSTACLE_CAPTURE)
        return false;
    slot->size_bytes = need->bytes;
    slot->state = SLOT_ASKED;
    for (uint64_t heartbeat = slot->heartbeat, changed_ns = now_ns(); slot->state == SLOT_ASKED;) {
        usleep(PAUSE_US);
        if (slot->heartbeat != heartbeat) heartbeat = slot->heartbeat, changed_ns = now_ns();
        else if (now_ns() - changed_ns > SILENCE) break;
    }
    return atomic_exchange(&slot->state, SLOT_READY) == SLOT_RETRY;
}
