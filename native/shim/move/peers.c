/* Blocks in a process that sees several GPUs.
 *
 * Most such programs use only one, so they get blocks on the first that they use. If one goes on to another
 * GPU, its blocks stay where they are and that GPU is given access to them, since copies between GPUs fail
 * for virtual memory that lacks it. That takes peer access, so GPUs without it get no blocks. */
#include <stdlib.h>

#include "ipc/ipc.h"
#include "move/move.h"
#include "os/ranks.h"

atomic_int movable_gpu;
static unsigned other_gpus; /* a bit for each that has access; guarded by the blocks' lock */

bool peers_claim(int gpu) {
    static atomic_bool is_claimed;
    if (!is_claimed) {
        LOCK_BLOCKS();
        if (!is_claimed) movable_gpu = gpu;
        is_claimed = true;
    }
    return gpu == movable_gpu;
}

/* A rank is a part of a job with several GPUs, and its peers would time out while it is parked. */
bool peers_allow_blocks(void) {
    int count = 0;
    driver.cuDeviceGetCount(&count);
    const char *ranks = count > 1 ? ranks_on_this_node() : NULL;
    if (count > MAX_GPUS || (ranks && strtol(ranks, NULL, 10) > 1)) return false;
    for (int gpu = 0, can = 0; gpu < count; gpu++)
        if (gpu != movable_gpu && (driver.cuDeviceCanAccessPeer(&can, gpu, movable_gpu) || !can))
            return false;
    return true;
}

static int grant(const struct block *block, int gpu) {
    struct access access = {{LOCATION_DEVICE, gpu}, ACCESS_READ_WRITE};
    return driver.cuMemSetAccess(block->address, block->bytes, &access, 1);
}

int peers_grant(const struct block *block) {
    for (unsigned rest = other_gpus; rest; rest &= rest - 1) TRY(grant(block, __builtin_ctz(rest)));
    return CUDA_SUCCESS;
}

int peers_admit(struct call *call, int gpu) {
    if (!process_gpu(gpu) || peers_claim(gpu)) return CUDA_SUCCESS;
    blockers_add(BLOCKER_SEVERAL_GPUS);
    TRY(call_resume(call)); /* now nothing is swapped out, and nothing will move again */
    LOCK_BLOCKS();
    if (other_gpus >> gpu & 1) return CUDA_SUCCESS;
    /* Only a lack of room is worth failing for: the program may never touch the block from there. */
    for (const struct block *block = blocks; block; block = block->next)
        if (block->is_the_shims && grant(block, gpu) == CUDA_ERROR_OUT_OF_MEMORY)
            return CUDA_ERROR_OUT_OF_MEMORY;
    other_gpus |= 1u << gpu;
    return CUDA_SUCCESS;
}
