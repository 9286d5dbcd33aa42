// Plain allocations: device, managed and pinned host memory.
#include "memory.h"

#include <string.h>
#include <sys/mman.h>

#include "context.h"

// Allocations up to this size share granules; larger ones get whole granules to themselves.
#define SMALL_LIMIT MIB
enum { ALIGNMENT = 512, IPC_HANDLE_SIZE = 64, POINTER_IS_MANAGED = 8 };

void *pages_create(size_t size) {
    void *pages =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return NULL;
    madvise(pages, size, MADV_DONTDUMP);   // a crash should not write out a whole GPU
    madvise(pages, size, MADV_NOHUGEPAGE); // touching one byte should cost one small page
    return pages;
}

CUresult memory_create(struct memory **result, enum origin origin, struct object model) {
    char *data = pages_create(model.size);
    if (!data) return CUDA_ERROR_OUT_OF_MEMORY;
    model.kind = MEMORY;
    model.start = (uintptr_t)data;
    CUresult failure = object_create(result, sizeof **result, model);
    if (failure) {
        munmap(data, model.size);
        return failure;
    }
    (*result)->origin = origin;
    (*result)->data = data;
    (*result)->accessible = true;
    return CUDA_SUCCESS;
}

static int64_t shared_bytes(enum origin origin, size_t size) {
    return origin == FROM_DEVICE && size <= SMALL_LIMIT ? round_up(size, ALIGNMENT) : 0;
}

void memory_finish(void *self) {
    struct memory *memory = self;
    int64_t shared = shared_bytes(memory->origin, memory->object.size);
    if (shared) context_add_small_bytes((struct context *)memory->object.owner, -shared);
    if (memory->immovable) own_account->immovable--;
    munmap(memory->data, memory->object.size);
}

static void make_immovable(struct memory *memory) {
    if (!memory->immovable) own_account->immovable++;
    memory->immovable = true;
}

static CUresult allocate(CUdeviceptr *address, size_t size, enum origin origin) {
    struct context *context;
    TRY(context_current(&context));
    REQUIRE(address && size);
    TRY(capture_forbids_allocation());

    int64_t shared = shared_bytes(origin, size);
    struct object model = {
        .size = size, .owner = &context->object, .gpu = context->object.gpu, .finish = memory_finish};
    if (origin == FROM_DEVICE && !shared) model.charged_bytes = round_up(size, GRANULE);
    TRY(context_add_small_bytes(context, shared));
    struct memory *memory;
    CUresult failure = memory_create(&memory, origin, model);
    if (failure) {
        context_add_small_bytes(context, -shared);
        return failure;
    }
    if (origin == FROM_MANAGED) make_immovable(memory);
    *address = memory->object.start;
    return CUDA_SUCCESS;
}

CUresult memory_free(CUdeviceptr address) {
    if (!address) return CUDA_SUCCESS;
    struct memory *memory = object_starting_at(MEMORY, address);
    REQUIRE(memory && memory->origin != FROM_HOST && memory->origin != FROM_MAPPING);
    object_destroy(&memory->object);
    return CUDA_SUCCESS;
}

API(cuMemGetInfo_v2, 3020, size_t *free_bytes, size_t *total_bytes) {
    ENTER();
    struct context *context;
    TRY(context_current(&context));
    if (free_bytes) *free_bytes = ledger_free_bytes(context->object.gpu);
    if (total_bytes) *total_bytes = gpus[context->object.gpu].total_bytes;
    return CUDA_SUCCESS;
}

API(cuMemAlloc_v2, 3020, CUdeviceptr *address, size_t size) {
    ENTER();
    return allocate(address, size, FROM_DEVICE);
}

API(cuMemAllocPitch_v2, 3020, CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
    unsigned element_size) {
    ENTER();
    REQUIRE(pitch && (element_size == 4 || element_size == 8 || element_size == 16));
    TRY(allocate(address, product(round_up(width, ALIGNMENT), height), FROM_DEVICE));
    *pitch = round_up(width, ALIGNMENT);
    return CUDA_SUCCESS;
}

// Managed memory takes room on a GPU only once a kernel touches it, which here is never.
API(cuMemAllocManaged, 6000, CUdeviceptr *address, size_t size, unsigned attach_to) {
    ENTER();
    REQUIRE(attach_to == 1 || attach_to == 2);
    return allocate(address, size, FROM_MANAGED);
}

API(cuMemFree_v2, 3020, CUdeviceptr address) {
    ENTER();
    TRY(capture_forbids_allocation());
    return memory_free(address);
}

API(cuMemAllocHost_v2, 3020, CUdeviceptr *address, size_t size) {
    ENTER();
    return allocate(address, size, FROM_HOST);
}

API(cuMemHostAlloc, 2020, CUdeviceptr *address, size_t size, unsigned flags UNUSED) {
    ENTER();
    return allocate(address, size, FROM_HOST);
}

API(cuMemFreeHost, 2000, CUdeviceptr address) {
    ENTER();
    if (!address) return CUDA_SUCCESS;
    struct memory *memory = object_starting_at(MEMORY, address);
    REQUIRE(memory && memory->origin == FROM_HOST);
    object_destroy(&memory->object);
    return CUDA_SUCCESS;
}

API(cuMemGetAddressRange_v2, 3020, CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    ENTER();
    struct object *memory = object_overlapping(MEMORY, address, 1);
    if (!memory) return CUDA_ERROR_NOT_FOUND;
    if (start) *start = memory->start;
    if (size) *size = memory->size;
    return CUDA_SUCCESS;
}

static bool is_managed(CUdeviceptr address) {
    struct memory *memory = object_overlapping(MEMORY, address, 1);
    return memory && memory->origin == FROM_MANAGED;
}

API(cuPointerGetAttribute, 4000, unsigned *value, int attribute, CUdeviceptr address) {
    ENTER();
    REQUIRE(value && object_overlapping(MEMORY, address, 1));
    if (attribute != POINTER_IS_MANAGED) return CUDA_ERROR_NOT_SUPPORTED;
    *value = is_managed(address);
    return CUDA_SUCCESS;
}

// These two are hints, and do nothing.
API(cuMemAdvise, 8000, CUdeviceptr address, size_t size, int advice UNUSED, int device UNUSED) {
    ENTER();
    REQUIRE(size && is_managed(address));
    return CUDA_SUCCESS;
}

API(cuMemPrefetchAsync, 8000, CUdeviceptr address, size_t size, int device UNUSED, struct stream *stream) {
    ENTER();
    REQUIRE(size && is_managed(address));
    return stream_check(stream);
}
VARIANT(cuMemPrefetchAsync_ptsz, 8000, cuMemPrefetchAsync(address, size, device, stream), CUdeviceptr address,
        size_t size, int device, struct stream *stream)

// No process can open the handle. Asking for it is enough to make this one unfit for a checkpoint.
API(cuIpcGetMemHandle, 4010, char *handle, CUdeviceptr address) {
    ENTER();
    struct memory *memory = object_overlapping(MEMORY, address, 1);
    REQUIRE(handle && memory && memory->origin == FROM_DEVICE);
    make_immovable(memory);
    uint64_t contents[IPC_HANDLE_SIZE / sizeof(uint64_t)] = {own_account->pid, memory->object.start};
    memcpy(handle, contents, sizeof contents);
    return CUDA_SUCCESS;
}
