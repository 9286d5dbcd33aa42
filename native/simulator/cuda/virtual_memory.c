// The virtual memory API. A reservation is real address space, but a mapping is only a record, which
// copies follow to the physical memory's pages.
#include <sys/mman.h>

#include "memory.h"

enum { PINNED = 1 };

struct physical {
    struct object object;
    char *data;
    size_t size;
    unsigned handles, mappings; // it lasts until both are zero
};

struct reservation {
    struct object object;
    void *pages; // with the slack that alignment needs
    size_t pages_size;
};

struct access {
    struct location location;
    int flags;
};

CUresult placement_gpu(const struct placement *placement, int *gpu) {
    REQUIRE(placement && placement->type == PINNED);
    if (placement->location.type == AT_DEVICE) return device_gpu(placement->location.id, gpu);
    REQUIRE(placement->location.type == AT_HOST || placement->location.type == AT_HOST_NUMA);
    *gpu = HOST;
    return CUDA_SUCCESS;
}

API(cuMemGetAllocationGranularity, 10020, size_t *granularity, const struct placement *placement,
    int option UNUSED) {
    ENTER();
    REQUIRE(granularity && placement);
    *granularity = GRANULE;
    return CUDA_SUCCESS;
}

// Physical memory

static void destroy_if_unused(struct physical *physical) {
    if (physical->handles || physical->mappings) return;
    munmap(physical->data, physical->size);
    object_destroy(&physical->object);
}

API(cuMemCreate, 10020, struct physical **result, size_t size, const struct placement *placement,
    uint64_t flags) {
    ENTER();
    REQUIRE(result && size && size % GRANULE == 0 && !flags);
    struct object model = {.kind = PHYSICAL};
    TRY(placement_gpu(placement, &model.gpu));
    if (model.gpu != HOST) model.charged_bytes = size;
    struct physical *physical;
    TRY(object_create(&physical, sizeof *physical, model));
    physical->data = pages_create(size);
    if (!physical->data) {
        object_destroy(&physical->object);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    physical->size = size;
    physical->handles = 1;
    *result = physical;
    return CUDA_SUCCESS;
}

API(cuMemRelease, 10020, struct physical *physical) {
    ENTER();
    REQUIRE(!object_check(PHYSICAL, physical) && physical->handles);
    physical->handles--;
    destroy_if_unused(physical);
    return CUDA_SUCCESS;
}

API(cuMemRetainAllocationHandle, 11000, struct physical **result, CUdeviceptr address) {
    ENTER();
    struct memory *mapping = object_overlapping(MEMORY, address, 1);
    REQUIRE(result && mapping && mapping->origin == FROM_MAPPING);
    *result = mapping->source;
    (*result)->handles++;
    return CUDA_SUCCESS;
}

// Addresses

API(cuMemAddressReserve, 10020, CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint UNUSED,
    uint64_t flags) {
    ENTER();
    REQUIRE(address && size && size % GRANULE == 0 && (alignment & (alignment - 1)) == 0 && !flags);
    if (alignment < GRANULE) alignment = GRANULE;
    if (size > SIZE_MAX - alignment) return CUDA_ERROR_OUT_OF_MEMORY;
    void *pages = mmap(NULL, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;

    struct object model = {.kind = RESERVATION, .start = round_up((uintptr_t)pages, alignment), .size = size};
    struct reservation *reservation;
    CUresult failure = object_create(&reservation, sizeof *reservation, model);
    if (failure) {
        munmap(pages, size + alignment);
        return failure;
    }
    reservation->pages = pages;
    reservation->pages_size = size + alignment;
    *address = model.start;
    return CUDA_SUCCESS;
}

API(cuMemAddressFree, 10020, CUdeviceptr address, size_t size) {
    ENTER();
    struct reservation *reservation = object_starting_at(RESERVATION, address);
    REQUIRE(reservation && reservation->object.size == size && !object_overlapping(MEMORY, address, size));
    munmap(reservation->pages, reservation->pages_size);
    object_destroy(&reservation->object);
    return CUDA_SUCCESS;
}

// Mappings

static bool is_reserved(CUdeviceptr address, size_t size) {
    struct object *reservation = object_overlapping(RESERVATION, address, 1);
    return reservation && size && size <= reservation->start + reservation->size - address;
}

// Whether whole mappings cover the range exactly.
static bool is_mapped(CUdeviceptr address, size_t size) {
    if (!is_reserved(address, size)) return false;
    for (size_t done = 0; done < size;) {
        struct object *mapping = object_starting_at(MEMORY, address + done);
        if (!mapping || mapping->size > size - done) return false;
        done += mapping->size;
    }
    return true;
}

API(cuMemMap, 10020, CUdeviceptr address, size_t size, size_t offset, struct physical *physical,
    uint64_t flags) {
    ENTER();
    REQUIRE(!object_check(PHYSICAL, physical) && !flags && address % GRANULE == 0);
    REQUIRE(is_reserved(address, size) && !object_overlapping(MEMORY, address, size));
    if (offset || size != physical->size) return CUDA_ERROR_NOT_SUPPORTED;
    struct memory *mapping;
    TRY(object_create(
        &mapping, sizeof *mapping,
        (struct object){.kind = MEMORY, .start = address, .size = size, .gpu = physical->object.gpu}));
    mapping->origin = FROM_MAPPING;
    mapping->data = physical->data;
    mapping->source = physical;
    physical->mappings++;
    return CUDA_SUCCESS;
}

API(cuMemUnmap, 10020, CUdeviceptr address, size_t size) {
    ENTER();
    REQUIRE(is_mapped(address, size));
    for (struct memory *mapping; (mapping = object_overlapping(MEMORY, address, size));) {
        struct physical *physical = mapping->source;
        object_destroy(&mapping->object);
        physical->mappings--;
        destroy_if_unused(physical);
    }
    return CUDA_SUCCESS;
}

// Access is all or nothing: reading is not told from writing, nor one device from another.
API(cuMemSetAccess, 10020, CUdeviceptr address, size_t size, const struct access *grants, size_t count) {
    ENTER();
    REQUIRE(grants && count && is_mapped(address, size));
    bool accessible = false;
    for (size_t i = 0; i < count; i++) accessible |= grants[i].flags != 0;
    for (size_t done = 0; done < size;) {
        struct memory *mapping = object_starting_at(MEMORY, address + done);
        mapping->accessible = accessible;
        done += mapping->object.size;
    }
    return CUDA_SUCCESS;
}
