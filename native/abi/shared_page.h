/* The page of memory that each process shares with its governor.
 *
 * It holds states, never messages, so a lost wake-up or a new governor loses nothing. Each field has
 * one writer unless it says otherwise, and nobody locks it, so a killed process stalls no one. */
#pragma once
#include <stdint.h>

#define SHARED_PAGE_MAGIC 0x30316d6f6f72626cull /* change it whenever the layout changes */
#define MAX_GPUS 32
#define MAX_REQUESTS 64
#define WHERE_SIZE 120 /* of a "file:line" */
#define NOTICE_SIZE 1024
#define FOLDER_SIZE 576
#define RESCUE_NOTES 16
#define ANSWER_BITS 3
#define ORDER_BITS 2

typedef _Atomic uint64_t atomic_u64;

/* Why a call is waiting for the governor. */
enum request_kind {
    REQUEST_ASK = 1,     /* it asks before it allocates */
    REQUEST_FAILED = 2,  /* the driver has refused its allocation */
    REQUEST_REPORT = 3,  /* it has made a context, which the governor is to measure */
    REQUEST_RESTORE = 4, /* its process is parked */
    REQUEST_URGENT = 5,  /* the same, and a signal's handler is waiting for the call */
};

/* What the governor tells a waiting call. */
enum answer {
    ANSWER_NONE = 0,
    ANSWER_GO = 1,
    ANSWER_FAIL = 2,
    ANSWER_HOST = 3,      /* go on, with what does not fit mapped from host RAM */
    ANSWER_FALL_BACK = 4, /* no wait would help, so use the fallback */
};

/* Whether a process can use its GPU memory. */
enum residency {
    RESIDENCY_RESIDENT = 0, /* all of it is mapped, from the GPU or from host RAM */
    RESIDENCY_PARKING = 1,
    RESIDENCY_PARKED = 2, /* some of it is swapped out, so its calls wait */
    RESIDENCY_RESTORING = 3,
    RESIDENCY_REMAPPING = 4, /* blocks are moving between the GPU and mapped host RAM */
};

/* What the governor tells a process to do with `order_bytes`. Whole blocks move, so it may be more. */
enum order_kind {
    ORDER_PARK = 0,    /* swap out that much, or all that can move */
    ORDER_RESTORE = 1, /* swap everything in: that much to mapped host RAM, and the rest to the GPU */
    ORDER_PROMOTE = 2, /* move at most that much from mapped host RAM to the GPU */
};

/* How the last order ended. */
enum order_outcome {
    OUTCOME_DONE = 0,
    OUTCOME_IGNORED = 1, /* it had lapsed or was ruled out, or the process's kernels went on running */
    OUTCOME_NO_ROOM = 2, /* where the blocks were to go; nothing is lost */
};

/* What rules out moving any of a process's memory, as bits. */
enum park_blocker {
    BLOCKER_NONE = 0,
    BLOCKER_UNSUPPORTED = 1,   /* the driver, the GPU or the processor lacks something */
    BLOCKER_OPTED_OUT = 2,     /* its job keeps the driver's own allocations */
    BLOCKER_DIRECT_ACCESS = 4, /* RDMA, video engines or OptiX reach its memory without a call that we see */
    BLOCKER_TOOL = 8,
    BLOCKER_REFUSED = 16,
    BLOCKER_CAPTURE = 32,
    BLOCKER_SEVERAL_GPUS = 64, /* it uses them, or sees them and has no blocks: see move/peers.c */
};

/* The process's use of one CUDA device ordinal. */
struct page_gpu {
    uint8_t uuid[16];
    atomic_u64 known;          /* uuid is valid */
    atomic_u64 bytes;          /* explicit allocations, wherever they are. Of these: */
    atomic_u64 movable_bytes;  /* on the GPU, and able to leave it */
    atomic_u64 swapped_bytes;  /* in host RAM, and unmapped */
    atomic_u64 overflow_bytes; /* in host RAM, and mapped */
    atomic_u64 peak_bytes;
    atomic_u64 contexts;
    atomic_u64 reclaimed_bytes;         /* what the last reclaim for another process freed, */
    atomic_u64 reclaimed_down_to_bytes; /* and what was left after it */
    atomic_u64 cached;                  /* 1 + what a reclaim would free, as last measured; 0 if unknown */
    atomic_u64 overflow_cost;           /* the estimated percentage of its time that goes to overflow */
    atomic_u64 own_overflow_limit;      /* the overflow that the program itself has allowed */
    /* Written by the governor: */
    atomic_u64 overflow_limit; /* the most overflow that it may take for requests that do not fit the GPU */
    atomic_u64 most_overflow_bytes; /* for any purpose, since host RAM has no more; 0 if none can be mapped */
    atomic_u64 ask_until_ns;        /* ask before allocating; it lapses by itself if the governor dies */
    atomic_u64 capacity_bytes;      /* the most that `bytes` could ever be; 0 if unknown */
    atomic_u64 allowance;           /* 1 + what `bytes` may reach unasked; 0 unless the driver overcommits */
    atomic_u64 room;             /* 1 + what `bytes` could be with the other jobs gone; 0 if there are none */
    atomic_u64 room_measured_ns; /* the readings behind `room` are later than this; written after it */
};

