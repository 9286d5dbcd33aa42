// Which GPUs this process sees, and what they say about themselves.
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

static int visible[MAX_GPUS];
static int visible_count;

// The GPU that CUDA gives this number. By default the fastest comes first.
static int gpu_numbered(int number) {
    const char *text = getenv("_ELBOWROOM_SIM_FASTEST");
    int fastest = text && !setting_is("CUDA_DEVICE_ORDER", "PCI_BUS_ID") ? atoi(text) : 0;
    if (fastest < 0 || fastest >= gpu_count || number > fastest) return number;
    return number ? number - 1 : fastest;
}

// The GPU that one item of CUDA_VISIBLE_DEVICES names, or -1.
static int gpu_named(const char *item, size_t length) {
    if (isdigit((unsigned char)*item)) {
        long index = strtol(item, NULL, 10);
        return index < gpu_count ? gpu_numbered(index) : -1;
    }
    int found = -1;
    for (int gpu = 0; gpu < gpu_count; gpu++) {
        if (length <= strlen("GPU-") || strncmp(gpus[gpu].uuid_text, item, length) != 0) continue;
        if (found >= 0) return -1;
        found = gpu;
    }
    return found;
}

static const char *const capability_names[] = {
    [VIRTUAL_MEMORY] = "virtual-memory", [FD_HANDLES] = "fd-handles",
    [HOST_MAPPING] = "host-mapping",     [RDMA] = "rdma",
    [OWN_MEMORY] = "own-memory",         [PEER_ACCESS] = "peer-access",
};
static bool lacks[COUNT(capability_names)];

static void load_capabilities(void) {
    lacks[OWN_MEMORY] = HAS_HOST_MEMORY;
    lacks[FD_HANDLES] = lacks[HOST_MAPPING] = MACHINE_IS("wsl");
    for (const char *list = getenv("_ELBOWROOM_SIM_LACKS"); list && *list;) {
        size_t length = strcspn(list, ","), i = 0;
        while (i < COUNT(lacks) &&
               (strlen(capability_names[i]) != length || memcmp(capability_names[i], list, length)))
            i++;
        if (i < COUNT(lacks)) lacks[i] = true;
        else fprintf(stderr, "elbowroom: ignoring '%.*s' in _ELBOWROOM_SIM_LACKS\n", (int)length, list);
        list += length + (list[length] == ',');
    }
}

bool device_has(enum capability capability) { return !lacks[capability]; }

