/* Chooses by their heat which blocks are to be on the GPU, and which in mapped host RAM.
 *
 * Evicting the least recently used would move every weight at every step. */
#include <stdlib.h>

#include "overflow/overflow.h"

/* Moving a block costs about as much as this many passes through it in host RAM. So a block moves only once
 * it has cost that much, and the moves can never take much longer than what they save. */
#define MOVE_PASSES 12
#define LEAST_GAIN_BYTES GIB /* of traffic, to be worth a pause */
#define HYSTERESIS 1.25f     /* heat wavers within a step */

/* Returns the blocks that are mapped and can move, sorted. It needs the lock, and the caller frees the array.
 */
struct block **blocks_sorted(int (*compare)(const void *, const void *), size_t *count) {
    size_t most = 0;
    for (const struct block *block = blocks; block; block = block->next) most++;
    struct block **sorted = malloc((most + 1) * sizeof *sorted);
    *count = 0;
    for (struct block *block = blocks; block && sorted; block = block->next)
        if (block_is_movable(block) && block->place != SWAPPED) sorted[(*count)++] = block;
    if (sorted) qsort(sorted, *count, sizeof *sorted, compare);
    return sorted;
}

/* Returns the block's claim to the GPU. One that is there already has the better claim. */
static float claim(const struct block *block) {
    return block->place == ON_GPU ? block->heat * HYSTERESIS + MOVE_PASSES : block->heat;
}

static int by_claim(const void *left, const void *right) {
    const struct block *a = *(struct block *const *)left, *b = *(struct block *const *)right;
    if (claim(a) != claim(b)) return claim(a) < claim(b) ? 1 : -1;
    return (a->address < b->address) - (a->address > b->address);
}

static bool plan(bool (*choose)(struct block **hottest_first, size_t count, uint64_t bytes), uint64_t bytes) {
    LOCK_BLOCKS();
    for (struct block *block = blocks; block; block = block->next) block->is_planned = false;
    size_t count;
    struct block **sorted = blocks_sorted(by_claim, &count);
    bool is_any = choose(sorted, count, bytes);
    free(sorted);
    return is_any;
}

static bool choose_hottest(struct block **sorted, size_t count, uint64_t bytes) {
    uint64_t left = bytes;
    for (size_t index = 0; index < count; index++) {
        struct block *block = sorted[index];
        if ((block->is_planned = block->place == IN_HOST && block->bytes <= left)) left -= block->bytes;
    }
    return left < bytes;
}

static bool choose_coldest(struct block **sorted, size_t count, uint64_t bytes) {
    uint64_t chosen = 0;
    for (size_t index = count; index-- && chosen < bytes;)
        if ((sorted[index]->is_planned = sorted[index]->place == ON_GPU)) chosen += sorted[index]->bytes;
    for (size_t index = 0; index < count; index++) { /* the last may have made some before it needless */
        struct block *block = sorted[index];
        if (block->is_planned && chosen - block->bytes >= bytes)
            block->is_planned = false, chosen -= block->bytes;
    }
    return chosen;
}

static bool choose_exchanges(struct block **sorted, size_t count, uint64_t room) {
    for (size_t index = 0; index < count; index++)
        room += sorted[index]->place == ON_GPU ? sorted[index]->bytes : 0;
    double gain = 0;
    for (size_t index = 0; index < count; index++) {
        struct block *block = sorted[index];
        bool belongs = block->bytes <= room && claim(block) >= MOVE_PASSES;
        if (belongs) room -= block->bytes;
        if ((block->is_planned = belongs != (block->place == ON_GPU)))
            gain += (belongs ? 1 : -1) * claim(block) * (double)block->bytes;
    }
    return gain > LEAST_GAIN_BYTES;
}

bool plan_promotion(uint64_t bytes) { return plan(choose_hottest, bytes); }

bool plan_eviction(uint64_t bytes) { return plan(choose_coldest, bytes); }

bool plan_exchange(uint64_t bytes) { return plan(choose_exchanges, bytes); }
