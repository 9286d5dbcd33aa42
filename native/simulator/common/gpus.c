#include "gpus.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Far above any real GPU, and low enough that sums of sizes cannot overflow.
#define MAX_GPU_BYTES (UINT64_C(1) << 44)

struct gpu gpus[MAX_GPUS];
int gpu_count;

// Reads "1,2,3". Returns how many numbers there were, or -1 for anything else.
static int parse_numbers(const char *text, uint64_t numbers[MAX_GPUS]) {
    for (int count = 0; count < MAX_GPUS && text && isdigit((unsigned char)*text);) {
        char *end;
        numbers[count++] = strtoull(text, &end, 10);
        if (*end != ',') return *end ? -1 : count;
        text = end + 1;
    }
    return -1;
}

static struct gpu make_gpu(int index, uint64_t total_bytes) {
    struct gpu gpu = {.total_bytes = total_bytes, .pci_bus = index + 1};
    // The index comes early, so that the short prefixes that people type tell GPUs apart.
    memcpy(gpu.uuid, "\x51\x00\xe1\xb0-simulated--", sizeof gpu.uuid);
    gpu.uuid[1] = gpu.uuid[15] = index;
    char *end = stpcpy(gpu.uuid_text, "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        end += sprintf(end, starts_group ? "-%02x" : "%02x", gpu.uuid[i]);
    }
    return gpu;
}

bool gpus_load(void) {
    uint64_t numbers[MAX_GPUS];
    int count = parse_numbers(getenv("_ELBOWROOM_SIM_GPUS"), numbers);
    bool valid = count > 0;
    for (int i = 0; i < count; i++) {
        valid = valid && numbers[i] > 0 && numbers[i] <= MAX_GPU_BYTES;
        gpus[i] = make_gpu(i, numbers[i]);
    }
    if (!valid) {
        fprintf(stderr,
                "elbowroom: the simulated GPU needs _ELBOWROOM_SIM_GPUS to list 1 to %d sizes in bytes\n",
                MAX_GPUS);
        return false;
    }
    gpu_count = count;

    count = parse_numbers(getenv("_ELBOWROOM_SIM_EXCLUSIVE"), numbers);
    for (int i = 0; i < count; i++)
        if (numbers[i] < MAX_GPUS) gpus[numbers[i]].compute_mode = MODE_EXCLUSIVE_PROCESS;
    return true;
}

int gpu_at_pci_address(const char *text) {
    unsigned domain, bus, device;
    if (sscanf(text, "%x:%x:%x", &domain, &bus, &device) != 3) {
        domain = 0;
        if (sscanf(text, "%x:%x", &bus, &device) != 2) return -1;
    }
    for (int i = 0; i < gpu_count; i++)
        if (domain == 0 && bus == gpus[i].pci_bus && device == 0) return i;
    return -1;
}

bool setting_is(const char *variable, const char *value) {
    const char *actual = getenv(variable);
    return actual && strcmp(actual, value) == 0;
}
