#include "intercept/driver.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CAPTURE_MODE_RELAXED 2

struct driver driver;

static int not_found(void) { return CUDA_ERROR_NOT_FOUND; }

/* Takes a name out of our own exports. Programs probe for newer calls with dlsym, and would take ours for a
 * sign that the driver has them. The loader passes over a symbol whose value is 0. */
static void unexport(const char *name) {
    extern HIDDEN const ElfW(Ehdr) __ehdr_start;
    static void *self;
    Dl_info found;
    if (!self && dladdr((void *)unexport, &found)) self = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    void *own = self ? dlsym(self, name) : NULL;
    ElfW(Sym) *symbol = NULL;
    if (!own || !dladdr1(own, &found, (void **)&symbol, RTLD_DL_SYMENT) || !symbol ||
        strcmp(found.dli_sname, name))
        return;
    const ElfW(Phdr) *part = (const void *)((const char *)&__ehdr_start + __ehdr_start.e_phoff);
    for (const ElfW(Phdr) *end = part + __ehdr_start.e_phnum; part < end; part++) {
        if (part->p_type != PT_LOAD || (word)symbol - (word)&__ehdr_start - part->p_vaddr >= part->p_memsz)
            continue;
        int access =
            PROT_READ | (part->p_flags & PF_X ? PROT_EXEC : 0) | (part->p_flags & PF_W ? PROT_WRITE : 0);
        void *page = (void *)((word)&symbol->st_value & -(word)getpagesize());
        if (mprotect(page, 1, access | PROT_WRITE)) return;
        symbol->st_value = 0;
        mprotect(page, 1, access);
    }
}

/* Returns the driver's function of that name, or one that says that there is none. For constructors only. */
void *driver_symbol(const char *name) {
    static void *library;
    if (!library) library = dlopen(PLACEHOLDER_SONAME, RTLD_LAZY | RTLD_NOLOAD);
    void *function = library ? dlsym(library, name) : NULL;
    if (library && !function) unexport(name);
    dlerror(); /* an older driver lacks some, and that is not the program's error */
    return function ? function : (void *)not_found;
}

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
