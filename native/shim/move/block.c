/* Physical allocations, on the GPU or mapped from host RAM, and their counts on the shared page. */
#include <stdlib.h>

#include "ipc/ipc.h"
#include "move/move.h"

#define LARGEST_BYTES (512 * MIB)
#define LEAST_BLOCKS_IN_A_GPU 32
#define USAGE_DECOMPRESS 2

enum attribute {
    IS_INTEGRATED = 18,
    HAS_VIRTUAL_MEMORY = 102,
    EXPORTS_DESCRIPTORS = 103,
    HAS_RDMA_WITH_VIRTUAL_MEMORY = 110,
    HAS_RDMA = 116,
    HOST_NUMA_NODE = 134,
    DECOMPRESS_ALGORITHMS = 136,
};

pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
struct block *blocks;

static int attribute(enum attribute which) { return driver_attribute(movable_gpu, which); }

/* Returns the properties that let a block do all that the driver's own allocation can. Nobody knows in
 * advance what will be exported or registered. */
static struct allocation_properties plain_properties(void) {
    return (struct allocation_properties){
        .placement = {ALLOCATION_PINNED, HANDLE_FILE_DESCRIPTOR, {LOCATION_DEVICE, movable_gpu}, NULL},
        .is_for_rdma = attribute(HAS_RDMA_WITH_VIRTUAL_MEMORY) != 0,
        .usage = attribute(DECOMPRESS_ALGORITHMS) ? USAGE_DECOMPRESS : 0};
}

bool blocks_are_supported(void) {
    struct allocation_properties properties = plain_properties();
    size_t granule = 0;
    return !attribute(IS_INTEGRATED) && attribute(HAS_VIRTUAL_MEMORY) && attribute(EXPORTS_DESCRIPTORS) &&
           (properties.is_for_rdma || !attribute(HAS_RDMA)) &&
           !driver.cuMemGetAllocationGranularity(&granule, &properties, 0) && granule &&
           GRANULE % granule == 0;
}

/* Returns the size at which an allocation is split, so that a part of it can move. */
uint64_t blocks_largest_bytes(void) {
    uint64_t bytes = round_up(process_gpu_total(movable_gpu) / LEAST_BLOCKS_IN_A_GPU + 1, GRANULE) - GRANULE;
    return bytes > LARGEST_BYTES ? LARGEST_BYTES : bytes ? bytes : GRANULE;
}

bool block_is_movable(const struct block *block) {
    return (block->is_writable || block->is_blank) && !block->is_fixed;
}

/* Adds the block to the shared page's counts or, with a sign of -1, takes it off. */
void block_count(const struct block *block, int sign) {
    struct page_gpu *gpu = &shared_page->gpus[movable_gpu];
    uint64_t change = (uint64_t)sign * block->bytes;
    if (block->place == SWAPPED) gpu->swapped_bytes += change;
    else if (block->place == IN_HOST) gpu->overflow_bytes += change;
    else if (block_is_movable(block)) gpu->movable_bytes += change;
}

/* Makes physical memory for the block in that place. */
int block_back(const struct block *block, enum place place, word *handle) {
    if (place == ON_GPU) return driver.cuMemCreate(handle, block->bytes, &block->properties, 0);
    int node = attribute(HOST_NUMA_NODE);
    struct allocation_properties host = {.placement = block->properties.placement};
    host.placement.location = (struct location){LOCATION_HOST_NUMA, node < 0 ? 0 : node};
    return driver.cuMemCreate(handle, block->bytes, &host, 0) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

/* Maps memory for a GPU to read and write, or does nothing. */
int block_map(word handle, word address, uint64_t bytes, int gpu) {
    TRY(driver.cuMemMap(address, bytes, 0, handle, 0));
    int result =
        driver.cuMemSetAccess(address, bytes, &(struct access){{LOCATION_DEVICE, gpu}, ACCESS_READ_WRITE}, 1);
    if (result) driver.cuMemUnmap(address, bytes);
    return result;
}

static struct block *enlist(struct block model) {
    struct block *block = malloc(sizeof *block);
    if (!block) return driver.cuMemRelease(model.handle), NULL;
    LOCK_BLOCKS();
    *block = model;
    if ((block->next = blocks)) blocks->previous = block;
    block_count(blocks = block, 1);
    return block;
}

int block_create(struct block **result, uint64_t bytes, const struct allocation_properties *properties,
                 bool may_overflow) {
    struct block model = {.bytes = bytes, .properties = *properties};
    int error = block_back(&model, ON_GPU, &model.handle);
    if (error == CUDA_ERROR_OUT_OF_MEMORY && may_overflow)
        error = block_back(&model, model.place = IN_HOST, &model.handle);
    TRY(error);
    return (*result = enlist(model)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Makes a block of the shim's own, mapped at a reserved address. */
int block_create_at(struct block **result, word address, uint64_t bytes, bool may_overflow) {
    struct allocation_properties properties = plain_properties();
    struct block *block;
    TRY(block_create(&block, bytes, &properties, may_overflow));
    int error = block_map(block->handle, address, bytes, movable_gpu);
    if (error) return block_destroy(block), error;
    pthread_mutex_lock(&blocks_lock);
    block->address = address, block->is_the_shims = true;
    BLOCK_SET(block, is_writable, true);
    error = peers_grant(block); /* another thread may have just begun to use a second GPU */
    pthread_mutex_unlock(&blocks_lock);
    if (error) return block_destroy(block), error;
    *result = block;
    return CUDA_SUCCESS;
}

/* Takes over a handle whose memory never moves. With no host memory for that, releases it and returns NULL.
 */
struct block *block_adopt(word handle, uint64_t bytes) {
    return enlist((struct block){.handle = handle, .bytes = bytes, .is_fixed = true});
}

/* Unmaps the block if it has an address, and releases it. */
void block_destroy(struct block *block) {
    if (block->address) driver.cuMemUnmap(block->address, block->bytes);
    driver.cuMemRelease(block->handle);
    LOCK_BLOCKS();
    block_count(block, -1);
    if (block->next) block->next->previous = block->previous;
    *(block->previous ? &block->previous->next : &blocks) = block->next;
    free(block);
}
