/* Estimates how often kernels go through each block's bytes.
 *
 * Any word of a launch's arguments that points into a block is taken for the start of an array. That array
 * has a few bytes for each of the launch's threads, and ends where another begins. A wrong guess costs only
 * speed. */
#include <stdlib.h>
#include <string.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"

#define SLOT_BITS 15
#define SLOTS (1 << SLOT_BITS)
#define NEAR_BYTES (MIB / 4) /* pointers this close are taken for views of one array */
#define LEAST_TABLE_ARRAYS 32
#define LEAST_BYTES_A_THREAD 8
#define SIGNATURE_BITS 12
#define MOST_PARAMETERS 255

/* A kernel that works in tiles, as a matrix product does, reads its arrays several times. Its number of
 * threads says nothing of their size. */
#define TILED_SHARED_BYTES (16 << 10)
#define TILED_PASSES 3

/* Heat halves with the traffic and not with time, so that the length of a step does not matter. */
#define HALF_LIFE_PASSES 64 /* through all of the process's memory */

enum { EXTRA_END, EXTRA_BUFFER, EXTRA_BUFFER_SIZE };

atomic_bool heat_is_sampling;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
/* A pool gives one address to arrays of several sizes in turn, so each size has an entry. */
static struct use {
    word key; /* the address, plus the size's logarithm */
    uint64_t least_bytes;
    uint32_t count, passes;
    uint32_t launch; /* the latest, which counts only once */
} *uses;
static size_t use_count;
static struct {
    word function;
    uint32_t number, passes, arrays;
    bool has_leftovers;
    uint64_t least_bytes; /* 0 if unknown */
} launch;
static word lowest, highest; /* of the blocks' addresses */

static size_t hash(word value, int bits) { return value * 0x9e3779b97f4a7c15ull >> (64 - bits); }

static word address_of(word key) { return key - key % NEAR_BYTES; }

static struct use *entry_for(word key) {
    size_t slot = hash(key, SLOT_BITS);
    while (uses[slot].key && uses[slot].key != key) slot = (slot + 1) % SLOTS;
    use_count += !uses[slot].key;
    uses[slot].key = key;
    return &uses[slot];
}

static void note_words(const void *words, size_t bytes) {
    for (size_t offset = 0; uses && use_count < SLOTS / 2 && offset + sizeof(word) <= bytes;
         offset += sizeof(word)) {
        word pointer;
        memcpy(&pointer, (const char *)words + offset, sizeof pointer);
        if (pointer < lowest || pointer >= highest) continue;
        struct use *latest = entry_for(address_of(pointer)); /* it only keeps the size last seen there */
        if (latest->launch == launch.number) continue;
        bool is_leftover = launch.has_leftovers && latest->launch == launch.number - 1;
        latest->launch = launch.number, launch.arrays++;
        if (is_leftover) continue;
        if (launch.least_bytes) latest->least_bytes = launch.least_bytes;
        struct use *use = entry_for(latest->key + 64 - (word)__builtin_clzll(latest->least_bytes | 1));
        use->least_bytes = latest->least_bytes;
        use->count++, use->passes += launch.passes;
    }
}

/* A kernel that takes a table of arrays, as an optimiser's does, is launched with only a part of it filled
 * anew. */
static void begin_launch(word function, uint32_t passes, uint64_t least_bytes) {
    launch.has_leftovers = function == launch.function && launch.arrays >= LEAST_TABLE_ARRAYS;
    launch.function = function, launch.passes = passes, launch.least_bytes = least_bytes;
    launch.number++, launch.arrays = 0;
}

/* A handle is a function's or a kernel's, and only an error, which is slow, tells that or ends the list. So
 * both are remembered, but only as hints: the handle may have been given to another function since. */
static void note_parameters(word function, void **parameters) {
    static struct signature {
        word function;
        bool is_kernel;
        uint8_t count;
    } signatures[1 << SIGNATURE_BITS];
    struct signature *signature = &signatures[hash(function, SIGNATURE_BITS)];
    size_t offset, bytes;
    if (signature->function != function)
        *signature = (struct signature){
            function, driver.cuFuncGetParamInfo(function, 0, &offset, &bytes) != 0, MOST_PARAMETERS};
    for (uint8_t index = 0; index < signature->count; index++) {
        if ((signature->is_kernel ? driver.cuKernelGetParamInfo : driver.cuFuncGetParamInfo)(function, index,
                                                                                             &offset, &bytes))
            signature->count = index;
        else note_words(parameters[index], bytes);
    }
}

