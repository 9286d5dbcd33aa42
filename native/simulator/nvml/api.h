// What NVML's entry points share. A device handle is a pointer into `gpus`.
#pragma once

#include "ledger.h"

#define ERRORS(X)                                                         \
    X(UNINITIALIZED, 1, "Uninitialized")                                  \
    X(INVALID_ARGUMENT, 2, "Invalid Argument")                            \
    X(NOT_SUPPORTED, 3, "Not Supported")                                  \
    X(NO_PERMISSION, 4, "Insufficient Permissions")                       \
    X(NOT_FOUND, 6, "Not Found")                                          \
    X(INSUFFICIENT_SIZE, 7, "Insufficient Size")                          \
    X(DRIVER_NOT_LOADED, 9, "Driver Not Loaded")                          \
    X(TIMEOUT, 10, "Timeout")                                             \
    X(GPU_IS_LOST, 15, "GPU is lost")                                     \
    X(RESET_REQUIRED, 16, "GPU requires reset")                           \
    X(OPERATING_SYSTEM, 17, "GPU access blocked by the operating system") \
    X(LIB_RM_VERSION_MISMATCH, 18, "Driver/library version mismatch")     \
    X(MEMORY, 20, "Insufficient Memory")                                  \
    X(ARGUMENT_VERSION_MISMATCH, 25, "Argument version mismatch")         \
    X(UNKNOWN, 999, "Unknown Error")

typedef enum {
    NVML_SUCCESS,
#define ENUMERATOR(name, code, text) NVML_ERROR_##name = code,
    ERRORS(ENUMERATOR)
#undef ENUMERATOR
} nvmlReturn_t;

#define API EXPORT nvmlReturn_t

// Passes a failure on to the caller.
#define TRY(call)                       \
    do {                                \
        nvmlReturn_t failure_ = (call); \
        if (failure_) return failure_;  \
    } while (0)

// Returns unless NVML is initialised, no fault is due, and the arguments are valid.
#define ENTER(valid)                                      \
    do {                                                  \
        TRY(call_admit(__func__));                        \
        if (!(valid)) return NVML_ERROR_INVALID_ARGUMENT; \
    } while (0)

nvmlReturn_t call_admit(const char *function);
nvmlReturn_t copy_text(char *buffer, unsigned size, const char *text);
bool is_gpu(const struct gpu *handle);
