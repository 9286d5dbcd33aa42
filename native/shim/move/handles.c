/* The program's own use of the virtual memory API.
 *
 * The program knows a block by a key: the handle that it first had, or a number of ours if the driver has
 * since given that value to another. So nothing is translated until a block has moved. The shim holds one
 * reference in the driver, until the program has released the key and its last mapping has gone.
 *
 * A block can move while it is mapped once, whole, and only its own GPU may use it. So can one that has never
 * been mapped: PyTorch makes all the blocks of a request first, and may have to wait halfway. */
#include <stdlib.h>
#include <string.h>

#include "ipc/ipc.h"
#include "move/move.h"
#include "trace/trace.h"

#define USAGE_TILE_POOL 1

struct array_mapping { /* CUarrayMapInfo */
    char before[64];
    word handle;
    char after[24];
};

static atomic_u64 spare_keys = UINT64_C(1) << 62; /* no address or count of the driver's is that high */

static struct block *block_of(word key) {
    struct resource resource;
    return process_is_attached() && table_find(RESOURCE_HANDLE, key, &resource) ? resource.block : NULL;
}

/* Gives the program a key for the block. */
static int publish(struct block *block, int gpu, word *key) {
    if (!block) return CUDA_ERROR_OUT_OF_MEMORY;
    struct resource resource = {.kind = RESOURCE_HANDLE,
                                .key = block_of(block->handle) ? spare_keys++ : block->handle,
                                .gpu = gpu,
                                .bytes = gpu < 0 ? 0 : block->bytes,
                                .block = block};
    if (!table_add(resource)) return block_destroy(block), CUDA_ERROR_OUT_OF_MEMORY;
    block->key_references = 1;
    *key = resource.key;
    if (gpu >= 0) memory_charge(gpu, block->bytes, NULL);
    return CUDA_SUCCESS;
}

static void drop_reference(word key) {
    struct resource resource;
    if (!table_take(RESOURCE_HANDLE, key, &resource)) return;
    block_destroy(resource.block);
    memory_credit(&resource);
}

/* Makes a call that puts a new handle, of memory that never moves, in its first argument. */
static int adopt(struct call *call, int gpu, uint64_t bytes) {
    TRY(invoke(call));
    word *handle = (word *)call->arg[0];
    return process_attach() ? publish(block_adopt(*handle, bytes), gpu, handle) : CUDA_SUCCESS;
}

static int create(struct call *call, const struct need *need) {
    if (!need->is_movable) return adopt(call, need->gpu, need->bytes);
    struct block *block;
    TRY(block_create(&block, need->bytes, (void *)call->arg[2], need->may_overflow));
    pthread_mutex_lock(&blocks_lock);
    BLOCK_SET(block, is_blank, true);
    pthread_mutex_unlock(&blocks_lock);
    return publish(block, need->gpu, (word *)call->arg[0]);
}

int on_mem_create(struct call *call) {
    const struct allocation_properties *properties = (void *)call->arg[2];
    if (!properties) return invoke(call);
    struct need need = {.gpu = memory_gpu_at(&properties->placement.location),
                        .bytes = call->arg[1],
                        .pooling = POOL_PAGE,
                        .attempt = create};
    if (!process_gpu(need.gpu)) return adopt(call, -1, need.bytes);
    trace_allocated(0, &need);
    need.is_movable = call->arg[0] && !call->arg[3] && !(properties->usage & USAGE_TILE_POOL) &&
                      properties->placement.location.type == LOCATION_DEVICE &&
                      blockers_allow_movable_memory(need.gpu);
    /* PyTorch learns from its first request whether it may have fabric handles. A full GPU hides the answer,
     * and it would take a failure that we forwarded for a yes. */
    static atomic_bool has_fabric;
    call->is_probe = properties->placement.handle_types & HANDLE_FABRIC && !has_fabric;
    TRY(retry_call(call, &need));
    if (call->is_probe) has_fabric = true;
    return CUDA_SUCCESS;
}

int on_mem_import(struct call *call) {
    TRY(adopt(call, -1, 0));
    process_note_link();
    return CUDA_SUCCESS;
}

int on_mem_release(struct call *call) {
    TRY(call_resume(call));
    struct block *block = block_of(call->arg[0]);
    if (!block) return invoke(call);
    if (!block->key_references) return CUDA_ERROR_INVALID_VALUE;
    block->key_references--;
    shared_page->changes_begun++;
    drop_reference(call->arg[0]);
    shared_page->changes_ended++;
    return CUDA_SUCCESS;
}

int on_mem_retain(struct call *call) {
    TRY(call_resume(call));
    if (!process_is_attached() || !call->arg[0]) return invoke(call);
    pthread_mutex_lock(&blocks_lock);
    const struct range *range = range_at(call->arg[1]);
    word key = range && range->kind == RANGE_MAPPING ? range->key : 0;
    if (key) range->blocks[0]->key_references++;
    pthread_mutex_unlock(&blocks_lock);
    if (!range) return invoke(call);
    if (!key || !table_retain(RESOURCE_HANDLE, key)) return CUDA_ERROR_INVALID_VALUE;
    *(word *)call->arg[0] = key;
    return CUDA_SUCCESS;
}

/* Makes a call with the driver's present handle in place of the key at that argument. */
static int invoke_translated(struct call *call, int index) {
    TRY(call_resume(call));
    word key = call->arg[index];
    const struct block *block = block_of(key);
    if (block) call->arg[index] = block->handle;
    int result = invoke(call);
    call->arg[index] = key;
    return result;
}

