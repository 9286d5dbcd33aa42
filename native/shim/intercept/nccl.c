/* Notices that the process has an NCCL communicator, and so works in step with others.
 *
 * NCCL that is linked statically has no file of its own on the stack, and may have no symbols. But its
 * kernels keep their names, and each communicator begins by asking for their attributes. The look-up of
 * one proves nothing, since the runtime may look up every kernel of the program. */
#include <string.h>

#include "ipc/ipc.h"
#include "reclaim/reclaim.h"

/* Every communicator makes streams, and not every one shares memory in a way that we see. */
int on_stream_create(struct call *call) {
    if (caller_is_nccl()) process_note_link();
    return on_implicit(call);
}

static atomic_bool has_kernels; /* it spares other programs the table */

static void remember(word kernel) {
    if (process_attach() && !shared_page->is_linked &&
        table_add((struct resource){.kind = RESOURCE_NCCL_KERNEL, .key = kernel}))
        has_kernels = true;
}

static bool is_nccls(word kernel) {
    return has_kernels && process_is_attached() &&
           table_find(RESOURCE_NCCL_KERNEL, kernel, &(struct resource){0});
}

int on_kernel_by_name(struct call *call) {
    TRY(on_implicit(call));
    const char *name = (const char *)call->arg[2]; /* mangled */
    if (strstr(name, "ncclKernel") || strstr(name, "ncclDevKernel")) remember(*(word *)call->arg[0]);
    return CUDA_SUCCESS;
}

int on_function_of_kernel(struct call *call) {
    TRY(on_implicit(call));
    if (is_nccls(call->arg[1])) remember(*(word *)call->arg[0]);
    return CUDA_SUCCESS;
}

int on_kernel_attribute(struct call *call) {
    if (is_nccls(call->arg[2])) process_note_link();
    return on_implicit(call);
}
