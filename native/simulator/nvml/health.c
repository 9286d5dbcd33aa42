// Sensors and Xid events. A test writes them in files beside the state file; without those there are none.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "api.h"

enum { XID_EVENT = 8 };

struct event {
    const struct gpu *gpu;
    unsigned long long type, data;
    unsigned gpu_instance, compute_instance;
};

struct utilisation {
    unsigned gpu_percent, memory_percent;
};

struct event_set {
    long offset; // of the next event in the file
};

static FILE *open_beside_state(const char *suffix) {
    char path[PATH_MAX];
    const char *state = getenv("_ELBOWROOM_SIM_STATE");
    return state && snprintf(path, sizeof path, "%s%s", state, suffix) < PATH_MAX ? fopen(path, "re") : NULL;
}

// The file has degrees, milliwatts, throttling bits and utilisation, which hold for every GPU.
static nvmlReturn_t read_sensor(int position, unsigned *value) {
    unsigned values[4];
    FILE *file = open_beside_state(".sensors");
    if (!file) return NVML_ERROR_NOT_SUPPORTED;
    int count = fscanf(file, "%u %u %u %u", &values[0], &values[1], &values[2], &values[3]);
    fclose(file);
    if (position >= count) return NVML_ERROR_NOT_SUPPORTED;
    *value = values[position];
    return NVML_SUCCESS;
}

API nvmlDeviceGetTemperature(const struct gpu *gpu, int sensor UNUSED, unsigned *celsius) {
    ENTER(is_gpu(gpu) && celsius);
    return read_sensor(0, celsius);
}

API nvmlDeviceGetPowerUsage(const struct gpu *gpu, unsigned *milliwatts) {
    ENTER(is_gpu(gpu) && milliwatts);
    return read_sensor(1, milliwatts);
}

API nvmlDeviceGetCurrentClocksThrottleReasons(const struct gpu *gpu, unsigned long long *reasons) {
    ENTER(is_gpu(gpu) && reasons);
    unsigned bits;
    TRY(read_sensor(2, &bits));
    *reasons = bits;
    return NVML_SUCCESS;
}

// No kernel ever runs, so a GPU is idle unless a test says otherwise.
API nvmlDeviceGetUtilizationRates(const struct gpu *gpu, struct utilisation *rates) {
    ENTER(is_gpu(gpu) && rates);
    *rates = (struct utilisation){0};
    read_sensor(3, &rates->gpu_percent);
    return NVML_SUCCESS;
}

API nvmlEventSetCreate(struct event_set **set) {
    ENTER(set);
    *set = calloc(1, sizeof **set);
    return *set ? NVML_SUCCESS : NVML_ERROR_MEMORY;
}

API nvmlDeviceRegisterEvents(const struct gpu *gpu, unsigned long long types, struct event_set *set) {
    ENTER(is_gpu(gpu) && set);
    return types == XID_EVENT ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

// Each line of the file has a GPU's index and a code. It never waits.
API nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned timeout_ms UNUSED) {
    ENTER(set && event);
    FILE *file = open_beside_state(".xids");
    if (!file) return NVML_ERROR_TIMEOUT;
    unsigned index, code;
    bool found = fseek(file, set->offset, SEEK_SET) == 0 && fscanf(file, "%u %u", &index, &code) == 2 &&
                 index < (unsigned)gpu_count;
    if (found) {
        set->offset = ftell(file);
        *event = (struct event){.gpu = &gpus[index], .type = XID_EVENT, .data = code};
    }
    fclose(file);
    return found ? NVML_SUCCESS : NVML_ERROR_TIMEOUT;
}