static void fix(word key) {
    struct block *block = block_of(key);
    if (!block) return;
    LOCK_BLOCKS();
    BLOCK_SET(block, is_fixed, true);
}

static int map(struct call *call, const struct need *unused) {
    (void)unused;
    TRY(invoke_translated(call, 3));
    word address = call->arg[0], bytes = call->arg[1], key = call->arg[3];
    struct block *block = block_of(key);
    if (!block) return CUDA_SUCCESS;
    struct range model = {.kind = RANGE_MAPPING,
                          .start = address,
                          .bytes = bytes,
                          .padded_bytes = bytes,
                          .key = key,
                          .count = 1};
    struct range *range = range_create(model, 1);
    if (range) range->blocks[0] = block;
    if (!range || !range_add(range)) return free(range), fix(key), CUDA_SUCCESS;
    table_retain(RESOURCE_HANDLE, key);
    LOCK_BLOCKS();
    BLOCK_SET(block, is_blank, false);
    if (block->address || bytes != block->bytes) BLOCK_SET(block, is_fixed, true);
    else block->address = address;
    return CUDA_SUCCESS;
}

int on_mem_map(struct call *call) {
    int result = retry_implicitly(call, map);
    retry_end_forwarded_oom();
    return result;
}

/* Forgets the mapping that starts at an address. Returns its size, or 0 if it is not known. */
static uint64_t forget_mapping(word address) {
    pthread_mutex_lock(&blocks_lock);
    struct range *range = range_at(address);
    if (range && (range->kind != RANGE_MAPPING || range->start != address)) range = NULL;
    if (range && range->blocks[0]->address == address) {
        range->blocks[0]->address = 0;
        BLOCK_SET(range->blocks[0], is_writable, false);
    }
    pthread_mutex_unlock(&blocks_lock);
    if (!range) return 0;
    uint64_t bytes = range->bytes;
    range_remove(range);
    drop_reference(range->key);
    free(range);
    return bytes;
}

int on_mem_unmap(struct call *call) {
    if (!process_is_attached()) return invoke(call);
    TRY(call_resume(call));
    shared_page->changes_begun++;
    int result = invoke(call);
    /* One call may undo several mappings. */
    for (uint64_t offset = 0, bytes; !result && offset < call->arg[1]; offset += bytes ? bytes : GRANULE)
        bytes = forget_mapping(call->arg[0] + offset);
    shared_page->changes_ended++;
    return result;
}

static void note_access(struct block *block, const struct access *grants, size_t count) {
    for (const struct access *grant = grants; grant < grants + count; grant++) {
        if (memory_gpu_at(&grant->location) == movable_gpu)
            BLOCK_SET(block, is_writable, block->address && grant->flags == ACCESS_READ_WRITE);
        else if (grant->flags) BLOCK_SET(block, is_fixed, true);
    }
}

int on_mem_set_access(struct call *call) {
    TRY(on_implicit(call));
    if (!process_is_attached()) return CUDA_SUCCESS;
    LOCK_BLOCKS();
    for (word address = call->arg[0]; address - call->arg[0] < call->arg[1];) {
        struct range *range = range_at(address);
        if (range && range->kind == RANGE_MAPPING)
            note_access(range->blocks[0], (void *)call->arg[2], call->arg[3]);
        address = range ? range->start + range->padded_bytes : address + GRANULE;
    }
    return CUDA_SUCCESS;
}

int on_mem_export(struct call *call) {
    TRY(invoke_translated(call, 1));
    fix(call->arg[1]);
    process_note_link();
    return CUDA_SUCCESS;
}

int on_mem_properties(struct call *call) {
    TRY(invoke_translated(call, 1));
    const struct block *block = block_of(call->arg[1]);
    if (block && block->place == IN_HOST) *(struct allocation_properties *)call->arg[0] = block->properties;
    return CUDA_SUCCESS;
}

int on_mem_map_array(struct call *call) {
    TRY(call_resume(call));
    size_t count = (unsigned)call->arg[1];
    if (!call->arg[0] || !count) return invoke(call);
    struct array_mapping *mappings = malloc(count * sizeof *mappings);
    if (!mappings) return CUDA_ERROR_OUT_OF_MEMORY;
    call->arg[0] = (word)memcpy(mappings, (void *)call->arg[0], count * sizeof *mappings);
    for (struct array_mapping *each = mappings; each < mappings + count; each++) {
        const struct block *block = block_of(each->handle);
        fix(each->handle);
        if (block) each->handle = block->handle;
    }
    int result = invoke(call);
    free(mappings);
    return result;
}

/* Multicast objects have handles too, and other GPUs write to what is bound to one. */

int on_multicast_create(struct call *call) { return adopt(call, -1, 0); }

int on_multicast(struct call *call) {
    blockers_add(BLOCKER_DIRECT_ACCESS);
    return invoke_translated(call, 0);
}

static int bind_memory(struct call *call, int index) {
    TRY(call_resume(call));
    const struct block *block = block_of(call->arg[index]);
    if (block) call->arg[index] = block->handle;
    return on_multicast(call);
}

int on_multicast_bind(struct call *call) { return bind_memory(call, 2); }

int on_multicast_bind_v2(struct call *call) { return bind_memory(call, 3); }

/* So do they to what is bound to a logical endpoint. */

int on_endpoint_bind_address(struct call *call) {
    blockers_add(BLOCKER_DIRECT_ACCESS);
    return invoke(call);
}

int on_endpoint_bind(struct call *call) {
    blockers_add(BLOCKER_DIRECT_ACCESS);
    return invoke_translated(call, 3);
}
