/* Running out of memory with no governor: what is retried, and what fails at once. */
#include <signal.h>
#include <unistd.h>

#include "stage.h"

enum { FABRIC_HANDLE = 8, NOT_PERMITTED = 800 };

/* Four failures in a row take a call past its immediate retries and into a wait. */
#define FOUR_TIMES(name) name ":1," name ":2," name ":3," name ":4"

SCENARIO(launches_streams_and_module_loads_are_retried) {
    inject(FOUR_TIMES("cuLaunchKernel") "," FOUR_TIMES("cuStreamCreate") "," FOUR_TIMES("cuModuleLoadData"));
    begin();
    uint64_t before = free_bytes();
    handle stream;
    SUCCEEDS(cu.StreamCreate(&stream, 0));
    SUCCEEDS(launch(load_kernel()));
    EQUAL(before - free_bytes(), 3 * 2 * MIB); /* each took effect once */
}

SCENARIO(retried_allocations_and_contexts_count_once) {
    inject(FOUR_TIMES("cuDevicePrimaryCtxRetain") "," FOUR_TIMES("cuMemAlloc") "," FOUR_TIMES("cuMemCreate"));
    begin();
    struct properties properties = located(ON_DEVICE, 0);
    handle physical;
    allocate(MIB);
    SUCCEEDS(cu.MemCreate(&physical, 2 * MIB, &properties, 0));
    EQUAL(counted(), 3 * MIB);
    EQUAL(shared_page->gpus[0].contexts, 1);
}

SCENARIO(an_allocation_that_fails_midway_is_undone_and_retried) {
    const char *rules[] = {"cuMemCreate:2", "cuMemMap:3", "cuMemSetAccess:2", "cuMemAddressReserve:1"};
    begin();
    for (size_t index = 0; index < sizeof rules / sizeof *rules; index++) {
        inject(rules[index]);
        struct data data = data_plain(3 * BLOCK_BYTES);
        EQUAL(simulator_fail_calls(""), 1);
        EQUAL(counted(), data.bytes);
        EQUAL(COUNTS.movable_bytes, data.bytes);
        EQUAL(free_bytes(), GPU_BYTES - CONTEXT_BYTES - data.bytes);
        data_check(data);
        SUCCEEDS(cu.MemFree(data.address));
    }
}

SCENARIO(the_driver_serves_an_allocation_whose_blocks_it_refuses) {
    inject("cuMemCreate:2+:801");
    begin();
    data_check(data_plain(2 * BLOCK_BYTES));
    data_check(data_pooled(BLOCK_BYTES, 0));
    EQUAL(counted(), 3 * BLOCK_BYTES);
    EQUAL(COUNTS.movable_bytes, 0);
}

/* Each rule fails one call only, so a retry would turn it into a success. */
SCENARIO(other_calls_and_other_errors_are_not_retried) {
    inject("cuMemAllocHost:1,cuMemAllocManaged:1,cuMemAddressReserve:1,cuMemCreate:1,cuCtxSynchronize:1,"
           "cuMemcpyHtoD:1,cuMemAlloc:1:700,cuLaunchKernel:1:700");
    begin();
    struct properties on_host = located(ON_HOST, 0);
    handle result;
    EQUAL(cu.MemAllocHost(&result, MIB), OUT_OF_MEMORY);
    EQUAL(cu.MemAllocManaged(&result, MIB, 1), OUT_OF_MEMORY);
    EQUAL(cu.MemAddressReserve(&result, 2 * MIB, 0, 0, 0), OUT_OF_MEMORY);
    EQUAL(cu.MemCreate(&result, 2 * MIB, &on_host, 0), OUT_OF_MEMORY);
    EQUAL(cu.CtxSynchronize(), OUT_OF_MEMORY);
    EQUAL(try_allocate(MIB), ILLEGAL_ADDRESS);
    EQUAL(launch(load_kernel()), ILLEGAL_ADDRESS);
    EQUAL(cu.MemcpyHtoD(allocate(4), "abc", 4), OUT_OF_MEMORY);
}

SCENARIO(a_capped_pool_fails_without_asking) {
    begin();
    struct properties properties = located(ON_DEVICE, 0);
    properties.max_bytes = 32 * MIB;
    handle pool, address;
    SUCCEEDS(cu.MemPoolCreate(&pool, &properties));
    uint64_t before = last_asked_ns();
    EQUAL(cu.MemAllocFromPoolAsync(&address, 64 * MIB, pool, 0), OUT_OF_MEMORY);
    SUCCEEDS(cu.DeviceSetMemPool(0, pool));
    EQUAL(cu.MemAllocAsync(&address, 64 * MIB, 0), OUT_OF_MEMORY);
    EQUAL(last_asked_ns(), before);
}

