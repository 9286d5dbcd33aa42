/* Lets a failing call of an Executor's task wait for the Executor's other tasks to end.
 *
 * The thread may hold a library's lock, so it runs no Python. It posts its request in a slot, which the
 * Executor's monitor thread answers, and it gives up if that thread stops looking. */
#include <unistd.h>

#include "shim.h"

#define SILENCE (10 * SECOND)
#define NAP_MICROSECONDS 2000

enum slot_state { SLOT_OFF, SLOT_READY, SLOT_ASKED, SLOT_RETRY, SLOT_REFUSED };
struct slot { /* _executor/native_hooks.py has the same fields and states */
    cell state, bytes, heartbeat;
};
static _Thread_local struct slot *this_threads;

EXPORT void elbowroom_set_task_slot(struct slot *slot) { this_threads = slot; }

bool task_wait(const struct need *need, const struct rescue *rescue) {
    struct slot *slot = this_threads;
    if (!slot || slot->state != SLOT_READY) return false;
    /* The other tasks could not end without the GIL, or free anything without PyTorch's lock. */
    if (python_gil_is_mine() || rescue->holds_torch_lock || rescue->obstacle == OBSTACLE_CAPTURE)
        return false;
    slot->bytes = need->bytes;
    slot->state = SLOT_ASKED;
    for (uint64_t heartbeat = slot->heartbeat, heard_ns = now_ns(); slot->state == SLOT_ASKED;) {
        usleep(NAP_MICROSECONDS);
        if (slot->heartbeat != heartbeat) heartbeat = slot->heartbeat, heard_ns = now_ns();
        else if (now_ns() - heard_ns > SILENCE) break;
    }
    return atomic_exchange(&slot->state, SLOT_READY) == SLOT_RETRY;
}
