// Stream-ordered allocation. A pool takes memory from its GPU in chunks, and keeps what is freed until the
// host waits for the GPU or trims the pool. It never fragments.
#include "context.h"
#include "memory.h"

#define CHUNK (32 * MIB)
enum { ALIGNMENT = 512 };
enum { MANAGED = 2 }; // a placement's type

enum attribute { FIRST_REUSE_POLICY = 1, RELEASE_THRESHOLD = 4, RESERVED, RESERVED_PEAK, USED, USED_PEAK };

struct pool {
    struct object object; // its charge is `reserved_bytes`, unless it is on the host
    uint64_t max_bytes, release_threshold;
    uint64_t reserved_bytes, reserved_peak_bytes, used_bytes, used_peak_bytes;
    uint64_t unsettled_bytes; // the most in use since the host last waited: frees may still be pending
    int reuse_policies[RELEASE_THRESHOLD - FIRST_REUSE_POLICY];
    uint8_t access[MAX_GPUS];
    bool destroyed; // but kept for its remaining allocations
};

struct pool_properties {
    struct placement placement;
    size_t max_bytes;
};

static struct object all_pools; // their owner, so that they can be listed
static struct pool *default_pools[MAX_GPUS], *current_pools[MAX_GPUS];

static CUresult create(struct pool **result, int gpu, uint64_t max_bytes) {
    TRY(object_create(result, sizeof **result,
                      (struct object){.kind = POOL, .gpu = gpu, .owner = &all_pools}));
    struct pool *pool = *result;
    if (gpu != HOST) pool->access[gpu] = READ_WRITE;
    pool->max_bytes = max_bytes ? round_up(max_bytes, CHUNK) : UINT64_MAX;
    for (size_t i = 0; i < COUNT(pool->reuse_policies); i++) pool->reuse_policies[i] = 1;
    return CUDA_SUCCESS;
}

static CUresult check(const struct pool *pool) {
    REQUIRE(!object_check(POOL, pool) && !pool->destroyed);
    return CUDA_SUCCESS;
}

static CUresult default_pool(int gpu, struct pool **pool) {
    if (!default_pools[gpu]) TRY(create(&default_pools[gpu], gpu, 0));
    *pool = default_pools[gpu];
    return CUDA_SUCCESS;
}

static CUresult current_pool(int gpu, struct pool **pool) {
    *pool = current_pools[gpu];
    return *pool ? CUDA_SUCCESS : default_pool(gpu, pool);
}

int pool_access(const struct pool *pool, int gpu) { return pool->access[gpu]; }

