/* What an Executor's worker thread shares with the allocator hooks, and with the shim. */
#pragma once
#include <stdbool.h>

#include "shared_page.h"

typedef void (*growth_callback)(uint64_t bytes);
typedef bool (*failure_callback)(uint64_t bytes, int earlier_failures);

/* What one worker's task holds and may hold, and the callbacks of its allocator hooks. */
struct task_watch {
    uint64_t held_bytes;
    uint64_t allowed_bytes;         /* 0 between tasks, and while a callback runs */
    growth_callback before_growth;  /* the task is about to go past allowed_bytes */
    growth_callback on_pool_growth; /* a pool is about to take this much GPU memory from the driver */
    failure_callback after_failure; /* returns whether to try again */
};

/* The state of a task_slot. */
enum slot_state { SLOT_OFF = 0, SLOT_READY = 1, SLOT_ASKED = 2, SLOT_RETRY = 3, SLOT_REFUSED = 4 };

/* Where the shim posts a worker's failed call, for the Executor's monitor thread to answer. */
struct task_slot {
    atomic_u64 state; /* enum slot_state */
    atomic_u64 size_bytes;
    atomic_u64 heartbeat; /* the monitor counts it up each time it looks */
};
