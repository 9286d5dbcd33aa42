// The simulated machine, as this process's environment describes it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIB (UINT64_C(1) << 20)

#define GPU_NAME "Elbowroom Simulated GPU"
#define DRIVER_VERSION "580.0.0"
enum { CUDA_VERSION = 13000, COMPUTE_MAJOR = 9, COMPUTE_MINOR = 0, MAX_GPUS = 16, UUID_TEXT_SIZE = 41 };
enum { MODE_DEFAULT = 0, MODE_EXCLUSIVE_PROCESS = 3 }; // CUDA and NVML agree on these

struct gpu {
    uint64_t total_bytes;
    int compute_mode;
    unsigned pci_bus;
    unsigned char uuid[16];
    char uuid_text[UUID_TEXT_SIZE];
};

extern struct gpu gpus[MAX_GPUS];
extern int gpu_count;

// Fills `gpus`. False, with the reason on stderr, when their description is missing or malformed.
bool gpus_load(void);

// The index of the GPU at "[domain:]bus:device[.function]", or -1.
int gpu_at_pci_address(const char *text);

// The kind of machine, where it is not a server with a current driver. See ../README.md.
#define MACHINE_IS(name) setting_is("_ELBOWROOM_SIM_MACHINE", name)
#define HAS_HOST_MEMORY (MACHINE_IS("jetson") || MACHINE_IS("spark"))

bool setting_is(const char *variable, const char *value);