SCENARIO(a_request_larger_than_the_gpu_fails_without_asking) {
    begin();
    struct properties properties = located(ON_DEVICE, 0);
    uint64_t before = last_asked_ns();
    handle result;
    size_t pitch, huge = (size_t)1 << 40;
    EQUAL(try_allocate(GPU_BYTES + 1), OUT_OF_MEMORY);
    EQUAL(try_allocate(SIZE_MAX), OUT_OF_MEMORY);
    EQUAL(cu.MemAllocAsync(&result, 2 * GPU_BYTES, 0), OUT_OF_MEMORY);
    EQUAL(cu.MemCreate(&result, 2 * GPU_BYTES, &properties, 0), OUT_OF_MEMORY);
    EQUAL(cu.MemAllocPitch(&result, &pitch, huge, huge, 4), OUT_OF_MEMORY);
    EQUAL(cu.ArrayCreate(&result, &(struct array_2d){huge, huge, FORMAT_FLOAT, 4}), OUT_OF_MEMORY);
    EQUAL(last_asked_ns(), before);
    EQUAL(counted(), 0);
}

SCENARIO(a_request_that_its_own_memory_rules_out_fails) {
    begin();
    allocate(600 * MIB);
    EQUAL(try_allocate(600 * MIB), OUT_OF_MEMORY);
    shared_page->gpus[0].capacity_bytes = free_bytes() + counted();
    EQUAL(try_allocate(free_bytes() + 2 * MIB), OUT_OF_MEMORY);
    EQUAL(counted(), 600 * MIB);
}

SCENARIO(a_blocked_allocation_goes_on_when_the_neighbour_ends) {
    neighbour_start(100 * MIB);
    begin();
    struct background call;
    background_start(&call, try_allocate, 500 * MIB);
    await_retries(2);
    SUCCEEDS(cu.MemFree(allocate(MIB))); /* other threads are not held up */
    CHECK(!call.done);
    peer_end();
    SUCCEEDS(background_finish(&call));
    EQUAL(counted(), 500 * MIB);
    CHECK(!shared_page->requests[0].taken && !shared_page->requests[0].question);
}

SCENARIO(a_blocked_launch_goes_on_when_the_neighbour_ends) {
    neighbour_start(CONTEXT_BYTES + 2 * MIB);
    begin();
    struct background call;
    background_start(&call, launch, load_kernel());
    await_retries(2);
    CHECK(!call.done);
    peer_end();
    SUCCEEDS(background_finish(&call));
}

SCENARIO(more_blocked_threads_than_request_slots_all_finish) {
    neighbour_start(CONTEXT_BYTES);
    begin();
    enum { THREADS = MAX_REQUESTS + 8 };
    struct background calls[THREADS];
    for (int index = 0; index < THREADS; index++) background_start(&calls[index], try_allocate, 2 * MIB);
    AWAIT(shared_page->requests[MAX_REQUESTS - 1].question);
    await_retries(2 * THREADS);
    peer_end();
    for (int index = 0; index < THREADS; index++) SUCCEEDS(background_finish(&calls[index]));
    EQUAL(counted(), THREADS * 2 * MIB);
}

static atomic_int signals;

static void count_signal(int number) { signals += number > 0; }

SCENARIO(ctrl_c_ends_a_wait_and_other_signals_do_not) {
    neighbour_start(CONTEXT_BYTES);
    struct sigaction action = {.sa_handler = count_signal};
    SUCCEEDS(sigaction(SIGINT, &action, NULL));
    SUCCEEDS(sigaction(SIGUSR1, &action, NULL));
    begin();
    struct background call;
    background_start(&call, try_allocate, 500 * MIB);
    await_retries(1);
    SUCCEEDS(pthread_kill(call.thread, SIGUSR1));
    await_retries(2);
    SUCCEEDS(kill(getpid(), SIGINT));
    EQUAL(background_finish(&call), OUT_OF_MEMORY);
    EQUAL(signals, 2);
    SUCCEEDS(sigaction(SIGINT, NULL, &action));
    CHECK(action.sa_handler == count_signal);
    peer_end();
}

static int try_from_torch_pool(handle bytes) {
    handle address;
    return from_torch_pool(cu.MemAlloc, &address, bytes);
}

SCENARIO(torchs_pool_gets_one_failure_for_each_request) {
    inject("cuMemAlloc:1,cuMemAlloc:2,cuMemAlloc:4");
    begin();
    EQUAL(try_from_torch_pool(MIB), OUT_OF_MEMORY);
    SUCCEEDS(try_from_torch_pool(MIB));
    EQUAL(try_from_torch_pool(MIB), OUT_OF_MEMORY);
}

static int create_for_fabric(handle *physical, size_t bytes) {
    struct properties properties = located(ON_DEVICE, 0);
    properties.handle_types = FABRIC_HANDLE;
    return cu.MemCreate(physical, bytes, &properties, 0);
}

SCENARIO(torchs_probe_for_fabric_handles_gets_the_drivers_answer_and_no_lack_of_memory) {
    inject("cuMemCreate:1,cuMemCreate:2:800");
    begin();
    EQUAL(from_torch_pool(create_for_fabric, &(handle){0}, 2 * MIB), NOT_PERMITTED);
}

SCENARIO(torchs_pool_gets_no_failure_during_a_capture) {
    inject("cuMemAlloc:1,cuMemAlloc:3");
    begin();
    handle stream, graph;
    SUCCEEDS(cu.StreamCreate(&stream, 0));
    SUCCEEDS(cu.StreamBeginCapture(stream, CAPTURE_RELAXED));
    SUCCEEDS(try_from_torch_pool(MIB));
    SUCCEEDS(cu.StreamEndCapture(stream, &graph));
    EQUAL(try_from_torch_pool(MIB), OUT_OF_MEMORY);
}
