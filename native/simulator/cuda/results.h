// Macros that return a result code early.
#pragma once

#include "abi/cuda_errors.h"

// Passes a failure on to the caller.
#define TRY(call)                      \
    do {                               \
        CUresult failure_ = (call);    \
        if (failure_) return failure_; \
    } while (0)

#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)
