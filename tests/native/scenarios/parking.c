/* Parking and restoring, with the scenario giving the governor's orders. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "stage.h"

static struct data begin_parked(void) {
    begin();
    struct data data = data_plain(100 * MIB);
    park(ALL);
    return data;
}

static int measure(handle unused) {
    size_t bytes, total_bytes;
    SUCCEEDS(cu.MemGetInfo(&bytes, &total_bytes));
    return (void)unused, (int)(bytes / MIB);
}

SCENARIO(a_call_waits_at_the_barrier_and_keeps_its_arguments) {
    begin_parked();
    struct background call;
    background_start(&call, measure, 0);
    EQUAL(next_request()->kind, REQUEST_RESTORE);
    CHECK(!call.done);
    restore(0);
    EQUAL(background_finish(&call), 1024 - 16 - 100);
    EQUAL(counted(), 100 * MIB);
}

SCENARIO(every_source_of_memory_moves_and_the_rest_stays) {
    begin();
    handle physical, pitched, managed, array;
    size_t pitch;
    SUCCEEDS(cu.MemAllocPitch(&pitched, &pitch, 4000, 1024, 4));
    SUCCEEDS(cu.MemAllocManaged(&managed, 4 * MIB, 1));
    SUCCEEDS(cu.ArrayCreate(&array, &(struct array_2d){1024, 1024, FORMAT_FLOAT, 1}));
    struct data all[] = {data_plain(199 * MIB + 9),    data_write(pitched, pitch * 1024),
                         data_pooled(40 * MIB, 0),     data_mapped(50 * MIB, &physical),
                         data_write(managed, 4 * MIB), data_plain(MIB)};
    uint64_t movable = (200 + 4 + 64 + 50) * MIB, bytes = counted(), before = free_bytes();
    for (int round = 0; round < 3; round++) {
        EQUAL(COUNTS.movable_bytes, movable);
        park(ALL);
        EQUAL(COUNTS.movable_bytes, 0);
        EQUAL(COUNTS.swapped_bytes, movable);
        EQUAL(counted(), bytes);
        EQUAL(free_bytes(), before + movable);
        restore(0);
        EQUAL(free_bytes(), before);
        for (struct data *data = all; data < all + sizeof all / sizeof *all; data++) {
            data_check(*data);
            *data = data_write(data->address, data->bytes); /* so that an earlier round's copy would show */
        }
    }
}

SCENARIO(a_park_moves_little_more_than_it_is_told_to_and_can_go_on) {
    begin();
    struct data large = data_plain(4 * BLOCK_BYTES), medium = data_plain(10 * MIB),
                small = data_plain(4 * MIB);
    uint64_t before = free_bytes();
    park(1);
    EQUAL(COUNTS.swapped_bytes, 4 * MIB);
    park(BLOCK_BYTES);
    EQUAL(COUNTS.swapped_bytes, 4 * MIB + BLOCK_BYTES);
    park(BLOCK_BYTES + 1);
    EQUAL(COUNTS.swapped_bytes, 14 * MIB + 2 * BLOCK_BYTES);
    EQUAL(COUNTS.movable_bytes, 2 * BLOCK_BYTES);
    EQUAL(free_bytes(), before + COUNTS.swapped_bytes);
    restore(0);
    data_check(large), data_check(medium), data_check(small);
}

static uint64_t resident_bytes(void) {
    unsigned long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*u %lu", &pages) == 1);
    fclose(file);
    return pages * (uint64_t)getpagesize();
}

static void want_copy(uint64_t bytes) {
    shared_page->wanted_copy_bytes = bytes;
    shared_page->keep_copy_until_ns = bytes ? UINT64_MAX : 0;
    wake_process();
    AWAIT(shared_page->spare_copy_bytes == bytes);
}

