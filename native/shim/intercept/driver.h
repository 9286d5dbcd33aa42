/* The shim's own calls to the real driver. They bypass the wrappers and the park barrier. */
#pragma once
#include "abi/cuda_errors.h"
#include "os/os.h"

typedef uintptr_t word; /* also a device address, or a handle of the virtual memory API */

enum { LOCATION_DEVICE = 1, LOCATION_HOST_NUMA = 3, LOCATION_LOCALITY_DOMAIN = 6 };
enum {
    ALLOCATION_PINNED = 1,
    ALLOCATION_MANAGED = 2,
    HANDLE_FILE_DESCRIPTOR = 1,
    HANDLE_FABRIC = 8,
    ACCESS_READ_WRITE = 3
};
enum pool_attribute { POOL_THRESHOLD = 4, POOL_RESERVED, POOL_RESERVED_PEAK, POOL_USED, POOL_USED_PEAK };

struct location {
    int type, id;
};
struct placement { /* the start of CUmemAllocationProp and of CUmemPoolProps */
    int type, handle_types;
    struct location location;
    void *windows_only;
};
struct allocation_properties { /* CUmemAllocationProp */
    struct placement placement;
    uint8_t compression, is_for_rdma;
    uint16_t usage;
    uint8_t reserved[4];
};
struct access { /* CUmemAccessDesc */
    struct location location;
    int flags;
};

/* A function that the driver lacks returns CUDA_ERROR_NOT_FOUND. */
#define DRIVER_FUNCTIONS(F)                                                               \
    F(cuCtxGetCurrent, void **)                                                           \
    F(cuCtxGetDevice, int *)                                                              \
    F(cuCtxGetFlags, unsigned *)                                                          \
    F(cuCtxPopCurrent_v2, void **)                                                        \
    F(cuCtxPushCurrent_v2, void *)                                                        \
    F(cuCtxSetCurrent, void *)                                                            \
    F(cuCtxSetFlags, unsigned)                                                            \
    F(cuCtxSynchronize, void)                                                             \
    F(cuDeviceCanAccessPeer, int *, int, int)                                             \
    F(cuDeviceGetAttribute, int *, int, int)                                              \
    F(cuDeviceGetCount, int *)                                                            \
    F(cuDeviceGetDefaultMemPool, void **, int)                                            \
    F(cuDeviceGetMemPool, void **, int)                                                   \
    F(cuDeviceGetUuid, void *, int)                                                       \
    F(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                                 \
    F(cuDeviceTotalMem_v2, size_t *, int)                                                 \
    F(cuEventCreate, void **, unsigned)                                                   \
    F(cuEventDestroy_v2, void *)                                                          \
    F(cuEventQuery, void *)                                                               \
    F(cuEventRecord, void *, void *)                                                      \
    F(cuEventSynchronize, void *)                                                         \
    F(cuFuncGetParamInfo, word, size_t, size_t *, size_t *)                               \
    F(cuKernelGetParamInfo, word, size_t, size_t *, size_t *)                             \
    F(cuGetErrorName, int, const char **)                                                 \
    F(cuMemAddressFree, word, size_t)                                                     \
    F(cuMemAddressReserve, word *, size_t, size_t, word, uint64_t)                        \
    F(cuMemAlloc_v2, word *, size_t)                                                      \
    F(cuMemCreate, word *, size_t, const struct allocation_properties *, uint64_t)        \
    F(cuMemExportToShareableHandle, int *, word, int, uint64_t)                           \
    F(cuMemFree_v2, word)                                                                 \
    F(cuMemGetAllocationGranularity, size_t *, const struct allocation_properties *, int) \
    F(cuMemGetInfo_v2, size_t *, size_t *)                                                \
    F(cuMemHostRegister_v2, void *, size_t, unsigned)                                     \
    F(cuMemHostUnregister, void *)                                                        \
    F(cuMemImportFromShareableHandle, word *, word, int)                                  \
    F(cuMemMap, word, size_t, size_t, word, uint64_t)                                     \
    F(cuMemPoolGetAttribute, void *, enum pool_attribute, uint64_t *)                     \
    F(cuMemPoolTrimTo, void *, size_t)                                                    \
    F(cuMemRelease, word)                                                                 \
    F(cuMemSetAccess, word, size_t, const struct access *, size_t)                        \
    F(cuMemUnmap, word, size_t)                                                           \
    F(cuMemcpyDtoHAsync_v2, void *, word, size_t, void *)                                 \
    F(cuMemcpyHtoDAsync_v2, word, const void *, size_t, void *)                           \
    F(cuStreamGetCtx, void *, void **)                                                    \
    F(cuStreamGetId, void *, uint64_t *)                                                  \
    F(cuStreamIsCapturing, void *, int *)                                                 \
    F(cuStreamSynchronize, void *)                                                        \
    F(cuStreamWaitEvent, void *, void *, unsigned)                                        \
    F(cuThreadExchangeStreamCaptureMode, int *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
extern HIDDEN struct driver {
    DRIVER_FUNCTIONS(DECLARE)
} driver;
#undef DECLARE

/* A GPU is a CUDA device ordinal, or -1. */
void *driver_symbol(const char *name);
int driver_current_gpu(void **context);
int driver_attribute(int gpu, int attribute);
bool driver_describe(int gpu, uint8_t uuid[16], uint64_t *total_bytes);
bool driver_primary_is_active(int gpu);
bool driver_lacks_room(uint64_t bytes);
int driver_relax_capture(void); /* returns the mode to restore */
void driver_restore_capture(int mode);
bool driver_capture_is_relaxed(void);
bool driver_adopt(void *context);
void *driver_default_pool(int gpu);
uint64_t driver_pool_figure(void *pool, enum pool_attribute attribute);
uint64_t driver_trim_pool(void *pool);
const char *driver_error_name(int code);
