// The virtual memory API's physical memory. Its pages are private until it is exported. Then they move to a
// memfd, which ends in a description for importers.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"

enum { PINNED = 1, FIRST_HANDLE = 0x1000 };
#define DESCRIPTION_MAGIC UINT64_C(0x51e1b0f11ede5c01)

struct description {
    uint64_t magic, size;
    int gpu;
    struct physical_properties properties;
    struct share share;
};

CUresult placement_gpu(const struct placement *placement, int *gpu) {
    REQUIRE(placement && placement->type == PINNED);
    struct location location = placement->location;
    if (location.type == AT_DEVICE) return device_gpu(location.id, gpu);
    if (location.type == AT_LOCALITY_DOMAIN) return device_gpu(location.id & 0xff, gpu);
    REQUIRE(location.type == AT_HOST || (location.type == AT_HOST_NUMA && location.id == HOST_NUMA_NODE));
    REQUIRE(device_has(HOST_MAPPING));
    *gpu = HOST;
    return CUDA_SUCCESS;
}

API(cuMemGetAllocationGranularity, 10020, size_t *granularity, const struct placement *placement,
    int option UNUSED) {
    ENTER();
    if (!device_has(VIRTUAL_MEMORY)) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(granularity && placement);
    *granularity = GRANULE;
    return CUDA_SUCCESS;
}

// Handles. The driver's are heap addresses, and so come round again. Here the lowest free one is next.

static uint64_t lowest_free_bound = FIRST_HANDLE; // none below it is free

static uint64_t free_handle(void) {
    while (object_starting_at(PHYSICAL, lowest_free_bound)) lowest_free_bound++;
    return lowest_free_bound;
}

static void finish(void *self) {
    struct physical *physical = self;
    if (physical->object.start < lowest_free_bound) lowest_free_bound = physical->object.start;
    if (physical->pages.start) munmap(physical->pages.start, physical->size);
    if (physical->file >= 0) close(physical->file);
    if (physical->has_share) ledger_leave_share(physical->share, physical->role);
}

// Makes physical memory with one handle and no pages yet.
static CUresult create(struct physical **result, size_t size, int gpu,
                       const struct physical_properties *properties, bool charged) {
    struct object model = {.kind = PHYSICAL, .start = free_handle(), .size = 1, .gpu = gpu, .finish = finish};
    if (charged && gpu != HOST) model.charged_bytes = size;
    TRY(object_create(result, sizeof **result, model));
    (*result)->properties = *properties;
    (*result)->size = size;
    (*result)->handles = 1;
    (*result)->file = -1;
    return CUDA_SUCCESS;
}

