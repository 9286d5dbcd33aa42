/* A process that sees two GPUs, and begins on the second. */
#include "stage.h"

#define SECOND_GPU (shared_page->gpus[1])

static struct data plain, pooled;

static void begin_with_data(void) {
    set_variable("CUDA_VISIBLE_DEVICES", "0,1");
    begin_on(1);
    plain = data_plain(2 * BLOCK_BYTES), pooled = data_pooled(BLOCK_BYTES, 0);
}

static int use_first_gpu(handle unused) {
    handle context = unused;
    int result = cu.DevicePrimaryCtxRetain(&context, 0);
    return result ? result : cu.CtxSetCurrent(context);
}

/* The simulated kernel faults unless its GPU has access. */
static void expect_access_from_first_gpu(void) {
    SUCCEEDS(use_first_gpu(0));
    start_work(plain.address + BLOCK_BYTES, 0, 0), start_work(pooled.address, 0, 0);
    SUCCEEDS(cu.CtxSynchronize());
    data_check(plain), data_check(pooled);
}

SCENARIO(a_process_that_uses_one_of_its_gpus_is_parked_there) {
    begin_with_data();
    EQUAL(shared_page->park_blockers, 0);
    uint64_t free_before = free_bytes();
    park(ALL);
    EQUAL(SECOND_GPU.swapped_bytes, 3 * BLOCK_BYTES);
    EQUAL(free_bytes(), free_before + 3 * BLOCK_BYTES);
    restore(BLOCK_BYTES);
    EQUAL(SECOND_GPU.overflow_bytes, BLOCK_BYTES);
    EQUAL(order(ORDER_PROMOTE, ALL), OUTCOME_DONE);
    EQUAL(free_bytes(), free_before);
    EQUAL(COUNTS.bytes + COUNTS.movable_bytes + COUNTS.swapped_bytes, 0);
    data_check(plain), data_check(pooled);
}

SCENARIO(another_gpu_reaches_its_blocks_which_then_stay) {
    begin_with_data();
    expect_access_from_first_gpu();
    EQUAL(shared_page->park_blockers, BLOCKER_SEVERAL_GPUS);
    EQUAL(order(ORDER_PARK, ALL), OUTCOME_IGNORED);
    handle later = allocate(BLOCK_BYTES);
    SUCCEEDS(bare.IpcGetMemHandle(&(struct ipc_handle){{0}}, later)); /* so it is the driver's own */
    SUCCEEDS(cu.MemcpyDtoD(later, plain.address, BLOCK_BYTES));
    SUCCEEDS(cu.MemcpyDtoD(plain.address, later, BLOCK_BYTES));
    data_check(plain);
    SUCCEEDS(cu.MemFree(plain.address));
    EQUAL(SECOND_GPU.bytes, BLOCK_BYTES);
    EQUAL(counted(), BLOCK_BYTES);
}

SCENARIO(a_parked_process_is_restored_before_it_uses_another_gpu) {
    begin_with_data();
    governor_arrive();
    park(ALL);
    struct background call;
    background_start(&call, use_first_gpu, 0);
    answer(expect(REQUEST_ASK, 0, 0), ANSWER_GO);
    expect(REQUEST_RESTORE, 1, 0);
    CHECK(!call.done);
    restore(BLOCK_BYTES);
    governor_die();
    SUCCEEDS(background_finish(&call));
    expect_access_from_first_gpu();
}

SCENARIO(no_context_is_made_while_there_is_no_room_for_that_access) {
    begin_with_data();
    inject("cuMemSetAccess:2+");
    struct background call;
    background_start(&call, use_first_gpu, 0);
    await_retries(2);
    EQUAL(COUNTS.contexts, 0);
    inject("");
    SUCCEEDS(background_finish(&call));
    expect_access_from_first_gpu();
}

SCENARIO(virtual_memory_on_another_gpu_counts_as_using_it) {
    begin_with_data();
    struct properties properties = located(ON_DEVICE, 0);
    SUCCEEDS(cu.MemCreate(&(handle){0}, BLOCK_BYTES, &properties, 0));
    EQUAL(shared_page->park_blockers, BLOCKER_SEVERAL_GPUS);
    EQUAL(COUNTS.movable_bytes, 0);
    EQUAL(counted(), BLOCK_BYTES);
}
