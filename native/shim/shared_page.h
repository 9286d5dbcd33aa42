/* The page that a process shares with its governor. src/elbowroom/_cuda/shared_page.py mirrors it.
 *
 * It holds states, never messages, so a lost wake-up or a new governor loses nothing. Each field has
 * one writer unless it says otherwise, and nobody locks it, so a killed process stalls no one. */
#pragma once
#include <stdint.h>

#define SHARED_PAGE_MAGIC 0x34306d6f6f72626cull /* changes with the layout */
#define MAX_GPUS 32
#define MAX_REQUESTS 64
#define WHERE_SIZE 120
#define NOTICE_SIZE 1024
#define RESCUE_NOTES 16

typedef _Atomic uint64_t cell;

enum request_kind {
    REQUEST_ASK = 1,    /* may I grow? */
    REQUEST_FAILED = 2, /* the driver said no */
    REQUEST_REPORT = 3, /* I have a new context: measure me */
    REQUEST_RETURN = 4, /* I am parked, and have a call to make */
    REQUEST_URGENT = 5, /* the same, and a signal's handler waits for that call */
};

enum verdict { VERDICT_NONE = 0, VERDICT_GO = 1, VERDICT_FAIL = 2 };

/* STRANDED is for good: the driver never recovers from a restore that failed. */
enum place { PLACE_RESIDENT, PLACE_LEAVING, PLACE_PARKED, PLACE_RETURNING, PLACE_STRANDED };

/* What rules out parking, as bits. */
enum tie {
    TIE_UNSUPPORTED = 1,
    TIE_MANAGED = 2,
    TIE_SHARED = 4,
    TIE_NCCL = 8,
    TIE_TOOL = 16,
    TIE_REFUSED = 32,
    TIE_CAPTURE = 64,
};

/* One for each CUDA device ordinal of the process. */
struct gpu {
    uint8_t uuid[16];
    cell known; /* uuid is valid */
    cell bytes; /* explicit allocations */
    cell peak_bytes;
    cell contexts;
    cell reclaimed_bytes;         /* what the last reclaim for a neighbour gave, */
    cell reclaimed_down_to_bytes; /* and what was left after it */
    cell cached;                  /* 1 + what a reclaim would give, as last measured; 0 if unknown */
    /* Written by the governor: */
    cell ask_until_ns;   /* ask before growing; it lapses by itself if the governor dies */
    cell ceiling_bytes;  /* the most that `bytes` could ever be; 0 if unknown */
    cell implicit_bytes; /* the rest of its footprint, which NVML cannot tell once it is parked */
};

struct request {
    cell taken;
    cell question; /* 0 if there is none; a new number for each answer wanted */
    cell kind;
    cell gpu;
    cell bytes; /* 0 if the call has no size */
    cell since_ns;
    cell alive_ns; /* goes stale when the process is stopped */
    cell answer;   /* by the governor: question << 2 | verdict */
    char where[WHERE_SIZE];
};

/* For the flight record. The latest few are kept, each at its number modulo RESCUE_NOTES. */
struct rescue_note {
    cell number; /* counted from 1; 0 while the rest is written */
    cell bytes;
    char library[16];
    char where[WHERE_SIZE];
};

struct shared_page {
    uint64_t magic;
    uint64_t job;          /* 0 for a standalone process, which called elbowroom.guard() and has no supervisor */
    _Atomic uint32_t bell; /* a futex: whoever has news changes it */
    _Atomic uint32_t is_ending; /* its Python has begun to shut down */
    cell worked; /* set by GPU work, cleared by the governor */
    cell ties;
    cell place;
    cell order_done;
    /* NVML's figure and `bytes` agree only if these two are equal and stay put while it is read. */
    cell changes_begun;
    cell changes_ended;
    cell reclaims_done;
    cell rescues;
    /* Written by the governor: */
    cell reclaims_asked;
    cell sizes_asked; /* changes when `cached` is wanted anew */
    cell rescues_read;
    cell heard_ns;
    cell order;          /* a new number for each; odd to park, even to return */
    cell order_until_ns; /* if it has not been begun by then, it is void */
    cell motive;         /* why it is parked, for the next governor */
    cell has_notice;     /* for a waiting call to print; it clears this */
    char notice[NOTICE_SIZE];
    struct gpu gpus[MAX_GPUS];
    struct request requests[MAX_REQUESTS];
    struct rescue_note rescue_notes[RESCUE_NOTES];
};