static CUresult reserve(struct pool *pool, uint64_t bytes) {
    if (bytes > pool->max_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    if (pool->object.gpu != HOST) TRY(object_charge(&pool->object, bytes));
    pool->reserved_bytes = bytes;
    pool->reserved_peak_bytes = larger(pool->reserved_peak_bytes, bytes);
    return CUDA_SUCCESS;
}

static bool trim(struct pool *pool, uint64_t keep_bytes) {
    uint64_t bytes = round_up(larger(keep_bytes, pool->used_bytes), CHUNK);
    return bytes < pool->reserved_bytes && reserve(pool, bytes) == CUDA_SUCCESS;
}

void pools_settle(int gpu) {
    for (struct object *each = all_pools.children; each; each = each->next) {
        struct pool *pool = (struct pool *)each;
        if (each->gpu != gpu && each->gpu != HOST) continue;
        pool->unsettled_bytes = pool->used_bytes;
        trim(pool, pool->release_threshold);
    }
}

// The driver empties a process's own pools before it refuses that process anything.
bool pools_release_unused(const struct object *failing) {
    bool freed = false;
    for (struct object *each = all_pools.children; each; each = each->next)
        if (each != failing && each->gpu == failing->gpu) freed |= trim((struct pool *)each, 0);
    return freed;
}

// Allocations

static void destroy_if_unused(struct pool *pool) {
    if (pool->destroyed && !pool->used_bytes) object_destroy(&pool->object);
}

static void finish_allocation(void *self) {
    struct memory *memory = self;
    struct pool *pool = memory->source;
    memory_finish(memory);
    pool->used_bytes -= round_up(memory->object.size, ALIGNMENT);
    destroy_if_unused(pool);
}

static CUresult allocate(CUdeviceptr *address, size_t size, struct pool *pool) {
    REQUIRE(address);
    if (!size) {
        *address = 0;
        return CUDA_SUCCESS;
    }
    struct memory *memory;
    TRY(memory_create(&memory, FROM_POOL,
                      (struct object){.size = size, .gpu = pool->object.gpu, .finish = finish_allocation}));
    memory->source = pool;
    pool->used_bytes += round_up(size, ALIGNMENT);
    CUresult failure = reserve(pool, larger(pool->reserved_bytes, round_up(pool->used_bytes, CHUNK)));
    if (failure) {
        object_destroy(&memory->object);
        return failure;
    }
    pool->used_peak_bytes = larger(pool->used_peak_bytes, pool->used_bytes);
    pool->unsettled_bytes = larger(pool->unsettled_bytes, pool->used_bytes);
    *address = memory->object.start;
    return CUDA_SUCCESS;
}

API(cuMemAllocAsync, 11020, CUdeviceptr *address, size_t size, struct stream *stream) {
    ENTER();
    struct context *context;
    struct pool *pool;
    TRY(stream_context(stream, &context));
    TRY(current_pool(context->object.gpu, &pool));
    return allocate(address, size, pool);
}
VARIANT(cuMemAllocAsync_ptsz, 11020, cuMemAllocAsync(address, size, stream), CUdeviceptr *address,
        size_t size, struct stream *stream)

API(cuMemAllocFromPoolAsync, 11020, CUdeviceptr *address, size_t size, struct pool *pool,
    struct stream *stream) {
    ENTER();
    TRY(stream_check(stream));
    TRY(check(pool));
    return allocate(address, size, pool);
}
VARIANT(cuMemAllocFromPoolAsync_ptsz, 11020, cuMemAllocFromPoolAsync(address, size, pool, stream),
        CUdeviceptr *address, size_t size, struct pool *pool, struct stream *stream)

API(cuMemFreeAsync, 11020, CUdeviceptr address, struct stream *stream) {
    ENTER();
    TRY(stream_check(stream));
    return memory_free(address);
}
VARIANT(cuMemFreeAsync_ptsz, 11020, cuMemFreeAsync(address, stream), CUdeviceptr address,
        struct stream *stream)

// Pools

API(cuDeviceGetDefaultMemPool, 11020, struct pool **pool, CUdevice device) {
    ENTER();
    REQUIRE(pool);
    int gpu;
    TRY(device_gpu(device, &gpu));
    return default_pool(gpu, pool);
}

API(cuDeviceGetMemPool, 11020, struct pool **pool, CUdevice device) {
    ENTER();
    REQUIRE(pool);
    int gpu;
    TRY(device_gpu(device, &gpu));
    return current_pool(gpu, pool);
}

API(cuDeviceSetMemPool, 11020, CUdevice device, struct pool *pool) {
    ENTER();
    int gpu;
    TRY(device_gpu(device, &gpu));
    TRY(check(pool));
    REQUIRE(pool->object.gpu == gpu);
    current_pools[gpu] = pool;
    return CUDA_SUCCESS;
}

API(cuMemPoolCreate, 11020, struct pool **pool, const struct pool_properties *properties) {
    ENTER();
    REQUIRE(pool && properties);
    int gpu = HOST; // managed memory takes nothing from a GPU
    if (properties->placement.type != MANAGED) TRY(placement_gpu(&properties->placement, &gpu));
    return create(pool, gpu, properties->max_bytes);
}

API(cuMemPoolDestroy, 11020, struct pool *pool) {
    ENTER();
    TRY(check(pool));
    int gpu = pool->object.gpu;
    if (gpu != HOST) {
        REQUIRE(pool != default_pools[gpu]);
        if (pool == current_pools[gpu]) current_pools[gpu] = NULL;
    }
    pool->destroyed = true;
    destroy_if_unused(pool);
    return CUDA_SUCCESS;
}

API(cuMemPoolTrimTo, 11020, struct pool *pool, size_t keep_bytes) {
    ENTER();
    TRY(check(pool));
    trim(pool, larger(keep_bytes, pool->unsettled_bytes));
    return CUDA_SUCCESS;
}

API(cuMemPoolSetAccess, 11020, struct pool *pool, const struct access *grants, size_t count) {
    ENTER();
    TRY(check(pool));
    TRY(access_grant(pool->access, grants, count));
    int gpu = pool->object.gpu;
    if (gpu == HOST || pool->access[gpu] == READ_WRITE) return CUDA_SUCCESS;
    pool->access[gpu] = READ_WRITE; // its own GPU's access cannot be changed
    return CUDA_ERROR_INVALID_DEVICE;
}

API(cuMemPoolGetAccess, 11020, int *flags, struct pool *pool, const struct location *location) {
    ENTER();
    TRY(check(pool));
    return access_look_up(pool->access, location, flags);
}

API(cuMemPoolGetAttribute, 11020, struct pool *pool, enum attribute attribute, void *value) {
    ENTER();
    TRY(check(pool));
    REQUIRE(value && attribute >= FIRST_REUSE_POLICY && attribute <= USED_PEAK);
    uint64_t *bytes = value;
    switch (attribute) {
    case RELEASE_THRESHOLD: *bytes = pool->release_threshold; break;
    case RESERVED: *bytes = pool->reserved_bytes; break;
    case RESERVED_PEAK: *bytes = pool->reserved_peak_bytes; break;
    case USED: *bytes = pool->used_bytes; break;
    case USED_PEAK: *bytes = pool->used_peak_bytes; break;
    default: *(int *)value = pool->reuse_policies[attribute - FIRST_REUSE_POLICY];
    }
    return CUDA_SUCCESS;
}

API(cuMemPoolSetAttribute, 11020, struct pool *pool, enum attribute attribute, const void *value) {
    ENTER();
    TRY(check(pool));
    REQUIRE(value && attribute >= FIRST_REUSE_POLICY && attribute <= USED_PEAK);
    switch (attribute) {
    case RELEASE_THRESHOLD: pool->release_threshold = *(const uint64_t *)value; break;
    case RESERVED_PEAK: pool->reserved_peak_bytes = pool->reserved_bytes; break;
    case USED_PEAK: pool->used_peak_bytes = pool->used_bytes; break;
    case RESERVED:
    case USED: return CUDA_ERROR_INVALID_VALUE;
    default: pool->reuse_policies[attribute - FIRST_REUSE_POLICY] = *(const int *)value;
    }
    return CUDA_SUCCESS;
}
