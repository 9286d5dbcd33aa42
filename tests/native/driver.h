/* The part of the driver API that the scenarios use, reached by a route that the command line picks. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700 };
enum { PINNED = 1, ON_DEVICE = 1, ON_HOST = 3, FORMAT_HALF = 0x10, FORMAT_FLOAT = 0x20 };

typedef uint64_t handle; /* or a device address */

/* Serves as CUmemAllocationProp and as CUmemPoolProps. */
struct properties {
    int type, handle_types, location, gpu;
    void *windows_only;
    size_t max_bytes;
    char reserved[56];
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
    EACH(CtxSetCurrent, , handle)                                                                      \
    EACH(CtxSynchronize, , void)                                                                       \
    EACH(DeviceGetMemPool, , handle *, int)                                                            \
    EACH(DeviceGetUuid, _v2, uint8_t *, int)                                                           \
    EACH(DevicePrimaryCtxRelease, _v2, int)                                                            \
    EACH(DevicePrimaryCtxReset, _v2, int)                                                              \
    EACH(DevicePrimaryCtxRetain, , handle *, int)                                                      \
    EACH(DeviceSetMemPool, , int, handle)                                                              \
    EACH(Init, , unsigned)                                                                             \
    EACH(IpcGetMemHandle, , char *, handle)                                                            \
    EACH(LaunchKernel, , handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
         handle, void **, void **)                                                                     \
    EACH(MemAddressReserve, , handle *, size_t, size_t, handle, uint64_t)                              \
    EACH(MemAlloc, _v2, handle *, size_t)                                                              \
    EACH(MemAllocAsync, , handle *, size_t, handle)                                                    \
    EACH(MemAllocFromPoolAsync, , handle *, size_t, handle, handle)                                    \
    EACH(MemAllocHost, _v2, handle *, size_t)                                                          \
    EACH(MemAllocManaged, , handle *, size_t, unsigned)                                                \
    EACH(MemAllocPitch, _v2, handle *, size_t *, size_t, size_t, unsigned)                             \
    EACH(MemCreate, , handle *, size_t, const struct properties *, uint64_t)                           \
    EACH(MemFree, _v2, handle)                                                                         \
    EACH(MemFreeAsync, , handle, handle)                                                               \
    EACH(MemGetInfo, _v2, size_t *, size_t *)                                                          \
    EACH(MemMap, , handle, size_t, size_t, handle, uint64_t)                                           \
    EACH(MemPoolCreate, , handle *, const struct properties *)                                         \
    EACH(MemPoolDestroy, , handle)                                                                     \
    EACH(MemPoolSetAttribute, , handle, int, const void *)                                             \
    EACH(MemRelease, , handle)                                                                         \
    EACH(MemRetainAllocationHandle, , handle *, handle)                                                \
    EACH(MemUnmap, , handle, size_t)                                                                   \
    EACH(MemcpyDtoH, _v2, void *, handle, size_t)                                                      \
    EACH(MemcpyHtoD, _v2, handle, const void *, size_t)                                                \
    EACH(ModuleGetFunction, , handle *, handle, const char *)                                          \
    EACH(ModuleLoadData, , handle *, const void *)                                                     \
    EACH(StreamBeginCapture, _v2, handle, int)                                                         \
    EACH(StreamCreate, , handle *, unsigned)                                                           \
    EACH(StreamEndCapture, , handle, handle *)                                                         \
    EACH(StreamSynchronize, , handle)

#define MEMBER(name, suffix, ...) int (*name)(__VA_ARGS__);
extern struct driver {
    FUNCTIONS(MEMBER)
} cu;
#undef MEMBER

/* Fills `cu`. The route is "linked", "dlsym", "lookup" (cuGetProcAddress) or "lookup-per-thread". */
void driver_bind(const char *route);

int cuGetProcAddress(const char *name, void *function, int version, uint64_t flags);
int cuGetProcAddress_v2(const char *name, void *function, int version, uint64_t flags, int *status);
int from_torch_pool(int (*allocate)(handle *, size_t), handle *address, size_t bytes);
int from_nccl(int (*create)(handle *, unsigned), handle *stream);