CUresult devices_load(void) {
    load_capabilities();
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    visible_count = 0;
    if (!list)
        for (int gpu = 0; gpu < gpu_count; gpu++) visible[visible_count++] = gpu_numbered(gpu);
    while (list && *list) {
        list += strspn(list, " ");
        size_t length = strcspn(list, ",");
        int gpu = gpu_named(list, length);
        if (gpu < 0) break;
        if (device_of_gpu(gpu) >= 0) return CUDA_ERROR_INVALID_DEVICE;
        visible[visible_count++] = gpu;
        list += length + (list[length] == ',');
    }
    return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult device_gpu(CUdevice device, int *gpu) {
    if (device < 0 || device >= visible_count) return CUDA_ERROR_INVALID_DEVICE;
    *gpu = visible[device];
    return CUDA_SUCCESS;
}

CUdevice device_of_gpu(int gpu) {
    for (CUdevice device = 0; device < visible_count; device++)
        if (visible[device] == gpu) return device;
    return -1;
}

API(cuDeviceGetCount, 2000, int *count) {
    ENTER();
    REQUIRE(count);
    *count = visible_count;
    return CUDA_SUCCESS;
}

API(cuDeviceGet, 2000, CUdevice *device, int ordinal) {
    ENTER();
    REQUIRE(device);
    int gpu;
    TRY(device_gpu(ordinal, &gpu));
    *device = ordinal;
    return CUDA_SUCCESS;
}

API(cuDeviceGetName, 2000, char *name, int size, CUdevice device) {
    ENTER();
    REQUIRE(name && size > 0);
    int gpu;
    TRY(device_gpu(device, &gpu));
    snprintf(name, size, "%s", GPU_NAME);
    return CUDA_SUCCESS;
}

API(cuDeviceGetUuid_v2, 11040, unsigned char *uuid, CUdevice device) {
    ENTER();
    REQUIRE(uuid);
    int gpu;
    TRY(device_gpu(device, &gpu));
    memcpy(uuid, gpus[gpu].uuid, sizeof gpus[gpu].uuid);
    return CUDA_SUCCESS;
}
VARIANT(cuDeviceGetUuid, 9020, cuDeviceGetUuid_v2(uuid, device), unsigned char *uuid, CUdevice device)

API(cuDeviceTotalMem_v2, 3020, size_t *bytes, CUdevice device) {
    ENTER();
    REQUIRE(bytes);
    int gpu;
    TRY(device_gpu(device, &gpu));
    *bytes = gpus[gpu].total_bytes;
    return CUDA_SUCCESS;
}

API(cuDeviceGetPCIBusId, 4010, char *address, int size, CUdevice device) {
    ENTER();
    REQUIRE(address && size > 0);
    int gpu;
    TRY(device_gpu(device, &gpu));
    snprintf(address, size, "0000:%02X:00.0", gpus[gpu].pci_bus);
    return CUDA_SUCCESS;
}

API(cuDeviceGetByPCIBusId, 4010, CUdevice *device, const char *address) {
    ENTER();
    REQUIRE(device && address);
    *device = device_of_gpu(gpu_at_pci_address(address));
    return *device >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

API(cuDeviceCanAccessPeer, 4000, int *can, CUdevice device, CUdevice peer) {
    ENTER();
    REQUIRE(can);
    int gpu, peer_gpu;
    TRY(device_gpu(device, &gpu));
    TRY(device_gpu(peer, &peer_gpu));
    *can = gpu != peer_gpu && device_has(PEER_ACCESS);
    return CUDA_SUCCESS;
}

enum {
    ATTRIBUTE_INTEGRATED = 18,
    ATTRIBUTE_COMPUTE_MODE = 20,
    ATTRIBUTE_PCI_BUS = 33,
    ATTRIBUTE_VIRTUAL_MEMORY = 102,
    ATTRIBUTE_FD_HANDLES = 103,
    ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY = 110,
    ATTRIBUTE_RDMA = 116,
    ATTRIBUTE_DMA_BUF = 124,
    ATTRIBUTE_HOST_NUMA_ID = 134,
    ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY = 141,
    ATTRIBUTE_LIMIT = 148,
};

// clang-format off
// The rest read as 0, which mostly means "not supported".
static const int attributes[ATTRIBUTE_LIMIT] = {
    [1] = 1024,                                 // threads in a block
    [2] = 1024,      [3] = 1024,  [4] = 64,     // block dimensions
    [5] = INT32_MAX, [6] = 65535, [7] = 65535,  // grid dimensions
    [8] = 48 << 10,                             // shared memory for a block
    [9] = 64 << 10,                             // constant memory
    [10] = 32,                                  // warp size
    [11] = INT32_MAX,                           // pitch
    [12] = 65536,                               // registers for a block
    [13] = 1000000,                             // clock, in kHz
    [14] = 512,                                 // texture alignment
    [16] = 8,                                   // multiprocessors
    [19] = 1,                                   // maps host memory
    [31] = 1,                                   // concurrent kernels
    [39] = 2048,                                // threads on a multiprocessor
    [41] = 1,                                   // unified addressing
    [75] = COMPUTE_MAJOR, [76] = COMPUTE_MINOR, // compute capability
    [78] = 1,                                   // stream priorities
    [83] = 1,                                   // managed memory
    [99] = 1,                                   // registers host memory
    [115] = 1,                                  // memory pools
};
// clang-format on

API(cuDeviceGetAttribute, 2000, int *value, int attribute, CUdevice device) {
    ENTER();
    REQUIRE(value && attribute > 0 && attribute < ATTRIBUTE_LIMIT);
    int gpu;
    TRY(device_gpu(device, &gpu));
    switch (attribute) {
    case ATTRIBUTE_COMPUTE_MODE: *value = gpus[gpu].compute_mode; break;
    case ATTRIBUTE_PCI_BUS: *value = gpus[gpu].pci_bus; break;
    case ATTRIBUTE_INTEGRATED: *value = !device_has(OWN_MEMORY); break;
    case ATTRIBUTE_VIRTUAL_MEMORY:
    case ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY: *value = device_has(VIRTUAL_MEMORY); break;
    case ATTRIBUTE_FD_HANDLES: *value = device_has(VIRTUAL_MEMORY) && device_has(FD_HANDLES); break;
    case ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY: *value = device_has(VIRTUAL_MEMORY) && device_has(RDMA); break;
    case ATTRIBUTE_RDMA:
    case ATTRIBUTE_DMA_BUF: *value = device_has(RDMA); break;
    case ATTRIBUTE_HOST_NUMA_ID: *value = HOST_NUMA_NODE; break;
    default: *value = attributes[attribute];
    }
    return CUDA_SUCCESS;
}
