/* What the shim's files share. docs/architecture.md explains the whole. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "glibc.h"
#include "shared_page.h"

#define EXPORT __attribute__((visibility("default")))
#define MS 1000000ull
#define SECOND (1000 * MS)
#define POLL (20 * MS) /* how often a waiting thread shows that it is alive */

enum {
    CUDA_SUCCESS = 0,
    CUDA_INVALID_VALUE = 1,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NOT_INITIALIZED = 3,
    CUDA_DEINITIALIZED = 4,
    CUDA_INVALID_CONTEXT = 201,
    CUDA_INVALID_HANDLE = 400,
    CUDA_NOT_FOUND = 500,
    CUDA_NOT_READY = 600,
    CUDA_CONTEXT_IS_DESTROYED = 709,
    CUDA_NOT_SUPPORTED = 801,
};

/* Every call that we wrap takes only integers and pointers, at most 14 words of them. Passing on more
 * words than the caller gave is harmless on x86-64 and aarch64, so one signature serves them all. */
typedef uintptr_t word;
#define PARAMETERS                                                                                          \
    word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m, \
        word n
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n
typedef int (*driver_function)(PARAMETERS);

struct call {
    driver_function real;
    word arg[14];
};
typedef int handler(struct call *);

/* entry.c: the ways in. */
const char *entry_name(driver_function real);

/* gate.c: holds every call while the process is parked. Both return 0, or the error for the call. */
extern __attribute__((visibility("hidden"))) atomic_bool gate_is_closed;
int gate_wait(void) __attribute__((used));

static inline int gate_pass(void) {
    return __builtin_expect(atomic_load_explicit(&gate_is_closed, memory_order_acquire), 0) ? gate_wait() : 0;
}

/* gated.c: stubs that do nothing but pass the gate. */
driver_function gated_wrap(driver_function real);

static inline int invoke(const struct call *call) {
    int refusal = gate_pass(); /* a handler may have waited since it was entered */
    if (refusal) return refusal;
    const word *w = call->arg;
    return call->real(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13]);
}

/* driver.c: the shim's own questions to the real driver. A GPU is a CUDA device ordinal, or -1. */
void *driver_symbol(const char *name);
int driver_current_gpu(void **context);
bool driver_describe(int gpu, uint8_t uuid[16], uint64_t *total_bytes);
bool driver_primary_is_active(int gpu);
void *driver_current_pool(int gpu);
bool driver_adopt(void *context);
void *driver_default_pool(int gpu);
uint64_t driver_trim_pool(void *pool);
const char *driver_error_name(int code);

/* process.c: this process's shared page, and its line to the governor. */
extern __attribute__((visibility("hidden"))) struct shared_page *_Atomic shared_page;
bool process_attach(void);
bool process_is_attached(void);
bool process_is_standalone(void);
struct gpu *process_gpu(int gpu);
uint64_t process_gpu_total(int gpu);
bool process_ring_governor(void);
const char *process_notify_socket(void);
uint64_t process_start_thread(void *(*run)(void *));
void process_wake(void);
void process_sleep(uint32_t bell, uint64_t ns);
uint64_t now_ns(void);

static inline void note_work(void) {
    struct shared_page *page = atomic_load_explicit(&shared_page, memory_order_acquire);
    if (page && !atomic_load_explicit(&page->worked, memory_order_relaxed))
        atomic_store_explicit(&page->worked, 1, memory_order_relaxed);
}

/* retry.c: make a call that takes device memory, waiting for the memory if need be. */
struct need {
    int gpu;
    uint64_t bytes; /* 0 if unknown */
    bool ask_first;
    enum { NOT_POOLED, POOL_BLOCK, POOL_PAGE, POOL_ASYNC } pooling; /* how a framework's pool would use it */
    void (*on_success)(struct call *, const struct need *);
    void *context;
};
int retry_attempt(struct call *call, const struct need *need);
int retry_call(struct call *call, const struct need *need);
int retry_implicit(struct call *call);
extern __attribute__((visibility("hidden"))) atomic_int retry_trials;
void retry_end_trial(void);
handler on_launch, on_implicit, on_stream_create;

/* request.c: one thread's question to the governor. */
struct pending {
    struct request *request;
    uint64_t since_ns;
    char where[WHERE_SIZE];
};
enum verdict request_await(struct pending *pending, enum request_kind kind, const struct need *need);
enum verdict request_knock(struct pending *pending, int gpu);
void request_withdraw(struct pending *pending);

/* park.c: the thread that moves the process to host RAM and back. */
extern atomic_bool park_is_exiting;
extern cell park_knocked_ns;
void park_start(void);
void park_rule_out(enum tie tie);

/* room.c: whether a parked process would fit, for when there is no governor to say. */
bool room_is_steadily_free(void);

/* interrupt.c: let Ctrl-C end a wait. */
void interrupt_watch(void);
void interrupt_unwatch(void);
bool interrupt_since(uint64_t ns);

