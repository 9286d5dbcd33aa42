/* The shim's calls to helper.py. That file is compiled into the shim, so the two always match. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "shared_page.h"

#define SPARE_SIGNAL 63 /* see shim/record/crash.c */
#define NOTE_SLOTS 64   /* see shim/record/flight.c */
#define POOLS_SIZE 200

/* What the helper is asked to do. */
enum helper_op {
    OP_RECLAIM = 0,            /* run one stage of freeing the process's own memory */
    OP_CHECK_PRIVATE_POOL = 1, /* find whether a private pool of PyTorch's is in use */
    OP_INTERRUPTED = 2,        /* a signal has ended a wait: let its exception replace PyTorch's */
    OP_WHERE = 3,              /* only find the thread's line */
    OP_PREPARE = 4,            /* a framework has started: change PyTorch's setting if need be */
    OP_MEASURE = 5,            /* find the pools' sizes, and how much a reclaim would free */
    OP_WATCH = 6,              /* arrange for a crash or an exception to be recorded */
    OP_SAY = 7,                /* show a message in a notebook's running cell */
    OP_TRACE_CUPY = 8,         /* wrap CuPy's allocator, if it is a pool's own */
    OP_PACK_TORCH = 9,         /* the process has overflowed: have PyTorch leave fewer gaps */
};

/* What the helper may do at this moment, as bits. */
enum allowed_action {
    ALLOW_CACHES = 1,    /* empty or measure the caches other than PyTorch's */
    ALLOW_TORCH = 2,     /* and PyTorch's */
    ALLOW_CALLBACKS = 4, /* collect garbage, and run the program's on_pressure callbacks */
};

/* The argument of `serve`. */
struct helper_request {
    enum helper_op op;
    uint64_t thread; /* the one that is waiting for the reply, or 0 */
    int gpu;
    int allowed;   /* bits of enum allowed_action */
    int stage;     /* OP_RECLAIM: counted from 0, cheapest first */
    int stacks_fd; /* OP_WATCH: where faulthandler is to write, or -1 */
};

/* The result of `serve`. */
struct helper_reply {
    bool torch_unlocks;    /* PyTorch's allocator releases its lock around a plain allocation */
    bool has_next_stage;   /* OP_RECLAIM */
    bool in_private_pool;  /* OP_CHECK_PRIVATE_POOL */
    bool has_faulthandler; /* OP_WATCH: the program's own is on */
    bool is_measured;      /* OP_MEASURE: cached_bytes is valid */
    bool is_kernel;        /* the process is a notebook's kernel */
    uint64_t cached_bytes;
    char where[WHERE_SIZE]; /* the waiting thread's line in the user's code */
    char pools[POOLS_SIZE]; /* OP_MEASURE: the members of a JSON object, for record/usage.c */
};
