/* Parking and restoring, with the scenario giving the governor's orders. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stage.h"

enum { NOT_INITIALIZED_HERE = 3, CONTEXT_IS_DESTROYED = 709 };

static enum residency order_until(bool park, uint64_t until_ns) {
    shared_page->order_until_ns = until_ns;
    shared_page->order = (shared_page->order | 1) + 1 + park;
    wake_process();
    AWAIT(shared_page->order_done == shared_page->order);
    return shared_page->residency;
}

static enum residency order(bool park) { return order_until(park, UINT64_MAX); }

static void begin_parked(void) {
    begin();
    allocate(100 * MIB);
    governor_arrive();
    EQUAL(order(true), RESIDENCY_PARKED);
}

static int synchronize(handle unused) { return (void)unused, cu.CtxSynchronize(); }

static int measure(handle unused) { return (void)unused, (int)(free_bytes() / MIB); }

SCENARIO(a_call_waits_at_the_barrier_and_keeps_its_arguments) {
    begin_parked();
    struct background call;
    background_start(&call, measure, 0);
    EQUAL(next_request()->kind, REQUEST_RESTORE);
    CHECK(!call.done);
    EQUAL(order(false), RESIDENCY_RESIDENT);
    EQUAL(background_finish(&call), 1024 - 16 - 100);
    EQUAL(counted(), 100 * MIB);
}

SCENARIO(a_stale_order_is_void) {
    begin_parked();
    EQUAL(order_until(false, 1), RESIDENCY_PARKED);
    EQUAL(order(false), RESIDENCY_RESIDENT);
    EQUAL(order_until(true, 1), RESIDENCY_RESIDENT);
    SUCCEEDS(synchronize(0));
}

SCENARIO(managed_memory_rules_parking_out_before_the_driver_is_asked) {
    begin();
    handle address;
    SUCCEEDS(cu.MemAllocManaged(&address, MIB, 1));
    EQUAL(order(true), RESIDENCY_RESIDENT);
    EQUAL(shared_page->park_blockers, BLOCKER_MANAGED);
}

SCENARIO(a_capture_rules_parking_out_while_it_lasts) {
    begin();
    handle stream, graph;
    SUCCEEDS(cu.StreamCreate(&stream, 0));
    SUCCEEDS(cu.StreamBeginCapture(stream, 2));
    EQUAL(order(true), RESIDENCY_RESIDENT);
    SUCCEEDS(cu.StreamEndCapture(stream, &graph));
    EQUAL(order(true), RESIDENCY_PARKED);
}

SCENARIO(a_stream_made_by_nccl_rules_parking_out) {
    begin();
    handle stream;
    SUCCEEDS(cu.StreamCreate(&stream, 0));
    EQUAL(shared_page->park_blockers, 0);
    SUCCEEDS(from_nccl(cu.StreamCreate, &stream));
    EQUAL(shared_page->park_blockers, BLOCKER_NCCL);
}

SCENARIO(a_checkpoint_that_the_driver_refuses_is_undone_and_not_tried_again) {
    inject("cuCheckpointProcessCheckpoint:1:801");
    begin();
    EQUAL(order(true), RESIDENCY_RESIDENT);
    SUCCEEDS(synchronize(0));
    EQUAL(order(true), RESIDENCY_RESIDENT);
    EQUAL(shared_page->park_blockers, BLOCKER_REFUSED);
}

SCENARIO(a_lock_that_times_out_may_be_tried_again) {
    inject("cuCheckpointProcessLock:1:600");
    begin();
    EQUAL(order(true), RESIDENCY_RESIDENT);
    EQUAL(order(true), RESIDENCY_PARKED);
}

SCENARIO(after_a_failed_restore_calls_fail_rather_than_hang) {
    inject("cuCheckpointProcessRestore:1");
    begin_parked();
    int saved = dup(STDERR_FILENO), line[2];
    char text[512] = "";
    SUCCEEDS(pipe(line));
    dup2(line[1], STDERR_FILENO);
    enum residency residency = order(false);
    dup2(saved, STDERR_FILENO);
    EQUAL(residency, RESIDENCY_RESTORE_FAILED);
    CHECK(read(line[0], text, sizeof text - 1) > 0 && strstr(text, "took its room"));
    EQUAL(synchronize(0), CONTEXT_IS_DESTROYED);
    EQUAL(try_allocate(MIB), CONTEXT_IS_DESTROYED);
}

SCENARIO(a_child_of_a_parked_process_is_refused_rather_than_held) {
    begin_parked();
    pid_t child = fork();
    if (!child) _exit(synchronize(0) != NOT_INITIALIZED_HERE);
    expect_clean_exit(child);
}

static void tidy_up(void) { _exit(synchronize(0) != 4); }

SCENARIO(a_parked_process_exits_without_coming_back) {
    atexit(tidy_up);
    begin_parked();
}
