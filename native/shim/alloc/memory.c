/* Counts explicit device memory: plain, stream-ordered and arrays. It decides whether the driver serves an
 * allocation, or the shim with memory that can move. */
#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "record/record.h"
#include "threads/threads.h"
#include "trace/trace.h"

#define ARRAY_WITHOUT_BACKING (0x40 | 0x80) /* sparse, or mapped later */
#define ATTRIBUTE_TEXTURE_ALIGNMENT 14      /* to which the driver rounds a pitch */

struct pool_properties { /* the start of CUmemPoolProps */
    struct placement placement;
    size_t max_bytes;
};
struct array_2d {
    size_t width, height;
    unsigned format, channels;
};
struct array_3d {
    size_t width, height, depth;
    unsigned format, channels, flags;
};

int memory_gpu_at(const struct location *location) {
    if (location->type == LOCATION_LOCALITY_DOMAIN)
        return *(const uint8_t *)&location->id; /* then the domain */
    return location->type == LOCATION_DEVICE ? location->id : -1;
}

static uint64_t times(uint64_t left, uint64_t right) {
    uint64_t product;
    return __builtin_mul_overflow(left, right, &product) ? UINT64_MAX : product;
}

void memory_charge(int index, uint64_t bytes, void *context) {
    struct page_gpu *gpu = &shared_page->gpus[index];
    uint64_t now = gpu->bytes += bytes, peak = gpu->peak_bytes;
    while (now > peak && !atomic_compare_exchange_weak(&gpu->peak_bytes, &peak, now)) {}
    helper_use_context(index, context);
    flight_allocated();
    threads_note_allocation(index, bytes);
    note_work();
}

atomic_u64 memory_reclaimed_bytes;

void memory_credit(const struct resource *resource) {
    trace_freed(resource);
    if (!resource->bytes) return;
    if ((uint64_t)pthread_self() == helper_thread()) memory_reclaimed_bytes += resource->bytes;
    if (resource->thread) resource->thread->bytes -= resource->bytes;
    shared_page->gpus[resource->gpu].bytes -= resource->bytes;
}

/* Has the driver make the allocation, and counts it. */
static int allocate_in_driver(enum resource_kind kind, struct call *call, const struct need *need) {
    TRY(invoke(call));
    struct resource resource = {.kind = kind,
                                .key = *(word *)call->arg[0],
                                .gpu = need->gpu,
                                .bytes = need->bytes,
                                .context = need->context};
    if (table_add(resource)) memory_charge(need->gpu, need->bytes, need->context);
    return CUDA_SUCCESS;
}

static int allocate_pointer(struct call *call, const struct need *need) {
    attempt *serve = need->pooling == POOL_ASYNC ? pool_allocate : plain_allocate;
    int result = need->is_movable ? serve(call, need) : CUDA_ERROR_NOT_SUPPORTED;
    if (result == CUDA_ERROR_NOT_SUPPORTED) result = allocate_in_driver(RESOURCE_POINTER, call, need);
    if (result == CUDA_SUCCESS) retry_end_forwarded_oom();
    if (result == CUDA_SUCCESS) trace_allocated(*(word *)call->arg[0], need);
    return result;
}

/* A request that is too large, or is malformed, is left to the driver to refuse. */
static bool should_move(const struct call *call, const struct need *need) {
    return need->bytes > SMALL_LIMIT && call->arg[0] && fallback_could_fit(need) &&
           blockers_allow_movable_memory(need->gpu);
}

static int allocate_plain(struct call *call, struct need need, bool is_well_formed) {
    need.attempt = allocate_pointer;
    need.is_movable = is_well_formed && should_move(call, &need) && contexts_has(need.context);
    return retry_call(call, &need);
}

int on_alloc(struct call *call) {
    struct need need = {.bytes = call->arg[1], .pooling = POOL_BLOCK};
    need.gpu = driver_current_gpu(&need.context);
    return allocate_plain(call, need, true);
}

int on_alloc_pitch(struct call *call) {
    struct need need = {0};
    need.gpu = driver_current_gpu(&need.context);
    uint64_t alignment = (uint64_t)driver_attribute(need.gpu, ATTRIBUTE_TEXTURE_ALIGNMENT);
    size_t *out = (size_t *)call->arg[1], width = call->arg[2];
    size_t pitch = alignment && width < UINT32_MAX ? round_up(width, alignment) : width;
    unsigned element = (unsigned)call->arg[4];
    need.bytes = times(pitch, call->arg[3]);
    bool is_well_formed =
        out && alignment && width < INT32_MAX && (element == 4 || element == 8 || element == 16);
    size_t reported = pitch; /* unless the driver serves it */
    if (out) call->arg[1] = (word)&reported;
    TRY(allocate_plain(call, need, is_well_formed));
    if (out) *out = reported;
    return CUDA_SUCCESS;
}

/* Frees an allocation of the shim's: after the stream's work, or as cuMemFree does if there is no stream. */
static int free_range(struct range *range, void *stream) {
    if (range->kind == RANGE_POOLED) {
        if (!stream) TRY(plain_wait_as_a_free_does()); /* work for its previous owner may still be queued */
        return pool_free(range, stream);
    }
    int is_capturing = 0;
    if (stream) TRY(driver.cuStreamIsCapturing(stream, &is_capturing));
    if (is_capturing) return CUDA_ERROR_INVALID_VALUE;
    int mode = stream ? driver_relax_capture() : 0;
    int result = stream ? driver.cuStreamSynchronize(stream) : plain_wait_as_a_free_does();
    if (stream) driver_restore_capture(mode);
    if (result == CUDA_SUCCESS) range_destroy(range);
    return result;
}

