/* Estimates how often kernels go through each block's bytes.
 *
 * Any word of a launch's arguments that points into a block is taken for the start of an array, and that
 * array for ending where the next begins. A wrong guess costs only speed. */
#include <stdlib.h>
#include <string.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"

#define SLOT_BITS 15
#define SLOTS (1 << SLOT_BITS)
#define NEAR_BYTES (MIB / 4) /* pointers this close are taken for views of one array */
#define SHAPE_BITS 12
#define MOST_PARAMETERS 255

/* A kernel that works in tiles, as a matrix product does, reads its arrays several times. */
#define TILED_SHARED_BYTES (16 << 10)
#define TILED_PASSES 4

/* Heat halves with the traffic and not with time, so that the length of a step does not matter. */
#define HALF_LIFE_PASSES 64 /* through all of the process's memory */

enum { EXTRA_END, EXTRA_BUFFER, EXTRA_BUFFER_SIZE };

atomic_bool heat_is_sampling;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct use {
    word address;
    float passes;
    uint32_t launch; /* the latest, which counts only once */
} *uses;
static size_t use_count;
static uint32_t launches;
static word lowest, highest; /* of the blocks' addresses */

static size_t hash(word value, int bits) { return value * 0x9e3779b97f4a7c15ull >> (64 - bits); }

static void note_words(const void *words, size_t bytes, float passes) {
    for (size_t offset = 0; uses && offset + sizeof(word) <= bytes; offset += sizeof(word)) {
        word address;
        memcpy(&address, (const char *)words + offset, sizeof address);
        if (address < lowest || address >= highest) continue;
        address -= address % NEAR_BYTES;
        size_t slot = hash(address / NEAR_BYTES, SLOT_BITS);
        while (uses[slot].address && uses[slot].address != address) slot = (slot + 1) % SLOTS;
        if (!uses[slot].address && use_count == SLOTS / 2) continue;
        use_count += !uses[slot].address;
        if (uses[slot].launch != launches)
            uses[slot] = (struct use){address, uses[slot].passes + passes, launches};
    }
}

/* A handle is a function's or a kernel's, and only an error, which is slow, tells that or ends the list. So
 * both are remembered, but only as hints: the handle may have been given to another function since. */
static void note_parameters(word function, void **parameters, float passes) {
    static struct shape {
        word function;
        bool is_kernel;
        uint8_t count;
    } shapes[1 << SHAPE_BITS];
    struct shape *shape = &shapes[hash(function, SHAPE_BITS)];
    size_t offset, bytes;
    if (shape->function != function)
        *shape = (struct shape){function, driver.cuFuncGetParamInfo(function, 0, &offset, &bytes) != 0,
                                MOST_PARAMETERS};
    for (uint8_t index = 0; index < shape->count; index++) {
        if ((shape->is_kernel ? driver.cuKernelGetParamInfo : driver.cuFuncGetParamInfo)(function, index,
                                                                                         &offset, &bytes))
            shape->count = index;
        else note_words(parameters[index], bytes, passes);
    }
}

static void note_packed_parameters(void **extra, float passes) {
    const void *buffer = NULL;
    const size_t *bytes = NULL;
    for (; (word)extra[0] == EXTRA_BUFFER || (word)extra[0] == EXTRA_BUFFER_SIZE; extra += 2) {
        if ((word)extra[0] == EXTRA_BUFFER) buffer = extra[1];
        else bytes = extra[1];
    }
    if (buffer && bytes) note_words(buffer, *bytes, passes);
}

/* Call it only after the launch has succeeded, which shows that the arguments can be read. */
void heat_note_launch(word function, unsigned shared_bytes, void **parameters, void **extra) {
    LOCK(&mutex);
    launches++;
    float passes = shared_bytes >= TILED_SHARED_BYTES ? TILED_PASSES : 1;
    if (parameters) note_parameters(function, parameters, passes);
    else if (extra) note_packed_parameters(extra, passes);
}

void heat_note_copy(word to, word from) {
    if (!process_is_attached()) return;
    LOCK(&mutex);
    launches++;
    note_words((word[]){to, from}, 2 * sizeof(word), 1);
}

static int order(word left, word right) { return (left > right) - (left < right); }

static int by_use_address(const void *left, const void *right) {
    return order(((const struct use *)left)->address, ((const struct use *)right)->address);
}

static int by_block_address(const void *left, const void *right) {
    return order((*(struct block *const *)left)->address, (*(struct block *const *)right)->address);
}

/* Takes the uses so far, in the order of their addresses. The caller frees them. */
static struct use *take_uses(size_t *count) {
    struct use *fresh = calloc(SLOTS, sizeof *fresh);
    pthread_mutex_lock(&mutex);
    struct use *taken = uses;
    uses = fresh, use_count = 0;
    pthread_mutex_unlock(&mutex);
    *count = 0;
    for (size_t slot = 0; taken && slot < SLOTS; slot++)
        if (taken[slot].address) taken[(*count)++] = taken[slot];
    if (taken) qsort(taken, *count, sizeof *taken, by_use_address);
    return taken;
}

/* Heats the blocks from `first` on that lie under one array, which ends at `end` or with its allocation. */
static void spread(struct use use, word end, struct block **first, struct block **limit,
                   struct traffic *traffic) {
    const struct range *range = range_at(use.address);
    if (range && range->kind == RANGE_PLAIN && end > range->start + range->padded_bytes)
        end = range->start + range->padded_bytes;
    word at = use.address;
    for (struct block **each = first; each < limit && (*each)->address <= at && at < end; each++) {
        struct block *block = *each;
        word stop = block->address + block->bytes < end ? block->address + block->bytes : end;
        double bytes = use.passes * (double)(stop - at);
        block->heat += (float)(bytes / (double)block->bytes);
        traffic->all_bytes += bytes;
        if (block->place == IN_HOST) traffic->host_bytes += bytes;
        at = stop;
    }
}

struct traffic heat_collect(void) {
    struct traffic traffic = {0};
    size_t count, block_count;
    struct use *taken = take_uses(&count);
    LOCK_BLOCKS();
    struct block **sorted = blocks_sorted(by_block_address, &block_count), **at = sorted,
                 **limit = sorted + block_count;
    for (size_t index = 0; index < count; index++) {
        while (at < limit && (*at)->address + (*at)->bytes <= taken[index].address) at++;
        spread(taken[index], index + 1 < count ? taken[index + 1].address : UINTPTR_MAX, at, limit, &traffic);
    }
    double all_bytes = 1;
    for (at = sorted; at < limit; at++) all_bytes += (double)(*at)->bytes;
    float kept = (float)(1 / (1 + 0.7 * traffic.all_bytes / all_bytes /
                                      HALF_LIFE_PASSES)); /* about 2^-x, without libm */
    for (at = sorted; at < limit; at++) (*at)->heat *= kept;
    LOCK(&mutex);
    if (block_count) lowest = sorted[0]->address, highest = limit[-1]->address + limit[-1]->bytes;
    free(sorted), free(taken);
    return traffic;
}
