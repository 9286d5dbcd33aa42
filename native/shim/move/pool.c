/* Serves the large allocations of a stream-ordered pool, since the driver's own cannot move.
 *
 * The driver's pool stays, for its handle, its settings and the small allocations. Ours is one wide range of
 * addresses, backed by blocks only where it is or was in use, so that fragments hold little memory. */
#include <stdlib.h>

#include "ipc/ipc.h"
#include "move/free_list.h"
#include "move/move.h"
#include "threads/threads.h"

#define BLOCK_BYTES (32 * MIB) /* as the driver's pools grow */
#define ALIGNMENT 512
#define EVENT_WITHOUT_TIMING 2
#define LEGACY_STREAM ((void *)1)
#define PER_THREAD_STREAM ((void *)2)

struct pool {
    void *handle; /* NULL once the program has destroyed it */
    word start;
    size_t count; /* of `blocks`, which are NULL where nothing is mapped */
    size_t reach; /* none from this index on has ever been mapped */
    struct block **blocks;
    struct free_list unused;
    struct pending_frees *pending;
    uint64_t reserved_bytes, reserved_peak_bytes, used_bytes, used_peak_bytes;
    struct pool *next;
};

struct stream {
    void *handle, *context;
    uint64_t id;
};

static struct pool *_Atomic pools;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* taken before the blocks' lock and the table's */

void *pool_stream_of(const struct call *call, word stream) {
    return stream ? (void *)stream : call->is_per_thread ? PER_THREAD_STREAM : LEGACY_STREAM;
}

void *pool_handle(const struct pool *pool) { return pool->handle; }

/* Fails for a stream that is capturing: its allocations and frees are nodes of the graph. */
static int identify(void *handle, struct stream *stream) {
    int status = 0;
    if (capture_is_under_way()) TRY(driver.cuStreamIsCapturing(handle, &status));
    if (status) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    stream->handle = handle;
    TRY(driver.cuStreamGetId(handle, &stream->id));
    return driver.cuStreamGetCtx(handle, &stream->context);
}

static struct pool *find(void *handle) {
    struct pool *pool = handle ? pools : NULL;
    while (pool && pool->handle != handle) pool = pool->next;
    return pool;
}

static void destroy(struct pool *pool) {
    if (pool->start) driver.cuMemAddressFree(pool->start, pool->count * BLOCK_BYTES);
    free(pool->unused.spans);
    free(pool->blocks);
    free(pool);
}

static struct pool *create(void *handle) {
    struct pool *pool = calloc(1, sizeof *pool);
    if (!pool) return NULL;
    uint64_t bytes = round_up(4 * process_gpu_total(movable_gpu), BLOCK_BYTES);
    pool->count = bytes / BLOCK_BYTES;
    if (!(pool->blocks = calloc(pool->count, sizeof *pool->blocks)) || !free_list_reserve(&pool->unused) ||
        driver.cuMemAddressReserve(&pool->start, bytes, 0, 0, 0))
        return destroy(pool), NULL;
    free_list_put(&pool->unused, (struct span){pool->start, pool->start + bytes, NULL});
    pool->handle = handle;
    pool->next = pools;
    return pools = pool;
}

/* Pending frees */

enum patience { IF_COMPLETE, WAIT };

static void forget(struct pool *pool, struct pending_frees **link) {
    struct pending_frees *pending = *link;
    *link = pending->next;
    free_list_settle(&pool->unused, pending);
    free(pending);
}

static void settle(struct pool *pool, enum patience patience) {
    if (!pool->pending) return;
    int mode = driver_relax_capture();
    for (struct pending_frees **link = &pool->pending; *link;) {
        void *event = (*link)->event;
        if (patience == WAIT ? driver.cuEventSynchronize(event) : driver.cuEventQuery(event)) {
            (*link)->is_closed = true;
            link = &(*link)->next;
        } else {
            driver.cuEventDestroy_v2(event);
            forget(pool, link);
        }
    }
    driver_restore_capture(mode);
}

