/* Memory that can move: blocks of the virtual memory API behind addresses that never change.
 *
 * All of it is used by calls in flight, or by the park thread while none is. */
#pragma once
#include "alloc/alloc.h"

#define GRANULE (2 * MIB) /* the unit of the driver's physical memory */
#define SMALL_LIMIT MIB   /* up to this size, the driver packs allocations together, so they stay its own */

#define HOST_PAGE_BYTES 4096

static inline uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) / unit * unit; }

/* block.c: one physical allocation. The lock guards the list of them, their fields, and the ranges. */
enum place { ON_GPU, SWAPPED, IN_HOST };
struct block {
    word handle;  /* the driver's, which changes with each move */
    word address; /* where it is mapped, or will be again */
    uint64_t bytes;
    struct allocation_properties properties; /* as it is on the GPU */
    enum place place;
    bool is_writable;          /* the GPU can read and write it at `address` */
    bool is_the_shims;         /* behind an allocation, where the program has no say in its access */
    bool is_blank;             /* it has never been mapped, so it holds no data */
    bool is_fixed;             /* something that we cannot follow refers to its physical memory */
    bool is_chosen;            /* for the move under way */
    bool is_planned;           /* to change between the GPU and mapped host RAM */
    float heat;                /* how many times kernels have lately gone through its bytes */
    struct thread *thread;     /* that made it for a pool */
    atomic_int key_references; /* the program's, if it is a block of its own */
    struct block *next, *previous;
};
extern pthread_mutex_t blocks_lock;
extern struct block *blocks;
#define LOCK_BLOCKS() LOCK(&blocks_lock)
bool blocks_are_supported(void);
uint64_t blocks_largest_bytes(void);
int block_create(struct block **result, uint64_t bytes, const struct allocation_properties *properties,
                 bool may_overflow);
int block_create_at(struct block **result, word address, uint64_t bytes, bool may_overflow);
struct block *block_adopt(word handle, uint64_t bytes);
void block_destroy(struct block *block);
int block_back(const struct block *block, enum place place, word *handle);
int block_map(word handle, word address, uint64_t bytes, int gpu);
/* These need the lock. */
bool block_is_movable(const struct block *block);
void block_count(const struct block *block, int sign);
#define BLOCK_SET(block, field, value) \
    (block_count(block, -1), (block)->field = (value), block_count(block, 1))

/* peers.c: a process has blocks on one GPU only. */
extern HIDDEN atomic_int movable_gpu;
bool peers_claim(int gpu); /* returns whether it is that GPU, which the first to be named becomes */
bool peers_allow_blocks(void);
int peers_admit(struct call *call, int gpu); /* before a context is made there */
int peers_grant(const struct block *block);  /* to the other GPUs in use; needs the lock */

/* range.c: the addresses that the program knows as one allocation or mapping. */
enum range_kind { RANGE_PLAIN, RANGE_POOLED, RANGE_IMPORTED, RANGE_MAPPING };
struct range {
    enum range_kind kind;
    word start;
    uint64_t bytes;        /* as the program asked for */
    uint64_t padded_bytes; /* as it is backed */
    uint64_t id;
    void *context;
    struct pool *pool;
    word key;         /* of a mapping's handle, or of an import */
    bool is_exported; /* through legacy IPC */
    bool has_sync_memops;
    size_t count;
    struct block *blocks[];
};
struct range *range_create(struct range model, size_t most_blocks);
bool range_add(struct range *range);
void range_remove(struct range *range);
struct range *range_at(word address); /* needs the lock */
void range_fix(struct range *range);  /* needs the lock */
void range_destroy(struct range *range);

/* plain.c: cuMemAlloc and its free. */
int plain_allocate(struct call *call, const struct need *need);
int plain_wait_as_a_free_does(void);

/* handles.c: the program's own use of the virtual memory API. */
handler on_mem_create, on_mem_release, on_mem_retain, on_mem_map, on_mem_unmap, on_mem_set_access;
handler on_mem_export, on_mem_import, on_mem_properties, on_mem_map_array;
handler on_multicast_create, on_multicast, on_multicast_bind, on_multicast_bind_v2, on_endpoint_bind,
    on_endpoint_bind_address;

/* pool.c, with free_list.c: stream-ordered allocations. */
void *pool_stream_of(const struct call *call, word stream);
int pool_allocate(struct call *call, const struct need *need);
int pool_free(struct range *range, void *stream); /* NULL if no work uses it any more */
void *pool_handle(const struct pool *pool);
void pool_fix(word address, uint64_t bytes);
void pool_abandon(void *handle);
void pools_forget_context(void *context);
void pools_keep_to_thresholds(void);
uint64_t pools_trim(void); /* waits for pending frees, and returns how much it gave back */
handler on_pool_get_attribute, on_pool_set_attribute, on_pool_trim;

/* queries.c: has the shim's allocations answer as the driver's own do. */
handler on_pointer_attribute, on_pointer_attributes, on_pointer_set_attribute, on_address_range,
    on_range_export;

/* legacy_ipc.c: cuIpc*MemHandle, over exported file descriptors. */
handler on_ipc_get, on_ipc_open, on_ipc_close;

/* swap.c: moves blocks. If either fails, nothing has moved. */
void swap_choose(enum place from, uint64_t bytes); /* at least that much, with little to spare */
int swap_out(void);                                /* the chosen blocks */
int swap_in(void); /* every swapped block: the chosen to mapped host RAM, and the rest to the GPU */

/* host_copy.c: the host RAM that holds the swapped blocks. */
int host_copy_save(void); /* of the chosen blocks */
int host_copy_load(void);
bool host_copy_has_spare(void);
bool host_copy_has_registered_spare(void);
bool host_copy_grow(uint64_t total_bytes);
void host_copy_release(uint64_t bytes);
