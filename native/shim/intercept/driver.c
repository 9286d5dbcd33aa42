#include "intercept/driver.h"

#define CAPTURE_MODE_RELAXED 2

struct driver driver;

__attribute__((constructor)) static void find_own(void) {
#define FIND(name, ...) driver.name = driver_symbol(#name);
    DRIVER_FUNCTIONS(FIND)
}

int driver_current_gpu(void **context) {
    int gpu;
    return !driver.cuCtxGetCurrent(context) && *context && !driver.cuCtxGetDevice(&gpu) ? gpu : -1;
}

/* Returns 0 for an attribute that the driver does not know. */
int driver_attribute(int gpu, int attribute) {
    int value;
    return driver.cuDeviceGetAttribute(&value, attribute, gpu) ? 0 : value;
}

bool driver_describe(int gpu, uint8_t uuid[16], uint64_t *total_bytes) {
    return !driver.cuDeviceGetUuid(uuid, gpu) && !driver.cuDeviceTotalMem_v2(total_bytes, gpu);
}

bool driver_primary_is_active(int gpu) {
    unsigned flags;
    int active = 0;
    return !driver.cuDevicePrimaryCtxGetState(gpu, &flags, &active) && active;
}

/* Returns whether the current GPU surely has less free. Whoever takes memory block by block asks first, so
 * as not to fill the GPU for a moment with a request that is going to fail. */
bool driver_lacks_room(uint64_t bytes) {
    size_t free_bytes, total_bytes;
    return !driver.cuMemGetInfo_v2(&free_bytes, &total_bytes) && free_bytes < bytes;
}

/* Keeps this thread's calls from invalidating a graph capture on another stream. */
int driver_relax_capture(void) {
    int mode = CAPTURE_MODE_RELAXED;
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void driver_restore_capture(int mode) { driver.cuThreadExchangeStreamCaptureMode(&mode); }

bool driver_capture_is_relaxed(void) {
    int mode = driver_relax_capture();
    driver_restore_capture(mode);
    return mode == CAPTURE_MODE_RELAXED;
}

/* Makes `context` current on a thread of the shim's, where the runtime would otherwise create one. */
bool driver_adopt(void *context) {
    driver_relax_capture();
    return !driver.cuCtxSetCurrent(context);
}

void *driver_default_pool(int gpu) {
    void *pool;
    return driver.cuDeviceGetDefaultMemPool(&pool, gpu) ? NULL : pool;
}

uint64_t driver_pool_figure(void *pool, enum pool_attribute attribute) {
    uint64_t bytes;
    return driver.cuMemPoolGetAttribute(pool, attribute, &bytes) ? 0 : bytes;
}

/* Gives a pool's unused memory back to the driver, and returns how many bytes that was. */
uint64_t driver_trim_pool(void *pool) {
    uint64_t before = pool ? driver_pool_figure(pool, POOL_RESERVED) : 0;
    if (!before || before <= driver_pool_figure(pool, POOL_USED)) return 0;
    /* A free counts only once the host has seen it complete. */
    if (driver.cuCtxSynchronize() || driver.cuMemPoolTrimTo(pool, 0)) return 0;
    uint64_t after = driver_pool_figure(pool, POOL_RESERVED);
    return before > after ? before - after : 0;
}

const char *driver_error_name(int code) {
    const char *name = NULL;
    return !driver.cuGetErrorName(code, &name) && name ? name : "";
}