/* The entry is removed before the call: after it, another thread may be given the same address. */
static int release(struct call *call, enum resource_kind kind, void *stream) {
    if (!process_is_attached()) return invoke(call);
    TRY(call_resume(call));
    threads_note_work();
    struct resource resource;
    shared_page->changes_begun++;
    bool is_known = table_take(kind, call->arg[0], &resource);
    int result = is_known && resource.range ? free_range(resource.range, stream) : invoke(call);
    if (is_known && result == CUDA_SUCCESS) memory_credit(&resource);
    if (is_known && result != CUDA_SUCCESS) table_add(resource);
    shared_page->changes_ended++;
    return result;
}

int on_free(struct call *call) { return release(call, RESOURCE_POINTER, NULL); }

/* Stream-ordered memory. A pool's entry has no GPU if it is on the host, is managed, or has a cap of its own.
 */

static int allocate_from(struct call *call, void *pool, word stream) {
    void *context;
    struct need need = {.gpu = driver_current_gpu(&context),
                        .bytes = call->arg[1],
                        .pooling = POOL_ASYNC,
                        .attempt = allocate_pointer,
                        .pool = pool,
                        .stream = pool_stream_of(call, stream)};
    if (!pool && need.gpu >= 0) driver.cuDeviceGetMemPool(&need.pool, need.gpu);
    struct resource known = {.gpu = need.gpu, .is_ordinary = need.pool == driver_default_pool(need.gpu)};
    if (!known.is_ordinary && process_is_attached()) table_find(RESOURCE_POOL, (word)need.pool, &known);
    need.gpu = known.gpu;
    int is_capturing = 0;
    if (capture_is_under_way()) driver.cuStreamIsCapturing(need.stream, &is_capturing);
    if (is_capturing) need.attempt = NULL; /* a graph's node owns nothing until it runs */
    need.is_movable = !is_capturing && need.pool && known.is_ordinary && should_move(call, &need);
    return retry_call(call, &need);
}

int on_alloc_async(struct call *call) { return allocate_from(call, NULL, call->arg[2]); }

int on_alloc_from_pool(struct call *call) {
    return call->arg[2] ? allocate_from(call, (void *)call->arg[2], call->arg[3]) : invoke(call);
}

int on_free_async(struct call *call) {
    return release(call, RESOURCE_POINTER, pool_stream_of(call, call->arg[1]));
}

int on_synchronize(struct call *call) {
    TRY(threads_invoke_blocking(call));
    pools_keep_to_thresholds();
    return CUDA_SUCCESS;
}

static void note_pool(word pool, int gpu, bool is_ordinary) {
    struct resource known;
    if (process_attach() && !table_find(RESOURCE_POOL, pool, &known))
        table_add(
            (struct resource){.kind = RESOURCE_POOL, .key = pool, .gpu = gpu, .is_ordinary = is_ordinary});
}

int on_pool_create(struct call *call) {
    TRY(invoke(call));
    const struct pool_properties *properties = (void *)call->arg[1];
    const struct placement *placement = &properties->placement;
    bool is_counted = !properties->max_bytes && placement->type != ALLOCATION_MANAGED;
    note_pool(*(word *)call->arg[0], is_counted ? memory_gpu_at(&placement->location) : -1,
              placement->location.type == LOCATION_DEVICE && placement->type == ALLOCATION_PINNED &&
                  !placement->handle_types);
    return CUDA_SUCCESS;
}

int on_pool_at_location(struct call *call) {
    TRY(invoke(call));
    note_pool(*(word *)call->arg[0],
              (int)call->arg[2] == ALLOCATION_MANAGED ? -1 : memory_gpu_at((void *)call->arg[1]), false);
    return CUDA_SUCCESS;
}

int on_pool_destroy(struct call *call) {
    struct resource resource;
    if (!process_is_attached() || !table_take(RESOURCE_POOL, call->arg[0], &resource)) return invoke(call);
    helper_await_reclaim(); /* which may be about to trim it */
    int result = invoke(call);
    if (result == CUDA_SUCCESS) pool_abandon((void *)call->arg[0]);
    else table_add(resource);
    return result;
}

/* Arrays. Their padding, and rarer formats, show up as implicit memory. */

static int count_array(struct call *call, const struct need *need) {
    return allocate_in_driver(RESOURCE_ARRAY, call, need);
}

static int allocate_array(struct call *call, struct array_3d array) {
    uint64_t element = array.format == 0x03 || array.format == 0x0a || array.format == 0x20   ? 4
                       : array.format == 0x02 || array.format == 0x09 || array.format == 0x10 ? 2
                                                                                              : 1;
    uint64_t elements =
        times(times(array.width, array.height ? array.height : 1), array.depth ? array.depth : 1);
    uint64_t bytes = array.flags & ARRAY_WITHOUT_BACKING ? 0 : times(elements, element * array.channels);
    struct need need = {.bytes = bytes, .attempt = count_array};
    need.gpu = driver_current_gpu(&need.context);
    return retry_call(call, &need);
}

int on_array_create(struct call *call) {
    const struct array_2d *array = (void *)call->arg[1];
    if (!array) return invoke(call);
    return allocate_array(
        call, (struct array_3d){array->width, array->height, 0, array->format, array->channels, 0});
}

int on_array_3d_create(struct call *call) {
    return call->arg[1] ? allocate_array(call, *(struct array_3d *)call->arg[1]) : invoke(call);
}

int on_array_destroy(struct call *call) { return release(call, RESOURCE_ARRAY, NULL); }

int on_share(struct call *call) {
    TRY(invoke(call));
    process_note_link();
    return CUDA_SUCCESS;
}
