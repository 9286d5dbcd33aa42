/* Keeps a sample of the live allocations, each with the line that made it.
 *
 * One of at least `threshold_bytes` is always taken. A smaller one is taken with a chance in proportion to
 * its size, and stands for the threshold, so sums are unbiased. The threshold rises for as long as sampling
 * takes more than its share of the time. */
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "trace/trace.h"

#define BUCKET_BITS 13
#define WAYS 8
#define SLOTS (WAYS << BUCKET_BITS)
#define SITES 8192
#define MOST_PROBES 32
#define MOST_PENDING 4096
#define LEAST_THRESHOLD (64 << 10)
#define MOST_THRESHOLD (512 * MIB)
#define SAMPLES_OF_ALL 4096 /* if everything that the process holds were small */
#define TIME_SHARE 1024     /* sampling gets one part in this many */
#define DOUBLING_NS 500000  /* each such debt doubles the threshold */
#define MOST_COST_NS 20000  /* beyond this, the thread was preempted */
#define DIRECT_DEPTH 1      /* a call with no more frames of a library beneath it allocates about once */

struct sampler sampler;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static word addresses[SLOTS];
static struct sample samples[SLOTS];
static struct site sites[SITES], no_site;
static struct history histories[MAX_GPUS];
static uint32_t pass;
static uint64_t debt_ns, settled_ns, held_bytes;
static int pending[MOST_PENDING], pending_count; /* the slots of a backward pass's, which have no line yet */

static void turn_off(void) { sampler.is_on = false; }

void samples_start(void) {
    sampler.threshold_bytes = LEAST_THRESHOLD;
    const char *off = getenv("ELBOWROOM_NO_TRACING");
    /* A forked child may have been copied with the lock held. */
    if (!(off && *off && strcmp(off, "0")) && !pthread_atfork(NULL, NULL, turn_off)) sampler.is_on = true;
}

static void settle(uint64_t now, uint64_t cost_ns) {
    uint64_t earned_ns = now > settled_ns ? (now - settled_ns) / TIME_SHARE : 0;
    settled_ns += earned_ns * TIME_SHARE;
    debt_ns =
        (debt_ns > earned_ns ? debt_ns - earned_ns : 0) + (cost_ns < MOST_COST_NS ? cost_ns : MOST_COST_NS);
    uint64_t least =
        held_bytes / SAMPLES_OF_ALL > LEAST_THRESHOLD ? held_bytes / SAMPLES_OF_ALL : LEAST_THRESHOLD;
    if (debt_ns > 14 * DOUBLING_NS) debt_ns = 14 * DOUBLING_NS; /* enough to reach the most */
    uint64_t threshold = least << debt_ns / DOUBLING_NS;
    sampler.threshold_bytes = threshold < MOST_THRESHOLD ? threshold : MOST_THRESHOLD;
}

/* Lets the threshold fall while nothing is sampled. */
void samples_tick(void) {
    LOCK(&lock);
    settle(now_ns(), 0);
}

/* Returns the slot in the address's bucket that holds `wanted`, or -1. */
static int find(word address, word wanted) {
    int first = (int)(address * GOLDEN_RATIO >> (64 - BUCKET_BITS)) * WAYS;
    for (int slot = first; slot < first + WAYS; slot++)
        if (addresses[slot] == wanted) return slot;
    return -1;
}

static void take_out(word address) {
    int slot = find(address, address);
    if (slot < 0 || !address) return;
    histories[samples[slot].gpu].live_bytes -= samples[slot].bytes;
    addresses[slot] = 0;
    --*samples_mark(address);
}

void samples_forget(word address) {
    if (!sampler.is_on) return;
    LOCK(&lock);
    take_out(address);
}

