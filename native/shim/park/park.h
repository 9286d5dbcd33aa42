/* Parking: moving the process's GPU memory to host RAM and back, and holding its calls meanwhile. */
#pragma once
#include "abi/shared_page.h"
#include "os/os.h"

/* park_barrier.c: holds every call while the process is parked. Both return 0, or the call's error. */
extern HIDDEN atomic_bool barrier_is_closed;
int barrier_wait(void) __attribute__((used));

static inline int barrier_pass(void) {
    bool is_closed = atomic_load_explicit(&barrier_is_closed, memory_order_acquire);
    return __builtin_expect(is_closed, 0) ? barrier_wait() : 0;
}

/* park.c: the thread that parks and restores. */
extern atomic_bool park_is_exiting;
extern atomic_u64 park_restore_wanted_ns; /* when a call last waited at the barrier */
void park_start(void);
void park_rule_out(enum park_blocker blocker);

/* orphan_restore.c: whether a parked process that has no governor would fit on its GPUs. */
bool orphan_has_room(void);
