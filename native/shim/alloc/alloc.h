/* Counting what the process allocates, and retrying the calls that run out of memory. */
#pragma once
#include "intercept/intercept.h"

/* retry.c: makes a call that takes GPU memory, and waits for the memory if need be. */
struct need;
typedef int attempt(struct call *, const struct need *);
struct need {
    int gpu;
    uint64_t bytes; /* 0 if unknown */
    bool ask_first;
    bool is_granted;               /* the governor has told it to try again */
    bool is_movable, may_overflow; /* it can be served from mapped host RAM; it is to be, if need be */
    enum { NOT_POOLED, POOL_BLOCK, POOL_PAGE, POOL_ASYNC } pooling; /* how a framework's pool would use it */
    attempt *attempt; /* makes the call once, and counts what it gets; NULL for a plain `invoke` */
    void *context;
    void *pool, *stream; /* of a stream-ordered allocation */
};
int retry_attempt(struct call *call, const struct need *need);
int retry_call(struct call *call, const struct need *need);
int retry_launch(struct call *call); /* after it has failed */
int retry_implicitly(struct call *call, attempt *how);
void retry_end_forwarded_oom(void);
handler on_implicit;

/* alloc_table.c: what the process owns. */
enum resource_kind {
    RESOURCE_POINTER,
    RESOURCE_ARRAY,
    RESOURCE_HANDLE,
    RESOURCE_IMPORT,
    RESOURCE_POOL,
    RESOURCE_CONTEXT,
    RESOURCE_CAPTURE,
    RESOURCE_NCCL_KERNEL
};
struct resource {
    enum resource_kind kind;
    word key;
    int gpu;
    uint64_t bytes;
    void *context;         /* it is freed with this context; NULL if it outlives contexts */
    struct range *range;   /* if the shim has allocated or imported it */
    struct block *block;   /* of a handle */
    bool is_ordinary;      /* of a pool: the shim can serve its allocations */
    struct thread *thread; /* that allocated it */
    int references;
};
bool table_add(struct resource resource);
bool table_find(enum resource_kind kind, word key, struct resource *found);
bool table_take(enum resource_kind kind, word key, struct resource *taken);
bool table_retain(enum resource_kind kind, word key);
size_t table_list(enum resource_kind kind, int gpu, word keys[], size_t most);
void table_drop_context(void *context, void (*each)(const struct resource *));

/* memory.c, context.c and capture.c: the calls that change what it owns. */
extern atomic_u64 memory_reclaimed_bytes; /* that the helper has ever freed, on any GPU */
int memory_gpu_at(const struct location *location);
void memory_charge(int gpu, uint64_t bytes, void *context);
void memory_credit(const struct resource *resource);
handler on_alloc, on_alloc_pitch, on_alloc_async, on_alloc_from_pool, on_free, on_free_async, on_synchronize;
handler on_array_create, on_array_3d_create, on_array_destroy;
handler on_pool_create, on_pool_at_location, on_pool_destroy, on_share;
bool contexts_has(void *context);
void *contexts_any(void);
int contexts_synchronize(void);
void contexts_await_synchronizing(uint64_t limit_ns);
handler on_primary_retain, on_primary_release, on_primary_reset, on_ctx_create, on_ctx_create_v3,
    on_ctx_create_v4, on_ctx_destroy;
handler on_begin_capture, on_end_capture;
bool capture_is_under_way(void);
