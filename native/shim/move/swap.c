/* Swaps blocks out to host RAM and back in, behind their addresses. Only the park thread calls these, with
 * the process paused. A block's data leaves one place only once it is whole in another. So a restore
 * maps every block or none, and a move to mapped host RAM that fails halfway only leaves the process parked.
 */
#include "ipc/ipc.h"
#include "move/move.h"

static bool is_candidate(const struct block *block, enum place from) {
    return block->place == from && block_is_movable(block);
}

/* Chooses as many blocks as fit in `bytes`, and returns their size. */
static uint64_t choose_within(enum place from, uint64_t bytes) {
    uint64_t chosen_bytes = 0;
    for (struct block *block = blocks; block; block = block->next) {
        block->is_chosen = is_candidate(block, from) && block->bytes <= bytes - chosen_bytes;
        if (block->is_chosen) chosen_bytes += block->bytes;
    }
    return chosen_bytes;
}

void swap_choose(enum place from, uint64_t bytes) {
    LOCK_BLOCKS();
    if (choose_within(from, bytes) == bytes) return;
    struct block *last = NULL; /* each that is left is larger than what is missing */
    for (struct block *block = blocks; block; block = block->next)
        if (is_candidate(block, from) && !block->is_chosen && (!last || block->bytes < last->bytes))
            last = block;
    if (!last) return;
    last->is_chosen = true;
    uint64_t chosen_bytes = 0;
    for (struct block *block = blocks; block; block = block->next)
        chosen_bytes += block->is_chosen ? block->bytes : 0;
    for (struct block *block = blocks; block; block = block->next)
        if (block->is_chosen && chosen_bytes - block->bytes >= bytes)
            block->is_chosen = false, chosen_bytes -= block->bytes;
}

static void set_place(struct block *block, enum place place) {
    LOCK_BLOCKS();
    BLOCK_SET(block, place, place);
}

static int unmap(const struct block *block) {
    return block->is_blank ? CUDA_SUCCESS : driver.cuMemUnmap(block->address, block->bytes);
}

int swap_out(void) {
    TRY(host_copy_save());
    for (struct block *block = blocks; block; block = block->next) {
        /* One that cannot be unmapped stays, and is later overwritten with its own data. */
        if (!block->is_chosen || unmap(block)) continue;
        driver.cuMemRelease(block->handle);
        set_place(block, SWAPPED);
    }
    return CUDA_SUCCESS;
}

static enum place destination(const struct block *block) { return block->is_chosen ? IN_HOST : ON_GPU; }

static int back_and_map(struct block *block) {
    TRY(block_back(block, destination(block), &block->handle));
    if (block->is_blank) return CUDA_SUCCESS;
    int result = block_map(block->handle, block->address, block->bytes, movable_gpu);
    if (result) driver.cuMemRelease(block->handle);
    return result;
}

int swap_in(void) {
    uint64_t gpu_bytes = 0;
    for (struct block *block = blocks; block; block = block->next)
        gpu_bytes += block->place == SWAPPED && !block->is_chosen ? block->bytes : 0;
    if (driver_lacks_room(gpu_bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    int result = CUDA_SUCCESS;
    struct block *failed = blocks;
    while (failed && !(failed->place == SWAPPED && (result = back_and_map(failed)))) failed = failed->next;
    if (!result) result = host_copy_load();
    for (struct block *block = blocks; block != failed; block = block->next) {
        if (block->place != SWAPPED) continue;
        if (!result) set_place(block, destination(block));
        else unmap(block), driver.cuMemRelease(block->handle);
    }
    return result;
}
