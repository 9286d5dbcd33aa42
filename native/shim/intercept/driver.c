/* The shim's own calls to the real driver. They bypass the wrappers. */
#include <dlfcn.h>

#include "intercept/intercept.h"

#define CAPTURE_MODE_RELAXED 2
#define POOL_RESERVED_BYTES 5
#define POOL_USED_BYTES 7

static int (*get_context)(void **), (*set_context)(void *), (*get_device)(int *), (*get_uuid)(void *, int);
static int (*get_total)(size_t *, int), (*get_primary_state)(int, unsigned *, int *);
static int (*get_default_pool)(void **, int), (*get_pool_attribute)(void *, int, uint64_t *),
    (*synchronize)(void);
static int (*get_pool)(void **, int), (*trim_pool)(void *, size_t), (*exchange_capture_mode)(int *);
static int (*get_error_name)(int, const char **);

void *driver_symbol(const char *name) {
    static void *driver; /* only constructors get here */
    if (!driver) driver = dlopen(PLACEHOLDER_SONAME, RTLD_LAZY | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

__attribute__((constructor)) static void find_own(void) {
    get_context = driver_symbol("cuCtxGetCurrent");
    set_context = driver_symbol("cuCtxSetCurrent");
    get_device = driver_symbol("cuCtxGetDevice");
    get_uuid = driver_symbol("cuDeviceGetUuid");
    get_total = driver_symbol("cuDeviceTotalMem_v2");
    get_primary_state = driver_symbol("cuDevicePrimaryCtxGetState");
    get_pool = driver_symbol("cuDeviceGetMemPool");
    get_default_pool = driver_symbol("cuDeviceGetDefaultMemPool");
    get_pool_attribute = driver_symbol("cuMemPoolGetAttribute");
    synchronize = driver_symbol("cuCtxSynchronize");
    trim_pool = driver_symbol("cuMemPoolTrimTo");
    exchange_capture_mode = driver_symbol("cuThreadExchangeStreamCaptureMode");
    get_error_name = driver_symbol("cuGetErrorName");
    dlerror();
}

#define SUCCEEDS(function, ...) (function && !barrier_pass() && function(__VA_ARGS__) == CUDA_SUCCESS)

int driver_current_gpu(void **context) {
    int gpu;
    return SUCCEEDS(get_context, context) && *context && SUCCEEDS(get_device, &gpu) ? gpu : -1;
}

bool driver_describe(int gpu, uint8_t uuid[16], uint64_t *total_bytes) {
    return SUCCEEDS(get_uuid, uuid, gpu) && SUCCEEDS(get_total, total_bytes, gpu);
}

bool driver_primary_is_active(int gpu) {
    unsigned flags;
    int active = 0;
    return SUCCEEDS(get_primary_state, gpu, &flags, &active) && active;
}

void *driver_current_pool(int gpu) {
    void *pool;
    return gpu >= 0 && SUCCEEDS(get_pool, &pool, gpu) ? pool : NULL;
}

/* Makes `context` current on the helper thread, where the runtime would otherwise create one on device 0.
 * Relaxed mode keeps this thread's frees from invalidating a capture that another thread begins. */
bool driver_adopt(void *context) {
    int mode = CAPTURE_MODE_RELAXED;
    return SUCCEEDS(set_context, context) && SUCCEEDS(exchange_capture_mode, &mode);
}

void *driver_default_pool(int gpu) {
    void *pool;
    return SUCCEEDS(get_default_pool, &pool, gpu) ? pool : NULL;
}

static uint64_t pool_figure(void *pool, int attribute) {
    uint64_t bytes;
    return SUCCEEDS(get_pool_attribute, pool, attribute, &bytes) ? bytes : 0;
}

/* Gives a pool's unused memory back to the driver, and returns how many bytes that was. */
uint64_t driver_trim_pool(void *pool) {
    uint64_t before = pool ? pool_figure(pool, POOL_RESERVED_BYTES) : 0;
    if (!before || before <= pool_figure(pool, POOL_USED_BYTES)) return 0;
    /* A free counts only once the host has seen it complete. */
    if (!SUCCEEDS(synchronize, ) || !SUCCEEDS(trim_pool, pool, 0)) return 0;
    uint64_t after = pool_figure(pool, POOL_RESERVED_BYTES);
    return before > after ? before - after : 0;
}

/* Returns the driver's name for an error, or "" while parked, when the call would wait at the barrier. */
const char *driver_error_name(int code) {
    const char *name = NULL;
    return !barrier_is_closed && SUCCEEDS(get_error_name, code, &name) && name ? name : "";
}