static struct site *site_of(const struct python_line *place) {
    char path[JSON_SIZE(PATH_LETTERS)], function[JSON_SIZE(NAME_LETTERS)];
    frames_path(place, path);
    uint64_t key = (hash_text(HASH_SEED, path) + (uint64_t)place->line) * GOLDEN_RATIO | 1;
    for (int probe = 0; probe < MOST_PROBES; probe++) {
        struct site *site = &sites[((key >> 32) + (uint64_t)probe) % SITES];
        if (site->key == key) return site;
        if (site->key) continue;
        frames_function(place, function);
        *site = (struct site){.path = strdup(path), .function = strdup(function), .line = place->line};
        site->key = site->path && site->function ? key : 0;
        return site->key ? site : &no_site;
    }
    return &no_site;
}

/* Returns the calling thread's site, and counts a visit to it unless this may be the same call as before. */
static struct site *visit(void) {
    static _Thread_local struct python_line latest;
    struct python_line place = {0};
    struct site *site = frames_of_user(&place, 1) ? site_of(&place) : &no_site;
    site->visits +=
        place.depth <= DIRECT_DEPTH || place.code != latest.code || place.instruction != latest.instruction;
    latest = place;
    return site;
}

static void note_in_history(struct history *history, uint64_t bytes) {
    history->clock_bytes += bytes;
    history->live_bytes += bytes;
    if (history->live_bytes > history->peak_bytes + history->peak_bytes / 16) {
        history->peak_bytes = history->live_bytes;
        history->peak_clock_bytes = history->clock_bytes;
    } else if (history->clock_bytes - history->peak_clock_bytes > 2 * history->peak_bytes) {
        history->usual_bytes = history->peak_bytes;
    }
}

void samples_add(word address, uint64_t bytes, int gpu, enum origin origin) {
    static _Thread_local int thread;
    if (!thread) thread = (int)syscall(SYS_gettid);
    uint64_t began_ns = now_ns();
    LOCK(&lock);
    take_out(address); /* the block from the driver, with which a pool has served this */
    int slot = find(address, 0);
    if (slot < 0 || !address) return;
    struct site *site = visit();
    note_in_history(&histories[gpu], bytes);
    samples[slot] = (struct sample){.bytes = bytes,
                                    .clock_bytes = histories[gpu].clock_bytes,
                                    .born_ns = began_ns,
                                    .site = site,
                                    .round = origin == ORIGIN_PLAIN ? site->visits : pass,
                                    .thread = origin == ORIGIN_BACKWARD ? 0 : thread,
                                    .gpu = (uint8_t)gpu,
                                    .is_in_pass = origin != ORIGIN_PLAIN};
    addresses[slot] = address;
    ++*samples_mark(address);
    if (origin == ORIGIN_BACKWARD && site == &no_site && pending_count < MOST_PENDING)
        pending[pending_count++] = slot;
    held_bytes = shared_page->gpus[gpu].bytes;
    uint64_t now = now_ns();
    settle(now, now - began_ns);
}

/* Gives what the backward pass has left to the line of the calling thread, which has waited for it. */
void samples_end_backward(void) {
    LOCK(&lock);
    struct site *site = pending_count ? visit() : NULL;
    while (pending_count) {
        struct sample *sample = &samples[pending[--pending_count]];
        if (!sample->thread && sample->site == &no_site) sample->site = site;
    }
    pass++;
}

void samples_name_cells(unsigned (*number_of)(const char *path)) {
    if (!sampler.is_on) return;
    LOCK(&lock);
    for (struct site *site = sites; site < sites + SITES; site++)
        if (site->key && !site->cell) site->cell = number_of(site->path);
}

/* The interpreter is about to free the frames of threads that may be reading them. */
void samples_stop_reading_frames(void) {
    LOCK(&lock);
    frames_stop();
}

struct sample *samples_copy(int gpu, size_t *count, struct history *history) {
    struct sample *copy = malloc(sizeof samples);
    LOCK(&lock);
    *count = 0;
    for (int slot = 0; copy && slot < SLOTS; slot++)
        if (addresses[slot] && samples[slot].gpu == gpu) copy[(*count)++] = samples[slot];
    *history = histories[gpu];
    history->pass = pass;
    return copy;
}
