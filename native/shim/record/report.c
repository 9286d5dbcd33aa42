/* Tells the user of a rescue, or of a failure, once for each call site.
 *
 * It writes from the failing thread, so its line comes before the library's own message or abort. */
#include <stdio.h>
#include <string.h>

#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "record/record.h"

#define MOST_SITES 256

static atomic_u64 sites[MOST_SITES];

EXPORT uint64_t elbowroom_rescues(void) { return shared_page ? shared_page->rescues : 0; }

static bool is_new(const struct rescue *rescue, bool rescued) {
    uint64_t seed = rescue->where[0] ? HASH_SEED : rescue->caller.site;
    uint64_t key =
        hash_text(hash_text(hash_text(seed, rescue->where), rescue->caller.library), rescued ? "+" : "-") | 1;
    for (int index = 0; index < MOST_SITES; index++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&sites[index], &found, key)) return true;
        if (found == key) return false;
    }
    return false;
}

/* Formats a size, with integers only, so that the program's locale cannot change it. */
struct size format_size(uint64_t bytes) {
    struct size size;
    unsigned long long mib = (bytes >> 20) + (bytes >> 19 & 1), tenths = (mib * 10 + 512) >> 10;
    if (mib >= 1024) snprintf(size.text, sizeof size.text, "%llu.%llu GiB", tenths / 10, tenths % 10);
    else if (bytes >> 20 || !bytes) snprintf(size.text, sizeof size.text, "%llu MiB", mib);
    else snprintf(size.text, sizeof size.text, "%llu bytes", (unsigned long long)bytes);
    return size;
}

static void note_rescue(const struct rescue *rescue) {
    uint64_t number = ++shared_page->rescues;
    struct rescue_note *note = &shared_page->rescue_notes[number % RESCUE_NOTES];
    note->number = 0;
    note->bytes = rescue->reclaimed_bytes + rescue->moved_bytes;
    snprintf(note->library, sizeof note->library, "%s", rescue->caller.library);
    memcpy(note->where, rescue->where, WHERE_SIZE);
    note->number = number;
}

/* Says where the process's memory is. */
static void describe_holding(int gpu, char *text, size_t size) {
    uint64_t bytes = shared_page->gpus[gpu].bytes, host_bytes = shared_page->gpus[gpu].overflow_bytes;
    uint64_t limit = fallback_limit(gpu);
    char host[104] = "";
    if (limit)
        snprintf(host, sizeof host, ", and %s of its --overflow limit of %s", format_size(host_bytes).text,
                 format_size(limit).text);
    else if (host_bytes) snprintf(host, sizeof host, ", and %s of host RAM", format_size(host_bytes).text);
    snprintf(text, size, "%s of the GPU's %s%s",
             format_size(bytes > host_bytes ? bytes - host_bytes : 0).text,
             format_size(process_gpu_total(gpu)).text, host);
}

void report(const struct rescue *rescue, const struct need *need, bool rescued) {
    static const char *const obstacles[] = {
        [OBSTACLE_NONE] = "",
        [OBSTACLE_CAPTURE] = " No cache can be emptied during a graph capture: empty them before it.",
        [OBSTACLE_GIL] =
            " It holds the GIL while other threads run, so caches could not be emptied: try again.",
        [OBSTACLE_TIMEOUT] = " Emptying the caches took too long: a lock that this call holds may be needed.",
    };
    if (rescued) note_rescue(rescue);
    if (!is_new(rescue, rescued)) return;
    char effort[64] = "nothing could be reclaimed", called_by[32] = "", holding[160], outcome[352], line[640];
    describe_holding(need->gpu, holding, sizeof holding);
    if (rescue->caller.called_by)
        snprintf(called_by, sizeof called_by, ", called by %s,", rescue->caller.called_by);
    struct size reclaimed = format_size(rescue->reclaimed_bytes);
    if (rescue->reclaimed_bytes)
        snprintf(effort, sizeof effort, "reclaiming %s did not help", reclaimed.text);
    if (rescued && rescue->moved_bytes)
        snprintf(outcome, sizeof outcome,
                 "was rescued by moving %s of this process's memory to host RAM, which is slower. It moves "
                 "back when there is room.",
                 format_size(rescue->moved_bytes).text);
    else if (rescued) snprintf(outcome, sizeof outcome, "was rescued by reclaiming %s.", reclaimed.text);
    else
        snprintf(outcome, sizeof outcome, "%s. This process holds %s.%s", effort, holding,
                 obstacles[rescue->obstacle]);
    snprintf(line, sizeof line, "elbowroom: %s%s%s%s ran out of GPU memory%s%s, and %s\n", rescue->where,
             rescue->where[0] ? ": " : "", rescue->caller.library, called_by,
             need->bytes ? " asking for " : "", need->bytes ? format_size(need->bytes).text : "", outcome);
    cell_say(line);
}