static void note_packed_parameters(void **extra) {
    const void *buffer = NULL;
    const size_t *bytes = NULL;
    for (; (word)extra[0] == EXTRA_BUFFER || (word)extra[0] == EXTRA_BUFFER_SIZE; extra += 2) {
        if ((word)extra[0] == EXTRA_BUFFER) buffer = extra[1];
        else bytes = extra[1];
    }
    if (buffer && bytes) note_words(buffer, *bytes);
}

/* Call it only after the launch has succeeded, which shows that the arguments can be read. */
void heat_note_launch(word function, const struct launch_shape *shape, void **parameters, void **extra) {
    uint64_t least_bytes = LEAST_BYTES_A_THREAD;
    for (int axis = 0; axis < 3; axis++) least_bytes *= (uint64_t)shape->grid[axis] * shape->block[axis];
    LOCK(&mutex);
    if (shape->shared_bytes >= TILED_SHARED_BYTES) begin_launch(function, TILED_PASSES, 0);
    else begin_launch(function, 1, least_bytes);
    if (parameters) note_parameters(function, parameters);
    else if (extra) note_packed_parameters(extra);
}

void heat_note_copy(word to, word from) {
    if (!process_is_attached()) return;
    LOCK(&mutex);
    begin_launch(0, 1, 0);
    note_words((word[]){to, from}, 2 * sizeof(word));
}

static int order(word left, word right) { return (left > right) - (left < right); }

static int by_use_address(const void *left, const void *right) {
    return order(((const struct use *)left)->key, ((const struct use *)right)->key);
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
        if (taken[slot].count) taken[(*count)++] = taken[slot];
    if (taken) qsort(taken, *count, sizeof *taken, by_use_address);
    return taken;
}

/* Returns where the first of these arrays ends: at the first of the others that leaves it its size. */
static word end_of(const struct use *first, size_t count) {
    word start = address_of(first->key);
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (address_of(first[middle].key) - start < (first->least_bytes ? first->least_bytes : 1))
            low = middle + 1;
        else high = middle;
    }
    word end = low < count ? address_of(first[low].key) : UINTPTR_MAX;
    const struct range *range = range_at(start);
    bool is_bounded = range && range->kind == RANGE_PLAIN && end > range->start + range->padded_bytes;
    return is_bounded ? range->start + range->padded_bytes : end;
}

/* Heats the blocks from `first` on that lie under one array. */
static void spread(struct use use, word end, struct block **first, struct block **limit,
                   struct traffic *traffic) {
    word at = address_of(use.key);
    for (struct block **each = first; each < limit && (*each)->address <= at && at < end; each++) {
        struct block *block = *each;
        word stop = block->address + block->bytes < end ? block->address + block->bytes : end;
        double bytes = (double)(stop - at);
        block->heat += (float)(use.passes * bytes / (double)block->bytes);
        traffic->all_bytes += use.count * bytes;
        if (block->place == IN_HOST) traffic->host_bytes += use.count * bytes;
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
        while (at < limit && (*at)->address + (*at)->bytes <= taken[index].key) at++;
        spread(taken[index], end_of(&taken[index], count - index), at, limit, &traffic);
    }
    double all_bytes = 1;
    for (at = sorted; at < limit; at++) all_bytes += (double)(*at)->bytes;
    float kept = (float)(1 / (1 + 0.7 * traffic.all_bytes / all_bytes /
                                      HALF_LIFE_PASSES)); /* about 2^-x, without libm */
    for (at = sorted; at < limit; at++) (*at)->heat *= kept;
    LOCK(&mutex);
    for (at = sorted; at < limit && !(*at)->address;) at++; /* not mapped yet */
    if (at < limit) lowest = (*at)->address, highest = limit[-1]->address + limit[-1]->bytes;
    free(sorted), free(taken);
    return traffic;
}
