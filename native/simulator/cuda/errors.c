#include "api.h"

static const struct description {
    CUresult code;
    const char *name, *text;
} descriptions[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
#define CUDA_ERROR(name, code, breaks, text) {code, "CUDA_ERROR_" #name, text},
#include "abi/cuda_errors.def"
};

static struct description describe(CUresult code) {
    for (size_t i = 0; i < COUNT(descriptions); i++)
        if (descriptions[i].code == code) return descriptions[i];
    return (struct description){0};
}

API(cuGetErrorName, 6000, CUresult code, const char **name) {
    REQUIRE(name);
    *name = describe(code).name;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(cuGetErrorString, 6000, CUresult code, const char **text) {
    REQUIRE(text);
    *text = describe(code).text;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