/* One waiting call. */
struct page_request {
    atomic_u64 taken;
    atomic_u64 question; /* 0 if there is none; a new number for each answer wanted */
    atomic_u64 kind;     /* enum request_kind */
    atomic_u64 gpu;
    atomic_u64 bytes;        /* 0 if the call has no size */
    atomic_u64 is_movable;   /* what it allocates can itself be mapped from host RAM */
    atomic_u64 has_fallback; /* its process may be able to serve it from host RAM, or after its own threads */
    atomic_u64 since_ns;
    atomic_u64 alive_ns; /* goes stale when the process is stopped */
    atomic_u64 answer;   /* by the governor: question << ANSWER_BITS | enum answer */
    char where[WHERE_SIZE];
};

/* One rescue, for the flight record. The latest few are kept, each at its number modulo RESCUE_NOTES. */
struct rescue_note {
    atomic_u64 number; /* counted from 1; 0 while the rest is written */
    atomic_u64 bytes;
    char library[16];
    char where[WHERE_SIZE];
};

/* The whole page. */
struct page {
    uint64_t magic;
    uint64_t job;               /* 0 for a standalone process */
    _Atomic uint32_t futex;     /* either side changes it to wake the process's waiting threads */
    _Atomic uint32_t is_ending; /* its Python has begun to shut down */
    atomic_u64 worked;          /* set by GPU work, cleared by the governor */
    atomic_u64 park_blockers;
    atomic_u64 is_linked; /* it works in step with other processes, through shared GPU memory or NCCL */
    atomic_u64 is_kernel; /* of a notebook; helper.py says so */
    atomic_u64 residency;
    atomic_u64 order_outcome; /* enum order_outcome; written before order_done */
    atomic_u64 order_done;
    /* NVML's figure and `bytes` agree only if these two are equal, and do not change while NVML is read. */
    atomic_u64 changes_begun;
    atomic_u64 changes_ended;
    atomic_u64 reclaims_done;
    atomic_u64 rescues;
    atomic_u64 spare_copy_bytes; /* host RAM that holds no data, and that the next park would use */
    atomic_u64 watches_exit;     /* it is standalone, and so reports its own end: */
    atomic_u64 exit_status;      /* 1 + the status, once it has called exit() */
    /* Written by the governor: */
    atomic_u64 reclaims_asked;
    atomic_u64 sizes_asked; /* changes when `cached` is to be measured again */
    atomic_u64 usage_asked; /* changes when a note of what fills its memory is to be written */
    atomic_u64 rescues_read;
    atomic_u64 heartbeat_ns;
    atomic_u64 max_wait_ns;        /* 1 + its job's --max-wait; 0 if there is none */
    atomic_u64 keep_copy_until_ns; /* the spare host copy is not given back before then */
    atomic_u64 wanted_copy_bytes;  /* and is grown to this size meanwhile */
    atomic_u64 order_bytes;
    atomic_u64 order;          /* a new number << ORDER_BITS | enum order_kind; written last */
    atomic_u64 order_until_ns; /* the order is void unless it is begun by then */
    atomic_u64 park_reason;    /* only for the next governor to read */
    atomic_u64 has_notice;     /* a waiting call prints the notice, and clears this */
    char notice[NOTICE_SIZE];
    char flight_folder[FOLDER_SIZE]; /* of a standalone process; written before the first heartbeat */
    struct page_gpu gpus[MAX_GPUS];
    struct page_request requests[MAX_REQUESTS];
    struct rescue_note rescue_notes[RESCUE_NOTES];
};