static CUresult hand_out(struct physical *physical, uint64_t *handle) {
    if (!physical->pages.start) {
        object_destroy(&physical->object);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *handle = physical->object.start;
    return CUDA_SUCCESS;
}

void physical_destroy_if_unused(struct physical *physical) {
    if (!physical->handles && !physical->mappings) object_destroy(&physical->object);
}

API(cuMemCreate, 10020, uint64_t *handle, size_t size, const struct physical_properties *properties,
    uint64_t flags) {
    ENTER();
    if (!device_has(VIRTUAL_MEMORY)) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(handle && properties && size && size % GRANULE == 0 && !flags);
    int gpu;
    TRY(placement_gpu(&properties->placement, &gpu));
    if (properties->placement.handle_types & ~(device_has(FD_HANDLES) ? FD_HANDLE : 0))
        return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(properties->placement.location.type != AT_HOST || !properties->placement.handle_types);
    if (properties->rdma_capable && !device_has(RDMA)) return CUDA_ERROR_INVALID_DEVICE;
    struct physical *physical;
    TRY(create(&physical, size, gpu, properties, true));
    physical->pages = (struct pages){pages_create(size), PAGES_PRIVATE};
    return hand_out(physical, handle);
}

API(cuMemRelease, 10020, uint64_t handle) {
    ENTER();
    struct physical *physical = object_starting_at(PHYSICAL, handle);
    REQUIRE(physical && physical->handles);
    physical->handles--;
    physical_destroy_if_unused(physical);
    return CUDA_SUCCESS;
}

API(cuMemRetainAllocationHandle, 11000, uint64_t *handle, CUdeviceptr address) {
    ENTER();
    struct memory *mapping = object_overlapping(MEMORY, address, 1);
    REQUIRE(handle && mapping && mapping->origin == FROM_MAPPING);
    struct physical *physical = mapping->source;
    physical->handles++;
    return hand_out(physical, handle);
}

API(cuMemGetAllocationPropertiesFromHandle, 10020, struct physical_properties *properties, uint64_t handle) {
    ENTER();
    struct physical *physical = object_starting_at(PHYSICAL, handle);
    REQUIRE(properties && physical);
    *properties = physical->properties;
    return CUDA_SUCCESS;
}

// Sharing

static bool move_to_file(struct physical *physical, int file) {
    if (!physical->has_share)
        physical->has_share = ledger_create_share(&physical->share, physical->object.gpu, physical->size);
    struct description description = {DESCRIPTION_MAGIC, physical->size, physical->object.gpu,
                                      physical->properties, physical->share};
    if (!physical->has_share ||
        pwrite(file, &description, sizeof description, physical->size) != sizeof description)
        return false;
    struct pages shared = {pages_map(file, physical->size), PAGES_SHARED};
    if (!shared.start) return false;
    pages_copy(shared, physical->pages, physical->size);
    munmap(physical->pages.start, physical->size);
    physical->pages = shared;
    physical->file = file;
    return true;
}

API(cuMemExportToShareableHandle, 10020, int *result, uint64_t handle, int type, uint64_t flags) {
    ENTER();
    struct physical *physical = object_starting_at(PHYSICAL, handle);
    REQUIRE(result && physical && !flags && type == FD_HANDLE &&
            physical->properties.placement.handle_types & FD_HANDLE);
    if (physical->file < 0) {
        int file = anonymous_file("simulated-gpu-memory");
        if (file < 0) return CUDA_ERROR_OPERATING_SYSTEM;
        if (!move_to_file(physical, file)) {
            close(file);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    *result = fcntl(physical->file, F_DUPFD_CLOEXEC, 0);
    return *result < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

static bool read_description(int file, struct description *description) {
    off_t size = lseek(file, 0, SEEK_END) - (off_t)sizeof *description;
    return size > 0 && pread(file, description, sizeof *description, size) == sizeof *description &&
           description->magic == DESCRIPTION_MAGIC && description->size == (uint64_t)size;
}

API(cuMemImportFromShareableHandle, 10020, uint64_t *handle, void *shareable, int type) {
    ENTER();
    if (!device_has(VIRTUAL_MEMORY) || !device_has(FD_HANDLES)) return CUDA_ERROR_NOT_SUPPORTED;
    int file = (intptr_t)shareable;
    struct description found;
    REQUIRE(handle && type == FD_HANDLE && read_description(file, &found));
    if (found.gpu != HOST) {
        found.properties.placement.location.id = device_of_gpu(found.gpu);
        if (found.properties.placement.location.id < 0) return CUDA_ERROR_INVALID_DEVICE;
    }
    // With only the descriptor left, nobody was paying for the memory, so the importer does.
    bool has_share = ledger_import_share(found.share);
    struct physical *physical;
    CUresult failure = create(&physical, found.size, found.gpu, &found.properties, !has_share);
    if (failure) {
        if (has_share) ledger_leave_share(found.share, IMPORTER);
        return failure;
    }
    physical->has_share = has_share;
    physical->share = found.share;
    physical->role = IMPORTER;
    physical->file = fcntl(file, F_DUPFD_CLOEXEC, 0);
    physical->pages = (struct pages){pages_map(physical->file, found.size), PAGES_SHARED};
    return hand_out(physical, handle);
}
