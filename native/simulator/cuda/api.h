// How an entry point is defined, and the checks that it begins with.
#pragma once

#include "ledger.h"
#include "results.h"

typedef int CUdevice; // an ordinal among the visible GPUs
typedef uint64_t CUdeviceptr;

struct entry_point {
    const char *symbol;
    int since; // the CUDA version from which cuGetProcAddress hands out this variant
    void *function;
};

// Begins the definition of an exported function, and lists it for cuGetProcAddress.
#define API(name, since, ...)                                                                              \
    EXPORT CUresult name(__VA_ARGS__);                                                                     \
    static const struct entry_point name##_entry = {#name, since, (void *)name};                           \
    __attribute__((used, section("entry_points"))) static const struct entry_point *const name##_listing = \
        &name##_entry;                                                                                     \
    CUresult name(__VA_ARGS__)

// Another version of a function, or its per-thread-stream variant. It has an address of its own, as in the
// driver.
#define VARIANT(name, since, forwarded_call, ...) \
    API(name, since, __VA_ARGS__) { return forwarded_call; }

// Returns unless the driver is initialised and no fault is due. Otherwise holds the driver's one mutex until
// the function returns.
#define ENTER()                \
    TRY(call_admit(__func__)); \
    __attribute__((cleanup(call_end), unused)) int call_ = call_begin()

CUresult call_admit(const char *function);
int call_begin(void);
void call_end(int *call);

// Nanoseconds on the monotonic clock.
typedef uint64_t moment;
moment now(void);

// Sleeps without the mutex, so any object may be gone afterwards.
void call_wait_until(moment end);

extern struct account *own_account;

// device.c
CUresult devices_load(void);
CUresult device_gpu(CUdevice device, int *gpu);
CUdevice device_of_gpu(int gpu);

enum { HOST_NUMA_NODE = 0 }; // the only one

// What _ELBOWROOM_SIM_LACKS can take away.
enum capability { VIRTUAL_MEMORY, FD_HANDLES, HOST_MAPPING, RDMA, OWN_MEMORY, PEER_ACCESS };
bool device_has(enum capability capability);

static inline CUresult result_of_grant(enum grant grant) {
    if (grant == GRANTED) return CUDA_SUCCESS;
    return grant == NO_ROOM ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_DEVICE_UNAVAILABLE;
}
