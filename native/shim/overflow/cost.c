/* Estimates the share of its time that a process spends on its overflow, and tells the user. */
#include <stdio.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "record/record.h"

#define MEAN_OVER (3 * SECOND)
#define LEAST_TIMED_BYTES (64 * MIB)
#define NEWS_PERCENT 25
#define NEWS_INTERVAL (300 * SECOND)

static double link_bytes_per_ns; /* the fastest copy to the GPU so far */
static double mean_bytes_per_ns; /* that kernels take from host RAM, or put there */
static struct {
    uint64_t at_ns, bytes, percent;
} told;

void cost_note_link(uint64_t bytes, uint64_t took_ns) {
    double speed = (double)bytes / (double)took_ns;
    if (bytes >= LEAST_TIMED_BYTES && speed > link_bytes_per_ns) link_bytes_per_ns = speed;
}

void cost_note_traffic(double host_bytes, uint64_t elapsed_ns) {
    mean_bytes_per_ns = (mean_bytes_per_ns * MEAN_OVER + host_bytes) / (double)(MEAN_OVER + elapsed_ns);
    double share = mean_bytes_per_ns / (link_bytes_per_ns ? link_bytes_per_ns : 25); /* as on PCIe 4 */
    shared_page->gpus[movable_gpu].overflow_cost = share < 0.95 ? (uint64_t)(share * 20 + 0.5) * 5 : 95;
}

/* Speaks when the placement has first settled, and then only of a large change. */
void cost_announce(void) {
    const struct page_gpu *gpu = &shared_page->gpus[movable_gpu];
    uint64_t bytes = gpu->overflow_bytes, percent = gpu->overflow_cost;
    bool is_news = bytes > 2 * told.bytes || percent >= told.percent + NEWS_PERCENT ||
                   percent + NEWS_PERCENT <= told.percent;
    if (!bytes || !is_news || (told.at_ns && now_ns() < told.at_ns + NEWS_INTERVAL)) return;
    told.at_ns = now_ns(), told.bytes = bytes, told.percent = percent;
    char line[256];
    snprintf(
        line, sizeof line,
        "elbowroom: %s of this process's %s of GPU memory is in host RAM. Reaching it takes an estimated "
        "%d%% of the time.\n",
        format_size(bytes).text, format_size(gpu->bytes).text, (int)percent);
    cell_say(line);
}

void cost_announce_end(void) {
    if (told.bytes) cell_say("elbowroom: all of this process's GPU memory is on the GPU again.\n");
    told.bytes = shared_page->gpus[movable_gpu].overflow_cost = 0;
    mean_bytes_per_ns = 0;
}