static int record_free(struct pool *pool, const struct stream *stream, const struct pending_frees **result) {
    struct pending_frees *pending = pool->pending;
    while (pending && (pending->stream_id != stream->id || pending->is_closed)) pending = pending->next;
    if (!pending) {
        settle(pool, IF_COMPLETE); /* or streams that come and go would each leave an event behind */
        if (!(pending = malloc(sizeof *pending))) return CUDA_ERROR_OUT_OF_MEMORY;
        *pending = (struct pending_frees){.stream_id = stream->id, .context = stream->context};
        int error = driver.cuCtxPushCurrent_v2(stream->context);
        if (error) return free(pending), error;
        error = driver.cuEventCreate(&pending->event, EVENT_WITHOUT_TIMING);
        driver.cuCtxPopCurrent_v2(&(void *){NULL});
        if (error) return free(pending), error;
        pending->next = pool->pending;
        pool->pending = pending;
    }
    *result = pending;
    return driver.cuEventRecord(pending->event, stream->handle);
}

/* Orders the stream after the frees, on other streams, of these addresses. */
static int follow_frees(const struct pool *pool, const struct stream *stream, word start, word end) {
    for (const struct span *span = pool->unused.spans; span < pool->unused.spans + pool->unused.count; span++)
        if (span->start < end && span->end > start && span->pending && span->pending->stream_id != stream->id)
            TRY(driver.cuStreamWaitEvent(stream->handle, span->pending->event, 0));
    return CUDA_SUCCESS;
}

/* The events of a context have gone with it, and so has its work. */
void pools_forget_context(void *context) {
    LOCK(&mutex);
    for (struct pool *pool = pools; pool; pool = pool->next)
        for (struct pending_frees **link = &pool->pending; *link;)
            if ((*link)->context == context) forget(pool, link);
            else link = &(*link)->next;
}

/* Blocks */

static size_t index_below(const struct pool *pool, word address) {
    return (address - pool->start) / BLOCK_BYTES;
}

static size_t index_above(const struct pool *pool, word address) {
    return index_below(pool, address + BLOCK_BYTES - 1);
}

static uint64_t missing_bytes(const void *owner, word start, word end) {
    const struct pool *pool = owner;
    uint64_t bytes = 0;
    for (size_t index = index_below(pool, start); index < index_above(pool, end); index++)
        bytes += pool->blocks[index] ? 0 : BLOCK_BYTES;
    return bytes;
}

/* Gives back the blocks that nothing uses, while more than `keep_bytes` are reserved. Returns their size. */
static uint64_t trim(struct pool *pool, uint64_t keep_bytes) {
    uint64_t before = pool->reserved_bytes;
    for (size_t at = pool->unused.count; at-- && pool->reserved_bytes > keep_bytes;) {
        const struct span *span = &pool->unused.spans[at];
        size_t first = index_above(pool, span->start);
        size_t end = index_below(pool, span->end);
        for (size_t index = end < pool->reach ? end : pool->reach; !span->pending && index-- > first;) {
            if (!pool->blocks[index] || pool->reserved_bytes - BLOCK_BYTES < keep_bytes) continue;
            shared_page->changes_begun++;
            struct thread *thread = pool->blocks[index]->thread;
            block_destroy(pool->blocks[index]);
            pool->blocks[index] = NULL;
            pool->reserved_bytes -= BLOCK_BYTES;
            memory_credit(&(struct resource){.gpu = movable_gpu, .bytes = BLOCK_BYTES, .thread = thread});
            shared_page->changes_ended++;
        }
    }
    return before - pool->reserved_bytes;
}

