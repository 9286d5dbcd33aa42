/* How the program's driver calls enter the shim, and how they go on to the real driver. */
#pragma once
#include "intercept/driver.h"
#include "park/park.h"

/* Every call that we wrap takes only integers and pointers, at most 14 words of them. Passing on more
 * words than the caller gave is harmless on x86-64 and aarch64, so one signature serves them all. */
#define PARAMETERS                                                                                          \
    word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m, \
        word n
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n
typedef int (*driver_function)(PARAMETERS);

struct call {
    driver_function real;
    word arg[14];
    bool is_per_thread; /* stream 0 means the thread's own default stream */
    bool is_in_flight;
    bool is_probe; /* of a capability, so its failure is no fault */
};
typedef int handler(struct call *);

/* Passes the park barrier, and returns 0 or the call's error. No memory moves from then until the handler
 * returns, or calls call_suspend. It must do so before it waits for memory or for another thread. */
static inline int call_resume(struct call *call) {
    int error = call->is_in_flight ? 0 : barrier_enter();
    call->is_in_flight = !error;
    return error;
}

static inline void call_suspend(struct call *call) {
    if (call->is_in_flight) barrier_leave();
    call->is_in_flight = false;
}

/* Makes the call in the real driver. */
static inline int invoke(struct call *call) {
    TRY(call_resume(call));
    const word *w = call->arg;
    return call->real(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13]);
}

/* entry.c: the calls that have a handler. */
const char *entry_name(driver_function real);

/* launch.c */
handler on_launch, on_launch_ex, on_launch_opaque;

/* nccl.c: calls that show the process to be a rank of a communicator. */
handler on_stream_create, on_kernel_by_name, on_function_of_kernel, on_kernel_attribute;

/* passthrough.c: every other call. */
driver_function passthrough_wrap(driver_function real, const char *name);
