/* One thread's question to the governor, and what it does when no governor answers. */
#include <string.h>

#include "shim.h"

#define SILENCE (2 * SECOND)    /* a governor that has not looked at us for this long is gone */
#define PATIENCE (600 * SECOND) /* without one, nobody would notice a deadlock */

static cell questions;
static cell silent_since_ns;

static struct request *take_slot(void) {
    for (int slot = 0; slot < MAX_REQUESTS; slot++)
        if (!atomic_exchange(&shared_page->requests[slot].taken, 1)) return &shared_page->requests[slot];
    return NULL;
}

static uint64_t publish(struct pending *pending, enum request_kind kind, const struct need *need) {
    if (!pending->request && !(pending->request = take_slot())) return 0;
    struct request *request = pending->request;
    request->kind = kind;
    request->gpu = (uint64_t)need->gpu;
    request->bytes = need->bytes;
    request->since_ns = pending->since_ns;
    request->alive_ns = now_ns();
    memcpy(request->where, pending->where, WHERE_SIZE);
    return request->question = ++questions;
}

/* With no governor: retry now and then, unless the request could not fit on an empty GPU. */
static enum verdict decide_alone(const struct pending *pending, const struct need *need) {
    const struct gpu *gpu = &shared_page->gpus[need->gpu];
    uint64_t ceiling = gpu->ceiling_bytes ? gpu->ceiling_bytes : process_gpu_total(need->gpu);
    if (gpu->bytes + need->bytes >= ceiling) return VERDICT_FAIL;
    uint64_t from = pending->since_ns > shared_page->heard_ns ? pending->since_ns : shared_page->heard_ns;
    if (now_ns() - from < PATIENCE) return VERDICT_GO;
    report_write("elbowroom: gave up waiting for GPU memory: the governor has been gone for ten minutes.\n");
    return VERDICT_FAIL;
}

static void print_notice(void) {
    if (!atomic_exchange(&shared_page->has_notice, 0)) return;
    char text[NOTICE_SIZE] = "";
    memcpy(text, shared_page->notice, NOTICE_SIZE - 1);
    report_write(text);
}

static enum verdict await_answer(struct pending *pending, enum request_kind kind, const struct need *need) {
    uint64_t question = publish(pending, kind, need), asked_ns = now_ns();
    bool delivered = question && process_ring_governor();
    for (bool slept = false;; slept = true) {
        uint32_t bell = shared_page->bell;
        uint64_t answer = question ? pending->request->answer : 0, heard_ns = shared_page->heard_ns,
                 now = now_ns();
        print_notice();
        if (question && answer >> 2 == question) return (enum verdict)(answer & 3);
        if (interrupt_since(pending->since_ns)) return kind == REQUEST_FAILED ? VERDICT_FAIL : VERDICT_GO;

        bool heard = now < heard_ns + SILENCE;
        bool expected = delivered && now < asked_ns + SILENCE && silent_since_ns <= heard_ns;
        if (!question || !(heard || expected)) {
            if (delivered && !heard) silent_since_ns = now; /* it is stopped: do not wait for it again */
            if (kind != REQUEST_FAILED) return VERDICT_GO;
            /* A standalone process that no governor has taken up has nobody to wait for. */
            if (process_is_standalone() && heard_ns < pending->since_ns) return VERDICT_FAIL;
            if (slept) return decide_alone(pending, need);
        }
        if (question) pending->request->alive_ns = now;
        if (question && now > heard_ns + 10 * POLL && slept) delivered |= process_ring_governor();
        process_sleep(bell, POLL);
    }
}

static void begin(struct pending *pending) {
    if (pending->since_ns) return;
    pending->since_ns = now_ns();
    interrupt_watch();
}

enum verdict request_await(struct pending *pending, enum request_kind kind, const struct need *need) {
    begin(pending);
    return await_answer(pending, kind, need);
}

/* One turn of a call's wait at the gate. The answer is a refusal or none: room shows as an open gate. */
enum verdict request_knock(struct pending *pending, int gpu) {
    begin(pending);
    enum request_kind kind = interrupt_since(pending->since_ns) ? REQUEST_URGENT : REQUEST_RETURN;
    uint64_t now = now_ns(), heard_ns = shared_page->heard_ns;
    if (!pending->request || pending->request->kind != kind) {
        if (publish(pending, kind, &(struct need){.gpu = gpu})) process_ring_governor();
    }
    print_notice();
    if (kind == REQUEST_URGENT && (!pending->request || now > heard_ns + SILENCE)) return VERDICT_FAIL;
    if (!pending->request) return VERDICT_NONE;
    pending->request->alive_ns = now;
    uint64_t answer = pending->request->answer;
    return answer >> 2 == pending->request->question ? (enum verdict)(answer & 3) : VERDICT_NONE;
}

void request_withdraw(struct pending *pending) {
    if (pending->request) {
        pending->request->question = 0;
        pending->request->taken = 0;
    }
    if (pending->since_ns) interrupt_unwatch();
    *pending = (struct pending){0};
}