/* Maps the blocks that these addresses lack. If that fails, those that it has mapped stay, unused. */
static int grow(struct pool *pool, struct fit fit, uint64_t bytes, const struct need *need) {
    if (fit.cost > BLOCK_BYTES && !need->may_overflow && driver_lacks_room(fit.cost))
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t index = index_below(pool, fit.start); index < index_above(pool, fit.start + bytes); index++) {
        if (pool->blocks[index]) continue;
        TRY(block_create_at(&pool->blocks[index], pool->start + index * BLOCK_BYTES, BLOCK_BYTES,
                            need->may_overflow));
        pool->blocks[index]->thread = threads_self();
        pool->reserved_bytes += BLOCK_BYTES;
        if (index >= pool->reach) pool->reach = index + 1;
        memory_charge(movable_gpu, BLOCK_BYTES, need->context);
    }
    if (pool->reserved_bytes > pool->reserved_peak_bytes) pool->reserved_peak_bytes = pool->reserved_bytes;
    return CUDA_SUCCESS;
}

/* Finds backed addresses for the stream. It takes what is ready; then new blocks; and once the pool has twice
 * what it has ever used, or the GPU is full, what other streams have yet to free. */
static int place(struct pool *pool, const struct stream *stream, uint64_t bytes, const struct need *need,
                 word *start) {
    struct fit fit = free_list_find(&pool->unused, bytes, stream->id, missing_bytes, pool);
    if (fit.cost && pool->pending) {
        settle(pool, IF_COMPLETE);
        fit = free_list_find(&pool->unused, bytes, stream->id, missing_bytes, pool);
    }
    if (fit.cost) {
        struct fit later = free_list_find(&pool->unused, bytes, ANY_STREAM, missing_bytes, pool);
        if (!later.start) return CUDA_ERROR_NOT_SUPPORTED;
        bool is_bloated = pool->reserved_bytes >= 2 * (pool->used_peak_bytes + bytes);
        if (later.cost < fit.cost && (is_bloated || !fit.start || driver_lacks_room(fit.cost))) {
            TRY(follow_frees(pool, stream, later.start, later.start + bytes));
            fit = later;
        }
        TRY(grow(pool, fit, bytes, need));
    }
    *start = fit.start;
    return CUDA_SUCCESS;
}

/* Serves a call whose first argument takes the address. CUDA_ERROR_NOT_SUPPORTED leaves it to the driver. */
int pool_allocate(struct call *call, const struct need *need) {
    struct stream stream;
    if (identify(need->stream, &stream) || !contexts_has(stream.context)) return CUDA_ERROR_NOT_SUPPORTED;
    LOCK(&mutex);
    struct pool *pool = find(need->pool);
    if (!pool && !(pool = create(need->pool))) return CUDA_ERROR_NOT_SUPPORTED;
    uint64_t bytes = round_up(need->bytes, ALIGNMENT);
    struct range model = {.kind = RANGE_POOLED, .bytes = need->bytes, .padded_bytes = bytes, .pool = pool};
    int result = place(pool, &stream, bytes, need, &model.start);
    if (result) return result == CUDA_ERROR_OUT_OF_MEMORY ? result : CUDA_ERROR_NOT_SUPPORTED;
    struct range *range = range_create(model, 0);
    if (!range) return CUDA_ERROR_OUT_OF_MEMORY;
    if (!range_add(range) ||
        !table_add((struct resource){.kind = RESOURCE_POINTER, .key = range->start, .range = range}))
        return range_remove(range), free(range), CUDA_ERROR_OUT_OF_MEMORY;
    free_list_take(&pool->unused, range->start, range->start + bytes);
    if ((pool->used_bytes += bytes) > pool->used_peak_bytes) pool->used_peak_bytes = pool->used_bytes;
    *(word *)call->arg[0] = range->start;
    note_work();
    return CUDA_SUCCESS;
}

int pool_free(struct range *range, void *handle) {
    struct stream stream = {0};
    int error = handle ? identify(handle, &stream) : CUDA_SUCCESS;
    if (error) return error == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? CUDA_ERROR_INVALID_VALUE : error;
    LOCK(&mutex);
    struct pool *pool = range->pool;
    struct span span = {range->start, range->start + range->padded_bytes, NULL};
    if (!free_list_reserve(&pool->unused)) return CUDA_ERROR_OUT_OF_MEMORY;
    if (handle && record_free(pool, &stream, &span.pending)) { /* a free must not fail for lack of an event */
        TRY(driver.cuStreamSynchronize(handle));
        span.pending = NULL;
    }
    range_remove(range);
    free_list_put(&pool->unused, span);
    pool->used_bytes -= range->padded_bytes;
    free(range);
    return CUDA_SUCCESS;
}