/* caller.c: who made the failing call. */
struct caller {
    bool is_torch; /* the nearest framework on the stack is PyTorch's allocator or stream pool */
    const char *library, *called_by;
    uintptr_t site; /* tells places apart where there is no Python line */
};
struct caller caller_identify(void);
bool caller_may_be_torch(void);
bool caller_is_nccl(void);

/* rescue.c: empty this process's own caches, cheapest first, until a call succeeds. */
enum obstacle { OBSTACLE_NONE, OBSTACLE_CAPTURE, OBSTACLE_GIL, OBSTACLE_TIMEOUT };
struct rescue {
    struct caller caller;
    bool holds_torch_lock;
    uint64_t reclaimed_bytes;
    enum obstacle obstacle;
    char where[WHERE_SIZE];
};
int rescue_call(struct call *call, const struct need *need, struct rescue *rescue, bool thoroughly);

/* task_wait.c: wait for the other tasks of an Executor. Returns whether to try the call again. */
bool task_wait(const struct need *need, const struct rescue *rescue);

/* report.c: tell the user, once for each place. */
void report(const struct rescue *rescue, const struct need *need, bool rescued);
void report_write(const char *text);

/* flight.c: notes in the job's flight record. A note begins with a line of figures. */
void flight_read_environment(void);
bool flight_is_recorded(void);
int flight_begin_note(const char *kind, const uint64_t figures[], int count); /* safe in a signal handler */
void flight_ran_out(const struct call *call, const struct need *need, const struct rescue *rescue);
void flight_failed(driver_function real, int code);

/* crash.c: the note of a fatal signal. */
void crash_watch(void);
void crash_spare_a_stack(void);

/* helper.c: the thread that empties caches. helper.py has the same numbers for tasks and permits. */
enum task { TASK_RECLAIM, TASK_LOOK, TASK_INTERRUPTED, TASK_WHERE, TASK_PREPARE, TASK_MEASURE, TASK_WATCH };
enum permit { PERMIT_CACHES = 1, PERMIT_TORCH = 2, PERMIT_DEEP = 4 };
struct errand {
    enum task task;
    int gpu;
    int rung; /* for TASK_WATCH, the descriptor for stacks, or -1 */
    bool holds_torch_lock;
    uint64_t thread;
    /* The answer: */
    bool has_more; /* there is a further rung; for TASK_WATCH, the program's faulthandler is on */
    uint64_t trimmed_bytes;
    char where[WHERE_SIZE]; /* for TASK_MEASURE, the bytes in decimal; empty if they are unknown */
};
extern atomic_int threads_holding_torch_lock;
void helper_start(void);
void helper_await_watch(void);
int helper_no_permits(void);
uint64_t helper_thread(void);
void helper_use_context(int gpu, void *context);
void helper_forget_context(void *context);
enum obstacle helper_ask(struct errand *errand);
void helper_leave(struct errand errand);
void helper_await_reclaim(void);

/* python.c: the job's interpreter, if it has one. */
extern atomic_bool torch_unlocks;         /* its allocator lets go of its lock round a plain allocation */
extern atomic_bool torch_in_private_pool; /* as of the latest TASK_LOOK */
void python_find(void);
bool python_is_running(void);
bool python_gil_is_mine(void);
void *python_release_gil(void);
void python_restore_gil(void *state);
void python_serve(struct errand *errand, int (*permits)(void));

/* stacks.c: what the interpreter's threads are running. For a thread that holds the GIL. */
void stacks_find(void);
bool stacks_others_are_harmless(char own_line[WHERE_SIZE]);

/* records.c: what the process owns. */
enum record_kind {
    RECORD_POINTER,
    RECORD_ARRAY,
    RECORD_HANDLE,
    RECORD_MAPPING,
    RECORD_POOL,
    RECORD_CONTEXT,
    RECORD_CAPTURE
};
struct record {
    enum record_kind kind;
    word key;
    int gpu;
    uint64_t bytes;
    void *context; /* goes when this does; NULL if it outlives contexts */
    word handle;   /* of a mapping */
    int references;
};
bool records_add(struct record record);
bool records_find(enum record_kind kind, word key, struct record *found);
bool records_take(enum record_kind kind, word key, struct record *taken);
bool records_retain(enum record_kind kind, word key);
size_t records_list(enum record_kind kind, int gpu, word keys[], size_t most);
void records_drop_context(void *context, void (*each)(const struct record *));

/* memory.c, context.c and capture.c: the calls that change what it owns. */
extern cell memory_freed_bytes; /* ever, on any GPU */
void memory_credit(const struct record *record);
handler on_alloc, on_alloc_pitch, on_alloc_async, on_alloc_from_pool, on_free;
handler on_array_create, on_array_3d_create, on_array_destroy;
handler on_mem_create, on_mem_release, on_mem_retain, on_mem_map, on_mem_unmap;
handler on_pool_create, on_pool_at_location, on_pool_destroy, on_share, on_managed;
handler on_primary_retain, on_primary_release, on_primary_reset, on_ctx_create, on_ctx_create_v3,
    on_ctx_create_v4, on_ctx_destroy;
handler on_begin_capture, on_end_capture;
bool capture_is_under_way(void);
