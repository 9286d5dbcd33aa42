/* The slow path of launches: a thread's first in a while, and every one while heat is sampled. */
#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "threads/threads.h"

int on_launch_opaque(struct call *call) {
    note_work();
    threads_note_work();
    retry_end_forwarded_oom();
    if (!heat_is_sampling) threads_take_fast_path();
    return on_implicit(call);
}

int on_launch(struct call *call) {
    TRY(on_launch_opaque(call));
    if (!heat_is_sampling) return CUDA_SUCCESS;
    struct launch_shape shape = {.shared_bytes = (unsigned)call->arg[7]};
    for (int axis = 0; axis < 3; axis++)
        shape.grid[axis] = (unsigned)call->arg[1 + axis], shape.block[axis] = (unsigned)call->arg[4 + axis];
    heat_note_launch(call->arg[0], &shape, (void **)call->arg[9], (void **)call->arg[10]);
    return CUDA_SUCCESS;
}

int on_launch_ex(struct call *call) {
    TRY(on_launch_opaque(call));
    if (heat_is_sampling)
        heat_note_launch(call->arg[1], (void *)call->arg[0], (void **)call->arg[2], (void **)call->arg[3]);
    return CUDA_SUCCESS;
}