/* Keeps the blocks of a pool that has an address registered with other hardware where they are. */
void pool_fix(word address, uint64_t bytes) {
    LOCK(&mutex);
    LOCK_BLOCKS();
    for (struct pool *pool = pools; pool; pool = pool->next) {
        if (address - pool->start >= pool->count * BLOCK_BYTES) continue;
        size_t end = index_above(pool, address + bytes);
        for (size_t index = index_below(pool, address); index < end && index < pool->count; index++)
            if (pool->blocks[index]) BLOCK_SET(pool->blocks[index], is_fixed, true);
    }
}

/* Giving memory back */

static uint64_t trim_all(enum patience patience) {
    if (!pools || !process_is_attached()) return 0;
    LOCK(&mutex);
    uint64_t bytes = 0;
    struct pool *kept = NULL;
    for (struct pool *pool = pools, *next; pool; pool = next) {
        next = pool->next;
        uint64_t keep_bytes =
            patience == WAIT || !pool->handle ? 0 : driver_pool_figure(pool->handle, POOL_THRESHOLD);
        if (pool->reserved_bytes > keep_bytes && pool->reserved_bytes - pool->used_bytes >= BLOCK_BYTES) {
            settle(pool, patience);
            bytes += trim(pool, keep_bytes);
        }
        if (pool->handle || pool->reserved_bytes || pool->pending) pool->next = kept, kept = pool;
        else destroy(pool);
    }
    pools = kept;
    return bytes;
}

/* The driver does this whenever the host has waited for the GPU. */
void pools_keep_to_thresholds(void) { trim_all(IF_COMPLETE); }

uint64_t pools_trim(void) { return trim_all(WAIT); }

/* Notes that the program has destroyed the pool. Its allocations live on until they are freed. */
void pool_abandon(void *handle) {
    pthread_mutex_lock(&mutex);
    struct pool *pool = find(handle);
    if (pool) pool->handle = NULL;
    pthread_mutex_unlock(&mutex);
    pools_keep_to_thresholds();
}

int on_pool_trim(struct call *call) {
    TRY(invoke(call));
    if (!process_is_attached()) return CUDA_SUCCESS;
    LOCK(&mutex);
    struct pool *pool = find((void *)call->arg[0]);
    if (pool) settle(pool, IF_COMPLETE), trim(pool, call->arg[1]);
    return CUDA_SUCCESS;
}

/* The program sees the sum of the driver's figure and ours. */
int on_pool_get_attribute(struct call *call) {
    TRY(invoke(call));
    if (!process_is_attached()) return CUDA_SUCCESS;
    LOCK(&mutex);
    const struct pool *pool = find((void *)call->arg[0]);
    int attribute = (int)call->arg[1];
    if (!pool || attribute < POOL_RESERVED || attribute > POOL_USED_PEAK) return CUDA_SUCCESS;
    uint64_t ours[] = {pool->reserved_bytes, pool->reserved_peak_bytes, pool->used_bytes,
                       pool->used_peak_bytes};
    *(uint64_t *)call->arg[2] += ours[attribute - POOL_RESERVED];
    return CUDA_SUCCESS;
}

int on_pool_set_attribute(struct call *call) {
    TRY(invoke(call));
    if (!process_is_attached()) return CUDA_SUCCESS;
    LOCK(&mutex);
    struct pool *pool = find((void *)call->arg[0]);
    if (pool && (int)call->arg[1] == POOL_RESERVED_PEAK) pool->reserved_peak_bytes = pool->reserved_bytes;
    if (pool && (int)call->arg[1] == POOL_USED_PEAK) pool->used_peak_bytes = pool->used_bytes;
    return CUDA_SUCCESS;
}
