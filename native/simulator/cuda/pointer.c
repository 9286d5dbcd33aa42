// What the driver says about an address.
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"

enum attribute {
    OWNING_CONTEXT = 1,
    MEMORY_TYPE,
    DEVICE_POINTER,
    HOST_POINTER,
    P2P_TOKENS,
    SYNC_MEMOPS,
    BUFFER_ID,
    IS_MANAGED,
    DEVICE_ORDINAL,
    IS_LEGACY_IPC_CAPABLE,
    RANGE_START,
    RANGE_SIZE,
    IS_MAPPED,
    ALLOWED_HANDLE_TYPES,
    IS_RDMA_CAPABLE,
    ACCESS_FLAGS,
    POOL_HANDLE,
    MAPPING_SIZE,
    MAPPING_START,
    BLOCK_ID,
};
enum { TYPE_HOST = 1, TYPE_DEVICE = 2, NO_ORDINAL = -2, DMA_BUF = 1 };

static bool is_pinned(const struct memory *memory) {
    return memory->origin == FROM_HOST || memory->origin == FROM_REGISTRATION;
}

static bool is_rdma_capable(const struct memory *memory) {
    if (memory->object.gpu == HOST) return false;
    if (memory->origin == FROM_MAPPING) return ((struct physical *)memory->source)->properties.rdma_capable;
    return memory->origin == FROM_DEVICE && device_has(RDMA);
}

static CUresult look_up(const struct memory *memory, enum attribute attribute, CUdeviceptr address,
                        uint64_t *value) {
    const struct physical *physical = memory->origin == FROM_MAPPING ? memory->source : NULL;
    const struct object *range = physical ? object_overlapping(RESERVATION, address, 1) : &memory->object;
    struct context *context;
    switch (attribute) {
    case OWNING_CONTEXT: *value = (uintptr_t)memory->object.owner; break; // none for a mapping or a pool
    case MEMORY_TYPE:
        *value = is_pinned(memory) || memory->object.gpu == HOST ? TYPE_HOST : TYPE_DEVICE;
        break;
    case DEVICE_POINTER: *value = address; break;
    case HOST_POINTER:
        REQUIRE(is_pinned(memory) || memory->origin == FROM_MANAGED);
        *value = address;
        break;
    case SYNC_MEMOPS: *value = memory->sync_memops; break;
    case BUFFER_ID: *value = memory->object.id; break;
    case IS_MANAGED: *value = memory->origin == FROM_MANAGED; break;
    case DEVICE_ORDINAL: *value = memory->object.gpu == HOST ? 0 : device_of_gpu(memory->object.gpu); break;
    case IS_LEGACY_IPC_CAPABLE: *value = memory->origin == FROM_DEVICE; break;
    case RANGE_START: *value = range->start; break;
    case RANGE_SIZE: *value = range->size; break;
    case IS_MAPPED: *value = true; break;
    case ALLOWED_HANDLE_TYPES: *value = physical ? physical->properties.placement.handle_types : 0; break;
    case IS_RDMA_CAPABLE: *value = is_rdma_capable(memory); break;
    case ACCESS_FLAGS:
        TRY(context_current(&context));
        *value = memory_access(memory, context);
        break;
    case POOL_HANDLE: *value = memory->origin == FROM_POOL ? (uintptr_t)memory->source : 0; break;
    case MAPPING_SIZE: *value = memory->object.size; break;
    case MAPPING_START: *value = memory->object.start; break;
    case BLOCK_ID: *value = physical ? physical->object.id : memory->object.id; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

static void store(void *result, enum attribute attribute, uint64_t value) {
    switch (attribute) {
    case MEMORY_TYPE:
    case SYNC_MEMOPS:
    case IS_MANAGED:
    case DEVICE_ORDINAL:
    case IS_LEGACY_IPC_CAPABLE:
    case IS_MAPPED:
    case IS_RDMA_CAPABLE:
    case ACCESS_FLAGS: memcpy(result, &(uint32_t){value}, sizeof(uint32_t)); break;
    default: memcpy(result, &value, sizeof value);
    }
}

static bool is_known(enum attribute attribute) {
    return attribute >= OWNING_CONTEXT && attribute <= BLOCK_ID;
}

API(cuPointerGetAttribute, 4000, void *result, enum attribute attribute, CUdeviceptr address) {
    ENTER();
    struct memory *memory = object_overlapping(MEMORY, address, 1);
    REQUIRE(result && memory && is_known(attribute));
    uint64_t value;
    TRY(look_up(memory, attribute, address, &value));
    store(result, attribute, value);
    return CUDA_SUCCESS;
}

// Where the call above would fail, this one gives an empty value.
API(cuPointerGetAttributes, 7000, unsigned count, const enum attribute *attributes, void **results,
    CUdeviceptr address) {
    ENTER();
    REQUIRE(count && attributes && results);
    struct memory *memory = object_overlapping(MEMORY, address, 1);
    for (unsigned i = 0; i < count; i++) {
        REQUIRE(results[i] && is_known(attributes[i]));
        uint64_t value = attributes[i] == DEVICE_ORDINAL ? NO_ORDINAL : 0;
        if (memory) look_up(memory, attributes[i], address, &value);
        store(results[i], attributes[i], value);
    }
    return CUDA_SUCCESS;
}

API(cuPointerSetAttribute, 6000, const unsigned *value, enum attribute attribute, CUdeviceptr address) {
    ENTER();
    struct memory *memory = object_overlapping(MEMORY, address, 1);
    REQUIRE(value && memory && attribute == SYNC_MEMOPS);
    if (memory->origin == FROM_MAPPING) return CUDA_ERROR_NOT_SUPPORTED;
    memory->sync_memops = *value;
    return CUDA_SUCCESS;
}

// The descriptor is an empty file, since there is no device to give it to.
API(cuMemGetHandleForAddressRange, 11070, int *file, CUdeviceptr address, size_t size, int type,
    uint64_t flags) {
    ENTER();
    if (!device_has(RDMA)) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(file && type == DMA_BUF && flags <= 1 && size && (address | size) % getpagesize() == 0);
    for (size_t done = 0; done < size;) {
        struct memory *memory = object_overlapping(MEMORY, address + done, 1);
        REQUIRE(memory && is_rdma_capable(memory) && (!done || memory->origin == FROM_MAPPING));
        done = round_up(memory->object.start + memory->object.size, getpagesize()) - address;
    }
    *file = anonymous_file("simulated-dma-buf");
    return *file < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}
