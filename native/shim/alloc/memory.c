/* Counts explicit device memory: plain, stream-ordered, arrays, and the virtual memory API. */
#include "alloc/alloc.h"
#include "ipc/ipc.h"
#include "record/record.h"

#define LOCATION_DEVICE 1
#define ARRAY_WITHOUT_BACKING (0x40 | 0x80) /* sparse, or mapped later */

struct location {
    int type, id;
};
struct allocation_properties { /* the start of CUmemAllocationProp */
    int type, handle_types;
    struct location location;
};
struct pool_properties { /* the start of CUmemPoolProps */
    struct allocation_properties allocation;
    void *windows_only;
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

static int gpu_at(const struct location *location) {
    return location->type == LOCATION_DEVICE ? location->id : -1;
}

static uint64_t times(uint64_t left, uint64_t right) {
    uint64_t product;
    return __builtin_mul_overflow(left, right, &product) ? UINT64_MAX : product;
}

static void charge(enum resource_kind kind, struct call *call, const struct need *need, uint64_t bytes) {
    struct resource resource = {.kind = kind,
                                .key = *(word *)call->arg[0],
                                .gpu = need->gpu,
                                .bytes = bytes,
                                .context = need->context};
    if (!table_add(resource)) return;
    struct page_gpu *gpu = &shared_page->gpus[need->gpu];
    uint64_t now = gpu->bytes += bytes, peak = gpu->peak_bytes;
    while (now > peak && !atomic_compare_exchange_weak(&gpu->peak_bytes, &peak, now)) {}
    helper_use_context(need->gpu, need->context);
    flight_allocated();
    note_work();
}

atomic_u64 memory_freed_bytes;

void memory_credit(const struct resource *resource) {
    memory_freed_bytes += resource->bytes;
    if (resource->bytes) shared_page->gpus[resource->gpu].bytes -= resource->bytes;
}

/* The entry is removed before the call: after it, another thread may be given the same address. */
static int release(struct call *call, enum resource_kind kind) {
    if (!process_is_attached()) return invoke(call);
    struct resource resource;
    shared_page->changes_begun++;
    bool last = table_take(kind, call->arg[0], &resource);
    int result = invoke(call);
    if (result == CUDA_SUCCESS && last) memory_credit(&resource);
    if (result != CUDA_SUCCESS && last) table_add(resource);
    if (result != CUDA_SUCCESS && !last) table_retain(kind, call->arg[0]);
    shared_page->changes_ended++;
    return result;
}

static int allocate_here(struct call *call, struct need need) {
    need.gpu = driver_current_gpu(&need.context);
    return retry_call(call, &need);
}

static void charge_pointer(struct call *call, const struct need *need) {
    charge(RESOURCE_POINTER, call, need, need->bytes);
    retry_end_forwarded_oom();
}

int on_alloc(struct call *call) {
    return allocate_here(
        call, (struct need){.bytes = call->arg[1], .pooling = POOL_BLOCK, .on_success = charge_pointer});
}

static void charge_pitched(struct call *call, const struct need *need) {
    charge(RESOURCE_POINTER, call, need, *(size_t *)call->arg[1] * call->arg[3]);
}

int on_alloc_pitch(struct call *call) {
    return allocate_here(
        call, (struct need){.bytes = times(call->arg[2], call->arg[3]), .on_success = charge_pitched});
}

int on_free(struct call *call) { return release(call, RESOURCE_POINTER); }

/* Stream-ordered memory. A pool's entry has no GPU if it is on the host or has a cap of its own. */

static int allocate_from(struct call *call, void *pool) {
    void *context;
    struct need need = {
        .gpu = driver_current_gpu(&context), .bytes = call->arg[1], .on_success = charge_pointer};
    need.pooling = POOL_ASYNC;
    struct resource resource;
    if (process_is_attached() &&
        table_find(RESOURCE_POOL, (word)(pool ? pool : driver_current_pool(need.gpu)), &resource))
        need.gpu = resource.gpu;
    if (capture_is_under_way()) need.on_success = NULL; /* a graph's node owns nothing until it runs */
    return retry_call(call, &need);
}

int on_alloc_async(struct call *call) { return allocate_from(call, NULL); }

int on_alloc_from_pool(struct call *call) { return allocate_from(call, (void *)call->arg[2]); }

static void note_pool(word pool, int gpu) {
    struct resource known;
    if (process_attach() && !table_find(RESOURCE_POOL, pool, &known))
        table_add((struct resource){.kind = RESOURCE_POOL, .key = pool, .gpu = gpu});
}

int on_pool_create(struct call *call) {
    int result = invoke(call);
    const struct pool_properties *properties = (void *)call->arg[1];
    if (result == CUDA_SUCCESS)
        note_pool(*(word *)call->arg[0],
                  properties->max_bytes ? -1 : gpu_at(&properties->allocation.location));
    return result;
}

int on_pool_at_location(struct call *call) {
    int result = invoke(call);
    if (result == CUDA_SUCCESS) note_pool(*(word *)call->arg[0], gpu_at((void *)call->arg[1]));
    return result;
}

int on_pool_destroy(struct call *call) {
    struct resource resource;
    if (!process_is_attached() || !table_take(RESOURCE_POOL, call->arg[0], &resource)) return invoke(call);
    helper_await_reclaim(); /* which may be about to trim it */
    int result = invoke(call);
    if (result != CUDA_SUCCESS) table_add(resource);
    return result;
}

/* Arrays. Their padding, and rarer formats, show up as implicit memory. */

static void charge_array(struct call *call, const struct need *need) {
    charge(RESOURCE_ARRAY, call, need, need->bytes);
}

static int allocate_array(struct call *call, struct array_3d array) {
    uint64_t element = array.format == 0x03 || array.format == 0x0a || array.format == 0x20   ? 4
                       : array.format == 0x02 || array.format == 0x09 || array.format == 0x10 ? 2
                                                                                              : 1;
    uint64_t elements =
        times(times(array.width, array.height ? array.height : 1), array.depth ? array.depth : 1);
    uint64_t bytes = array.flags & ARRAY_WITHOUT_BACKING ? 0 : times(elements, element * array.channels);
    return allocate_here(call, (struct need){.bytes = bytes, .on_success = charge_array});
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

int on_array_destroy(struct call *call) { return release(call, RESOURCE_ARRAY); }

/* The virtual memory API. A handle's memory lives until it is released and its last mapping has gone. */

static void charge_handle(struct call *call, const struct need *need) {
    charge(RESOURCE_HANDLE, call, need, need->bytes);
}

int on_mem_create(struct call *call) {
    const struct allocation_properties *properties = (void *)call->arg[2];
    if (!properties) return invoke(call);
    struct need need = {.gpu = gpu_at(&properties->location),
                        .bytes = call->arg[1],
                        .pooling = POOL_PAGE,
                        .on_success = charge_handle};
    return retry_call(call, &need);
}

int on_mem_release(struct call *call) { return release(call, RESOURCE_HANDLE); }

int on_mem_retain(struct call *call) {
    int result = invoke(call);
    if (result == CUDA_SUCCESS && process_is_attached()) table_retain(RESOURCE_HANDLE, *(word *)call->arg[0]);
    return result;
}

int on_mem_map(struct call *call) {
    int result = on_implicit(call);
    retry_end_forwarded_oom();
    if (result == CUDA_SUCCESS && process_is_attached()) {
        word handle = table_retain(RESOURCE_HANDLE, call->arg[3]) ? call->arg[3] : 0;
        table_add((struct resource){
            .kind = RESOURCE_MAPPING, .key = call->arg[0], .bytes = call->arg[1], .handle = handle});
    }
    return result;
}

int on_mem_unmap(struct call *call) {
    if (!process_is_attached()) return invoke(call);
    shared_page->changes_begun++;
    int result = invoke(call);
    struct resource mapping, handle;
    /* One call may undo several mappings that lie end to end. */
    for (word offset = 0; result == CUDA_SUCCESS && offset < call->arg[1]; offset += mapping.bytes) {
        if (!table_take(RESOURCE_MAPPING, call->arg[0] + offset, &mapping)) break;
        if (mapping.handle && table_take(RESOURCE_HANDLE, mapping.handle, &handle)) memory_credit(&handle);
    }
    shared_page->changes_ended++;
    return result;
}

int on_share(struct call *call) {
    int result = invoke(call);
    if (result == CUDA_SUCCESS) park_rule_out(BLOCKER_SHARED);
    return result;
}

int on_managed(struct call *call) {
    park_rule_out(BLOCKER_MANAGED);
    return invoke(call);
}
