/* Decides whether a parked process would fit, when it has no governor. It cannot call CUDA, so it asks
 * NVML. */
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "park/park.h"

#define SAMPLES 20
#define PAUSE_US 50000

struct memory {
    unsigned long long total, free, used;
};

static void format_uuid(const uint8_t uuid[16], char text[48]) {
    text += sprintf(text, "GPU");
    for (int index = 0; index < 16; index++) {
        bool dash = index == 0 || index == 4 || index == 6 || index == 8 || index == 10;
        text += sprintf(text, "%s%02x", dash ? "-" : "", uuid[index]);
    }
}

/* Returns whether the GPU has room, and is not filling up: then it may have none by the time of the
 * restore. */
static bool stays_free(void *nvml, const struct page_gpu *gpu) {
    int (*find)(const char *, void **) = dlsym(nvml, "nvmlDeviceGetHandleByUUID");
    int (*measure)(void *, struct memory *) = dlsym(nvml, "nvmlDeviceGetMemoryInfo");
    char uuid[48];
    void *device;
    format_uuid(gpu->uuid, uuid);
    if (!find || !measure || find(uuid, &device)) return false;
    uint64_t least = gpu->bytes + gpu->implicit_bytes;
    for (int sample = 0; sample < SAMPLES; sample++) {
        struct memory memory;
        if (sample) usleep(PAUSE_US);
        if (measure(device, &memory) || memory.free < least) return false;
        if (!sample) least += (memory.free - least) / 2;
    }
    return true;
}

bool orphan_has_room(void) {
    static void *nvml;
    if (!nvml && !(nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY))) return false;
    int (*begin)(void) = dlsym(nvml, "nvmlInit_v2"), (*end)(void) = dlsym(nvml, "nvmlShutdown");
    if (!begin || !end || begin()) return false;
    bool is_free = true;
    for (const struct page_gpu *gpu = shared_page->gpus; gpu < shared_page->gpus + MAX_GPUS; gpu++)
        if (gpu->contexts) is_free = is_free && stays_free(nvml, gpu);
    end();
    return is_free;
}
