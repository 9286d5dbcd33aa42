/* Whether a parked process would fit, for when there is no governor to say. It may not ask CUDA, so it asks
 * NVML. */
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include "shim.h"

#define LOOKS 20
#define PAUSE_US 50000

struct memory {
    unsigned long long total, free, used;
};

static void spell(const uint8_t uuid[16], char text[48]) {
    text += sprintf(text, "GPU");
    for (int index = 0; index < 16; index++) {
        bool dash = index == 0 || index == 4 || index == 6 || index == 8 || index == 10;
        text += sprintf(text, "%s%02x", dash ? "-" : "", uuid[index]);
    }
}

/* A GPU that is filling up may have no room by the time that the restore asks for it. */
static bool stays_free(void *nvml, const struct gpu *gpu) {
    int (*find)(const char *, void **) = dlsym(nvml, "nvmlDeviceGetHandleByUUID");
    int (*measure)(void *, struct memory *) = dlsym(nvml, "nvmlDeviceGetMemoryInfo");
    char uuid[48];
    void *device;
    spell(gpu->uuid, uuid);
    if (!find || !measure || find(uuid, &device)) return false;
    uint64_t least = gpu->bytes + gpu->implicit_bytes;
    for (int look = 0; look < LOOKS; look++) {
        struct memory memory;
        if (look) usleep(PAUSE_US);
        if (measure(device, &memory) || memory.free < least) return false;
        if (!look) least += (memory.free - least) / 2;
    }
    return true;
}

bool room_is_steadily_free(void) {
    static void *nvml;
    if (!nvml && !(nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY))) return false;
    int (*begin)(void) = dlsym(nvml, "nvmlInit_v2"), (*end)(void) = dlsym(nvml, "nvmlShutdown");
    if (!begin || !end || begin()) return false;
    bool is_free = true;
    for (const struct gpu *gpu = shared_page->gpus; gpu < shared_page->gpus + MAX_GPUS; gpu++)
        if (gpu->contexts) is_free = is_free && stays_free(nvml, gpu);
    end();
    return is_free;
}
