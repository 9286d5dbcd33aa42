// Who is on a GPU, including the ways in which a container distorts the answer.
#include "api.h"

enum { OTHER_NAMESPACE_OFFSET = 5000000 }; // above any real pid
#define NO_MIG_INSTANCE UINT32_MAX

struct process {
    unsigned pid;
    uint64_t bytes;
    unsigned gpu_instance, compute_instance;
};

static nvmlReturn_t list(const struct gpu *gpu, bool graphics, unsigned *count, struct process *processes) {
    unsigned room = processes ? *count : 0;
    *count = 0;
    if (MACHINE_IS("jetson")) return NVML_ERROR_NOT_SUPPORTED;
    if (setting_is("_ELBOWROOM_SIM_PIDS", "hidden") || MACHINE_IS("wsl")) return NVML_SUCCESS;
    unsigned offset = setting_is("_ELBOWROOM_SIM_PIDS", "shifted") ? OTHER_NAMESPACE_OFFSET : 0;
    for (struct account *account = NULL; (account = ledger_next(account));) {
        uint64_t bytes = account->bytes[gpu - gpus];
        if (!bytes || account->graphics != graphics) continue;
        if (*count < room)
            processes[*count] =
                (struct process){account->pid + offset, bytes, NO_MIG_INSTANCE, NO_MIG_INSTANCE};
        ++*count;
    }
    return *count <= room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

#define LISTING(name, graphics)                                                   \
    API name(const struct gpu *gpu, unsigned *count, struct process *processes) { \
        ENTER(is_gpu(gpu) && count);                                              \
        return list(gpu, graphics, count, processes);                             \
    }

LISTING(nvmlDeviceGetComputeRunningProcesses_v2, false)
LISTING(nvmlDeviceGetComputeRunningProcesses_v3, false)
LISTING(nvmlDeviceGetGraphicsRunningProcesses_v2, true)
LISTING(nvmlDeviceGetGraphicsRunningProcesses_v3, true)
