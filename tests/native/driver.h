/* The part of the driver API that the scenarios use, reached by a route that the command line picks. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CAPTURE_UNSUPPORTED = 900,
    UNKNOWN = 999,
};
enum { PINNED = 1, MANAGED = 2, ON_DEVICE = 1, ON_HOST = 3, FORMAT_HALF = 0x10, FORMAT_FLOAT = 0x20 };
enum { FD_HANDLE = 1, READ_ONLY = 1, READ_WRITE = 3, NON_BLOCKING = 1, LAZY_PEER_ACCESS = 1 };
enum { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };
enum { POOL_THRESHOLD = 4, POOL_RESERVED, POOL_RESERVED_PEAK, POOL_USED, POOL_USED_PEAK };

typedef uint64_t handle; /* or a device address */

/* Serves as CUmemAllocationProp and as CUmemPoolProps. */
struct properties {
    int type, handle_types, location, gpu;
    void *windows_only;
    size_t max_bytes;
    char reserved[56];
};
struct access {
    int location, gpu, flags;
};
struct ipc_handle {
    uint64_t words[8];
};
struct array_2d {
    size_t width, height;
    unsigned format, channels;
};
struct array_3d {
    size_t width, height, depth;
    unsigned format, channels, flags;
};

/* EACH(name without "cu", suffix of the exported symbol, parameters) */
#define FUNCTIONS(EACH)                                                                                \
    EACH(Array3DCreate, _v2, handle *, const struct array_3d *)                                        \
    EACH(ArrayCreate, _v2, handle *, const struct array_2d *)                                          \
    EACH(ArrayDestroy, , handle)                                                                       \
    EACH(CtxCreate, _v4, handle *, void *, unsigned, int)                                              \
    EACH(CtxDestroy, _v2, handle)                                                                      \
    EACH(CtxGetFlags, , unsigned *)                                                                    \
    EACH(CtxSetCurrent, , handle)                                                                      \
    EACH(CtxSynchronize, , void)                                                                       \
    EACH(DeviceGetMemPool, , handle *, int)                                                            \
    EACH(DeviceGetUuid, _v2, uint8_t *, int)                                                           \
    EACH(DevicePrimaryCtxRelease, _v2, int)                                                            \
    EACH(DevicePrimaryCtxReset, _v2, int)                                                              \
    EACH(DevicePrimaryCtxRetain, , handle *, int)                                                      \
    EACH(DeviceSetMemPool, , int, handle)                                                              \
    EACH(FuncGetAttribute, , int *, int, handle)                                                       \
    EACH(Init, , unsigned)                                                                             \
    EACH(IpcCloseMemHandle, , handle)                                                                  \
    EACH(IpcGetMemHandle, , struct ipc_handle *, handle)                                               \
    EACH(IpcOpenMemHandle, _v2, handle *, struct ipc_handle, unsigned)                                 \
    EACH(KernelGetAttribute, , int *, int, handle, int)                                                \
    EACH(KernelGetFunction, , handle *, handle)                                                        \
    EACH(LaunchKernel, , handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
         handle, void **, void **)                                                                     \
    EACH(LibraryGetKernel, , handle *, handle, const char *)                                           \
    EACH(MemAddressFree, , handle, size_t)                                                             \
    EACH(MemAddressReserve, , handle *, size_t, size_t, handle, uint64_t)                              \
    EACH(MemAlloc, _v2, handle *, size_t)                                                              \
    EACH(MemAllocAsync, , handle *, size_t, handle)                                                    \
    EACH(MemAllocFromPoolAsync, , handle *, size_t, handle, handle)                                    \
    EACH(MemAllocHost, _v2, handle *, size_t)                                                          \
    EACH(MemAllocManaged, , handle *, size_t, unsigned)                                                \
    EACH(MemAllocPitch, _v2, handle *, size_t *, size_t, size_t, unsigned)                             \
    EACH(MemCreate, , handle *, size_t, const struct properties *, uint64_t)                           \
    EACH(MemExportToShareableHandle, , int *, handle, int, uint64_t)                                   \
    EACH(MemFree, _v2, handle)                                                                         \
    EACH(MemFreeAsync, , handle, handle)                                                               \
    EACH(MemGetAddressRange, _v2, handle *, size_t *, handle)                                          \
    EACH(MemGetAllocationPropertiesFromHandle, , struct properties *, handle)                          \
    EACH(MemGetHandleForAddressRange, , int *, handle, size_t, int, uint64_t)                          \
    EACH(MemGetInfo, _v2, size_t *, size_t *)                                                          \
    EACH(MemImportFromShareableHandle, , handle *, intptr_t, int)                                      \
    EACH(MemMap, , handle, size_t, size_t, handle, uint64_t)                                           \
    EACH(MemPoolCreate, , handle *, const struct properties *)                                         \
    EACH(MemPoolDestroy, , handle)                                                                     \
    EACH(MemPoolGetAttribute, , handle, int, void *)                                                   \
    EACH(MemPoolSetAttribute, , handle, int, const void *)                                             \
    EACH(MemPoolTrimTo, , handle, size_t)                                                              \
    EACH(MemRelease, , handle)                                                                         \
    EACH(MemRetainAllocationHandle, , handle *, handle)                                                \
    EACH(MemSetAccess, , handle, size_t, const struct access *, size_t)                                \
    EACH(MemUnmap, , handle, size_t)                                                                   \
    EACH(MemcpyDtoD, _v2, handle, handle, size_t)                                                      \
    EACH(MemcpyDtoH, _v2, void *, handle, size_t)                                                      \
    EACH(MemcpyHtoD, _v2, handle, const void *, size_t)                                                \
    EACH(MemsetD8, _v2, handle, uint8_t, size_t)                                                       \
    EACH(ModuleGetFunction, , handle *, handle, const char *)                                          \
    EACH(ModuleLoadData, , handle *, const void *)                                                     \
    EACH(PointerGetAttribute, , void *, int, handle)                                                   \
    EACH(PointerGetAttributes, , unsigned, const int *, void **, handle)                               \
    EACH(PointerSetAttribute, , const void *, int, handle)                                             \
    EACH(StreamBeginCapture, _v2, handle, int)                                                         \
    EACH(StreamCreate, , handle *, unsigned)                                                           \
    EACH(StreamDestroy, _v2, handle)                                                                   \
    EACH(StreamEndCapture, , handle, handle *)                                                         \
    EACH(StreamQuery, , handle)                                                                        \
    EACH(StreamSynchronize, , handle)                                                                  \
    EACH(ThreadExchangeStreamCaptureMode, , int *)

#define MEMBER(name, suffix, ...) int (*name)(__VA_ARGS__);
extern struct driver {
    FUNCTIONS(MEMBER)
} cu, bare; /* through the shim, and past it */
#undef MEMBER

/* Fills both. The route for `cu` is "linked", "dlsym", "lookup" (cuGetProcAddress) or "lookup-per-thread". */
void driver_bind(const char *route);
extern bool driver_is_per_thread;

int cuGetProcAddress(const char *name, void *function, int version, uint64_t flags);
int cuGetProcAddress_v2(const char *name, void *function, int version, uint64_t flags, int *status);
int simulator_fail_calls(const char *rules);
int from_torch_pool(int (*allocate)(handle *, size_t), handle *address, size_t bytes);
int from_nccl(int (*create)(handle *, unsigned), handle *stream);