SCENARIO(a_host_copy_is_made_ahead_and_given_back_while_a_kernel_runs) {
    begin();
    start_work(0, 60000, 0); /* a pause would wait for it */
    uint64_t before = resident_bytes();
    want_copy(140 * MIB);
    CHECK(resident_bytes() > before + 130 * MIB);
    want_copy(0);
    CHECK(resident_bytes() < before + 40 * MIB);
    _exit(0);
}

SCENARIO(a_park_uses_the_host_copy_that_was_made_ahead) {
    begin();
    struct data data = data_plain(100 * MIB);
    want_copy(60 * MIB);
    shared_page->wanted_copy_bytes = 0;
    park(ALL);
    EQUAL(shared_page->spare_copy_bytes, 0);
    restore(0);
    EQUAL(shared_page->spare_copy_bytes, 100 * MIB);
    data_check(data);
    want_copy(0);
}

SCENARIO(a_process_with_nothing_to_move_is_parked_all_the_same) {
    begin();
    park(ALL);
    struct background call;
    background_start(&call, synchronize, 0);
    EQUAL(next_request()->kind, REQUEST_RESTORE);
    restore(0);
    SUCCEEDS(background_finish(&call));
}

SCENARIO(a_restore_with_no_room_takes_nothing_and_loses_nothing) {
    struct data data = begin_parked();
    handle ballast = take_ballast(98 * MIB);
    for (int round = 0; round < 5; round++) {
        EQUAL(order(ORDER_RESTORE, 0), OUTCOME_NO_ROOM);
        EQUAL(shared_page->residency, RESIDENCY_PARKED);
        EQUAL(free_bytes(), 98 * MIB);
    }
    SUCCEEDS(bare.MemFree(ballast));
    restore(0);
    data_check(data);
}

SCENARIO(a_stale_or_senseless_order_is_void) {
    begin_parked();
    order_begin(ORDER_RESTORE, 0, 1);
    EQUAL(order_finish(), OUTCOME_IGNORED);
    EQUAL(order(ORDER_PROMOTE, ALL), OUTCOME_IGNORED);
    EQUAL(shared_page->residency, RESIDENCY_PARKED);
    restore(0);
    EQUAL(order(ORDER_RESTORE, 0), OUTCOME_IGNORED);
    order_begin(ORDER_PARK, ALL, 1);
    EQUAL(order_finish(), OUTCOME_IGNORED);
    SUCCEEDS(synchronize(0));
}

SCENARIO(a_call_that_is_refused_its_restore_runs_out_of_memory) {
    struct data data = begin_parked();
    struct background call;
    background_start(&call, synchronize, 0);
    answer(expect(REQUEST_RESTORE, 0, 0), ANSWER_FAIL);
    EQUAL(background_finish(&call), OUT_OF_MEMORY);
    restore(0);
    data_check(data);
}

SCENARIO(a_call_that_waits_for_memory_does_not_hold_up_a_park) {
    begin();
    struct data data = data_plain(100 * MIB);
    handle ballast = take_ballast(0);
    governor_arrive();
    struct background call;
    background_start(&call, try_allocate, 50 * MIB);
    struct page_request *request = expect(REQUEST_FAILED, 0, 50 * MIB);
    park(ALL);
    answer(request, ANSWER_GO);
    expect(REQUEST_RESTORE, 0, 0); /* it does not take the room that its own park has made */
    SUCCEEDS(bare.MemFree(ballast));
    restore(0);
    SUCCEEDS(background_finish(&call));
    data_check(data);
}

SCENARIO(a_child_of_a_parked_process_is_refused_rather_than_held) {
    begin_parked();
    pid_t child = fork();
    if (!child) _exit(synchronize(0) != NOT_INITIALIZED);
    expect_clean_exit(child);
}

static void tidy_up(void) { _exit(synchronize(0) != DEINITIALIZED); }

SCENARIO(a_parked_process_exits_without_coming_back) {
    atexit(tidy_up);
    begin_parked();
}
