/* Notices that the process has an NCCL communicator, and so works in step with others. */
#include "ipc/ipc.h"
#include "reclaim/reclaim.h"

/* Every communicator makes streams, and not every one shares memory in a way that we see. */
int on_stream_create(struct call *call) {
    if (caller_is_nccl()) process_note_link();
    return on_implicit(call);
}
