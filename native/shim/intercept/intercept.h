/* How the program's driver calls enter the shim, and how they go on to the real driver. */
#pragma once
#include "abi/cuda_errors.h"
#include "park/park.h"

/* Every call that we wrap takes only integers and pointers, at most 14 words of them. Passing on more
 * words than the caller gave is harmless on x86-64 and aarch64, so one signature serves them all. */
typedef uintptr_t word;
#define PARAMETERS                                                                                          \
    word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m, \
        word n
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n
typedef int (*driver_function)(PARAMETERS);

struct call {
    driver_function real;
    word arg[14];
};
typedef int handler(struct call *);

/* Makes the call in the real driver. */
static inline int invoke(const struct call *call) {
    int error = barrier_pass(); /* the process may have been parked since the handler was entered */
    if (error) return error;
    const word *w = call->arg;
    return call->real(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13]);
}

/* entry.c: the calls that have a handler. */
const char *entry_name(driver_function real);

/* passthrough.c: every other call. */
driver_function passthrough_wrap(driver_function real);

/* driver.c: the shim's own calls to the real driver. A GPU is a CUDA device ordinal, or -1. */
void *driver_symbol(const char *name);
int driver_current_gpu(void **context);
bool driver_describe(int gpu, uint8_t uuid[16], uint64_t *total_bytes);
bool driver_primary_is_active(int gpu);
void *driver_current_pool(int gpu);
bool driver_adopt(void *context);
void *driver_default_pool(int gpu);
uint64_t driver_trim_pool(void *pool);
const char *driver_error_name(int code);
