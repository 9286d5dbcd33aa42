// The GPUs. NVML sees all of them, whatever CUDA_VISIBLE_DEVICES says.
#include <stdio.h>
#include <string.h>

#include "api.h"

struct pci_info {
    char short_address[16];
    unsigned domain, bus, device, product, subsystem;
    char address[32];
};

struct memory_v1 {
    uint64_t total, free, used;
};

struct memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};
#define MEMORY_V2 (2 << 24 | sizeof(struct memory_v2))

bool is_gpu(const struct gpu *handle) {
    for (int i = 0; i < gpu_count; i++)
        if (handle == &gpus[i]) return true;
    return false;
}

API nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(count);
    *count = gpu_count;
    return NVML_SUCCESS;
}

API nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) {
    ENTER(gpu && index < (unsigned)gpu_count);
    *gpu = &gpus[index];
    return NVML_SUCCESS;
}

API nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **gpu) {
    ENTER(uuid && gpu);
    for (int i = 0; i < gpu_count; i++) {
        if (strcmp(uuid, gpus[i].uuid_text) != 0) continue;
        *gpu = &gpus[i];
        return NVML_SUCCESS;
    }
    return NVML_ERROR_NOT_FOUND;
}

API nvmlDeviceGetHandleByPciBusId_v2(const char *address, struct gpu **gpu) {
    ENTER(address && gpu);
    int index = gpu_at_pci_address(address);
    if (index < 0) return NVML_ERROR_NOT_FOUND;
    *gpu = &gpus[index];
    return NVML_SUCCESS;
}

API nvmlDeviceGetIndex(const struct gpu *gpu, unsigned *index) {
    ENTER(is_gpu(gpu) && index);
    *index = gpu - gpus;
    return NVML_SUCCESS;
}

API nvmlDeviceGetName(const struct gpu *gpu, char *name, unsigned size) {
    ENTER(is_gpu(gpu) && name);
    return copy_text(name, size, MACHINE_IS("wsl") ? "\xf8\x95\xa0" : GPU_NAME);
}

API nvmlDeviceGetUUID(const struct gpu *gpu, char *uuid, unsigned size) {
    ENTER(is_gpu(gpu) && uuid);
    return copy_text(uuid, size, gpu->uuid_text + (MACHINE_IS("jetson") ? strlen("GPU-") : 0));
}

API nvmlDeviceGetPciInfo_v3(const struct gpu *gpu, struct pci_info *info) {
    ENTER(is_gpu(gpu) && info);
    unsigned char bus = gpu->pci_bus;
    *info = (struct pci_info){.bus = bus};
    snprintf(info->short_address, sizeof info->short_address, "0000:%02X:00.0", bus);
    snprintf(info->address, sizeof info->address, "00000000:%02X:00.0", bus);
    return NVML_SUCCESS;
}

API nvmlDeviceGetMemoryInfo(const struct gpu *gpu, struct memory_v1 *memory) {
    ENTER(is_gpu(gpu) && memory);
    if (HAS_HOST_MEMORY) return NVML_ERROR_NOT_SUPPORTED;
    uint64_t free_bytes = ledger_free_bytes(gpu - gpus);
    *memory = (struct memory_v1){gpu->total_bytes, free_bytes, gpu->total_bytes - free_bytes};
    return NVML_SUCCESS;
}

API nvmlDeviceGetMemoryInfo_v2(const struct gpu *gpu, struct memory_v2 *memory) {
    ENTER(is_gpu(gpu) && memory);
    if (HAS_HOST_MEMORY) return NVML_ERROR_NOT_SUPPORTED;
    if (memory->version != MEMORY_V2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    uint64_t free_bytes = ledger_free_bytes(gpu - gpus);
    *memory = (struct memory_v2){MEMORY_V2, gpu->total_bytes, 0, free_bytes, gpu->total_bytes - free_bytes};
    return NVML_SUCCESS;
}

API nvmlDeviceGetComputeMode(const struct gpu *gpu, int *mode) {
    ENTER(is_gpu(gpu) && mode);
    *mode = gpu->compute_mode;
    return NVML_SUCCESS;
}

API nvmlDeviceGetCudaComputeCapability(const struct gpu *gpu, int *major, int *minor) {
    ENTER(is_gpu(gpu) && major && minor);
    *major = COMPUTE_MAJOR;
    *minor = COMPUTE_MINOR;
    return NVML_SUCCESS;
}

API nvmlDeviceGetMigMode(const struct gpu *gpu, unsigned *current, unsigned *pending) {
    ENTER(is_gpu(gpu) && current && pending);
    return NVML_ERROR_NOT_SUPPORTED;
}

// A container that hides the display server's process does not hide this.
API nvmlDeviceGetDisplayActive(const struct gpu *gpu, int *is_active) {
    ENTER(is_gpu(gpu) && is_active);
    *is_active = 0;
    for (struct account *account = NULL; (account = ledger_next(account));)
        if (account->graphics && account->bytes[gpu - gpus]) *is_active = 1;
    return NVML_SUCCESS;
}
