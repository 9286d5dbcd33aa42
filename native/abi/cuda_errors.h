/* The CUDA driver's result codes, by the driver's own names. */
#pragma once

typedef enum {
    CUDA_SUCCESS,
#define CUDA_ERROR(name, code, breaks, text) CUDA_ERROR_##name = code,
#include "cuda_errors.def"
#undef CUDA_ERROR
} CUresult;
