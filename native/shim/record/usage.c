/* Writes what fills this process's GPU memory to the flight record, as a note that _flight/usage.py reads.
 *
 * Each sample has its age, so the live ones alone show a leak and its rate. At a shortage the failing thread
 * writes the note itself, before the exception unwinds and frees the evidence. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "record/record.h"
#include "trace/trace.h"

#define MOST_LINES 12
#define MOST_THREADS 256
#define MOST_CALLERS 16
#define BIRTHS 64
#define COMPARE(left, right) (((left) > (right)) - ((left) < (right)))

/* A run of samples that have the same site, or the same thread. */
struct group {
    const struct sample *first, *end;
    uint64_t bytes;
};

static int by_site(const void *one, const void *other) {
    const struct sample *left = one, *right = other;
    if (left->site != right->site) return COMPARE((word)left->site, (word)right->site);
    return COMPARE(left->clock_bytes, right->clock_bytes);
}

static int by_thread(const void *one, const void *other) {
    return COMPARE(((const struct sample *)one)->thread, ((const struct sample *)other)->thread);
}

static int by_size(const void *one, const void *other) {
    return COMPARE(((const struct group *)other)->bytes, ((const struct group *)one)->bytes);
}

/* Sorts the samples into groups, the largest first, and returns how many there are. */
static size_t group(struct sample samples[], size_t count, bool is_by_site, struct group groups[]) {
    qsort(samples, count, sizeof *samples, is_by_site ? by_site : by_thread);
    size_t found = 0;
    for (struct sample *each = samples; each < samples + count; each++) {
        if (!found || (is_by_site ? each->site != each[-1].site : each->thread != each[-1].thread))
            groups[found++] = (struct group){.first = each};
        groups[found - 1].end = each + 1;
        groups[found - 1].bytes += each->bytes;
    }
    qsort(groups, found, sizeof *groups, by_size);
    return found;
}

static void write_line(FILE *file, const struct group *line, const struct history *history) {
    const struct site *site = line->first->site;
    fprintf(file, "{\"file\":\"%s\",\"function\":\"%s\",\"line\":%d,\"cell\":%u,\"births\":[",
            site->path ? site->path : "", site->path ? site->function : "", site->line, site->cell);
    uint64_t now = now_ns(), sum_bytes = 0, told_bytes = 0, graph_bytes = 0;
    int64_t latest[2] = {-1, -1};
    int rounds[2] = {0};
    for (const struct sample *each = line->first; each < line->end; each++) {
        rounds[each->is_in_pass] += each->round != latest[each->is_in_pass];
        latest[each->is_in_pass] = each->round;
        if (each->is_in_pass && each->round == history->pass) graph_bytes += each->bytes;
        sum_bytes += each->bytes;
        if (each != line->first && each + 1 != line->end && sum_bytes - told_bytes < line->bytes / BIRTHS)
            continue;
        fprintf(file, "%s[%" PRIu64 ",%" PRIu64 ",%" PRIu64 "]", each == line->first ? "" : ",",
                sum_bytes - told_bytes, history->clock_bytes - each->clock_bytes,
                (now - each->born_ns) / 1000);
        told_bytes = sum_bytes;
    }
    fprintf(file, "],\"blocks\":%td,\"visits\":%d,\"passes\":%d,\"graph_bytes\":%" PRIu64 "}",
            line->end - line->first, rounds[false], rounds[true], graph_bytes);
}

static void write_samples(FILE *file, int gpu) {
    size_t count;
    struct history history;
    struct sample *samples = samples_copy(gpu, &count, &history);
    struct group *groups = samples ? malloc((count + 1) * sizeof *groups) : NULL;
    fprintf(file, ",\"since_peak_bytes\":%" PRIu64, history.clock_bytes - history.peak_clock_bytes);
    fprintf(file, ",\"traced_bytes\":%" PRIu64 ",\"usual_bytes\":%" PRIu64 ",\"lines\":[", history.live_bytes,
            history.usual_bytes);
    size_t found = groups ? group(samples, count, true, groups) : 0;
    for (size_t index = 0; index < found && index < MOST_LINES; index++) {
        if (index) fputc(',', file);
        write_line(file, &groups[index], &history);
    }
    fputs("],\"threads_bytes\":[", file);
    found = groups ? group(samples, count, false, groups) : 0;
    uint64_t own_bytes = 0, main_bytes = 0;
    for (size_t index = 0, alive = 0; index < found && index < MOST_THREADS; index++) {
        int thread = groups[index].first->thread;
        if (syscall(SYS_tgkill, getpid(), thread, 0) == 0)
            fprintf(file, "%s%" PRIu64, alive++ ? "," : "", groups[index].bytes);
        if (thread == syscall(SYS_gettid)) own_bytes = groups[index].bytes;
        else if (thread == getpid()) main_bytes = groups[index].bytes;
    }
    fprintf(file, "],\"own_and_main_bytes\":[%" PRIu64 ",%" PRIu64 "]", own_bytes, main_bytes);
    free(groups);
    free(samples);
}

static void write_callers(FILE *file) {
    struct python_line places[MOST_CALLERS];
    char function[JSON_SIZE(NAME_LETTERS)];
    fputs(",\"callers\":[", file);
    for (int index = 0, count = frames_of_user(places, MOST_CALLERS); index < count; index++) {
        frames_function(&places[index], function);
        fprintf(file, "%s\"%s\"", index ? "," : "", function);
    }
    fputc(']', file);
}

static void write_gpu(FILE *file, int index, const char *pools) {
    const struct page_gpu *gpu = &shared_page->gpus[index];
    struct pool_size torch = trace_torch_pool(index);
    fputs("{\"uuid\":\"", file);
    for (size_t each = 0; each < sizeof gpu->uuid; each++) fprintf(file, "%02x", gpu->uuid[each]);
    fprintf(file,
            "\",\"bytes\":%" PRIu64 ",\"swapped_bytes\":%" PRIu64 ",\"overflow_bytes\":%" PRIu64
            ",\"pools\":{%s},\"reported_torch\":[%" PRIu64 ",%" PRIu64 "],\"latest_pool\":\"%s\"",
            gpu->bytes, gpu->swapped_bytes, gpu->overflow_bytes, pools, torch.live_bytes,
            torch.reserved_bytes, trace_latest_pool());
    fprintf(file, ",\"growing_bytes\":%" PRIu64, torch.growing_bytes);
    fprintf(file, ",\"overflow_limit_bytes\":%" PRIu64, fallback_limit(index));
    if (sampler.is_on) write_samples(file, index);
    write_callers(file);
    fputs("}\n", file);
}

void usage_note(const char *kind, int first_gpu, int count, const struct helper_reply replies[]) {
    int descriptor = flight_begin_note(kind, NULL, 0);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (!file && descriptor >= 0) close(descriptor);
    if (!file) return;
    for (int index = 0; index < count; index++)
        if (shared_page->gpus[first_gpu + index].known)
            write_gpu(file, first_gpu + index, replies[index].pools);
    fputs("end\n", file);
    fclose(file);
}
