/* Tracing which line of the user's code holds which GPU memory. _diagnose/memory draws the conclusions.
 *
 * It runs beneath the frameworks' allocators, with their locks held. So it never waits for the GIL, runs no
 * bytecode and makes no driver call, and nothing is waited for under its own lock. */
#pragma once
#include "alloc/alloc.h"

#define PATH_LETTERS 200
#define NAME_LETTERS 60

/* frames.c: the calling thread's Python stack, read without the GIL. */
struct python_line {
    void *code;
    int line;
    uint64_t instruction; /* tells two calls on one line apart */
    int depth;            /* how many frames of libraries it has called */
};
void frames_calibrate(void); /* with the GIL, and two Python frames on the stack */
void frames_stop(void);
int frames_of_user(struct python_line places[], int most); /* innermost first; returns how many */
#define JSON_SIZE(letters) (12 * (letters) + 1)
void frames_path(const struct python_line *place, char json[JSON_SIZE(PATH_LETTERS)]);
void frames_function(const struct python_line *place, char json[JSON_SIZE(NAME_LETTERS)]);

/* samples.c: a sample of the live allocations. */
struct site {
    uint64_t key;
    char *path, *function; /* as the insides of JSON strings; NULL for what no Python line allocated */
    int line;
    _Atomic unsigned cell; /* of a notebook */
    uint32_t visits;
};
struct sample {
    uint64_t bytes; /* with the like of it that were not sampled */
    uint64_t clock_bytes, born_ns;
    struct site *site;
    uint32_t round; /* the number of the backward pass if `is_in_pass`, or else of the visit to its site */
    int thread;     /* 0 for a backward pass's */
    uint8_t gpu;
    bool is_in_pass; /* it was allocated for a graph of PyTorch's autograd, or by the backward pass */
};
struct history {
    uint64_t live_bytes, clock_bytes; /* the clock counts all that was ever allocated */
    uint64_t peak_bytes, peak_clock_bytes;
    uint64_t usual_bytes; /* the highest peak below which the program has worked for a while */
    uint32_t pass;        /* how many backward passes have ended */
};
enum origin { ORIGIN_PLAIN, ORIGIN_GRAPH, ORIGIN_BACKWARD };
void samples_start(void);
void samples_add(word address, uint64_t bytes, int gpu, enum origin origin);
void samples_forget(word address);
void samples_end_backward(void);
void samples_tick(void);
void samples_name_cells(unsigned (*number_of)(const char *path));
struct sample *samples_copy(int gpu, size_t *count, struct history *history); /* the caller frees it */
void samples_stop_reading_frames(void);

/* All that an allocation or a free touches unless it is sampled. Between two of a program's operations the
 * caches have gone cold, so each line of data or code costs more than the instructions do. */
#define MARK_BITS 16
#define STORE(variable, value) atomic_store_explicit(&(variable), value, memory_order_relaxed)
#define LOAD(variable) atomic_load_explicit(&(variable), memory_order_relaxed)
extern HIDDEN struct sampler {
    _Alignas(64) atomic_bool is_on;
    atomic_u64 threshold_bytes, driver_calls;
    atomic_u64 random;                     /* two threads may draw the same number, which does no harm */
    _Atomic uint8_t marks[1 << MARK_BITS]; /* how many samples' addresses have each hash */
} sampler;

static inline _Atomic uint8_t *samples_mark(word address) {
    return &sampler.marks[address * GOLDEN_RATIO >> (64 - MARK_BITS)];
}

static inline bool samples_may_have(word address) { return LOAD(*samples_mark(address)); }

/* Returns the bytes that an allocation is to stand for, or 0 if it is not to be sampled. */
static inline uint64_t samples_draw(uint64_t bytes) {
    uint64_t threshold = LOAD(sampler.threshold_bytes);
    if (bytes >= threshold) return bytes;
    uint64_t random = LOAD(sampler.random) * 6364136223846793005ull + 1;
    STORE(sampler.random, random);
    return (random >> 32) * threshold >> 32 < bytes ? threshold : 0;
}

/* sources.c: the driver's allocations, and those inside PyTorch's and CuPy's pools. */
void trace_allocated(word address, const struct need *need);
void trace_freed(const struct resource *resource);
bool trace_wants_cupy(void); /* the helper is to see whether there is a pool to wrap */
void *trace_wrap_cupy(void *self, void *arguments);
struct pool_size {
    uint64_t live_bytes, reserved_bytes;
    uint64_t growing_bytes; /* the pages that this thread has taken for a block that is not yet whole */
};
struct pool_size trace_torch_pool(int gpu); /* as of its last allocation or free */
const char *trace_latest_pool(void);
