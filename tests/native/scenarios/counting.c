/* The shared page's byte counts, for every way to take and give back device memory. */
#include <string.h>

#include "stage.h"

SCENARIO(the_drivers_own_allocations_count_to_the_byte) {
    see_both_gpus();
    begin();
    handle small = allocate(1001), large = allocate(64 * MIB + 1);
    EQUAL(counted(), 64 * MIB + 1002);
    SUCCEEDS(cu.MemFree(large));
    EQUAL(counted(), 1001);
    SUCCEEDS(cu.MemFree(small));
    EQUAL(counted(), 0);
    allocate(MIB);
    EQUAL(shared_page->gpus[0].peak_bytes, 64 * MIB + 1002);
}

SCENARIO(allocations_above_a_mebibyte_are_movable_and_count_in_granules) {
    begin();
    handle small = allocate(MIB), large = allocate(MIB + 1), split = allocate(64 * MIB + 1);
    EQUAL(counted(), 69 * MIB);
    EQUAL(COUNTS.movable_bytes, 68 * MIB);
    SUCCEEDS(cu.MemFree(split));
    SUCCEEDS(cu.MemFreeAsync(large, 0));
    SUCCEEDS(cu.MemFree(small));
    EQUAL(counted() + COUNTS.movable_bytes, 0);
    EQUAL(free_bytes(), GPU_BYTES - CONTEXT_BYTES);
    EQUAL(COUNTS.peak_bytes, 69 * MIB);
}

SCENARIO(pitched_allocations_count_their_padding) {
    begin();
    handle address;
    size_t pitch;
    SUCCEEDS(cu.MemAllocPitch(&address, &pitch, 1000, 300, 4));
    CHECK(pitch > 1000);
    EQUAL(counted(), pitch * 300);
    SUCCEEDS(cu.MemFree(address));
    EQUAL(counted(), 0);
}

SCENARIO(stream_ordered_memory_counts_whichever_call_frees_it) {
    see_both_gpus();
    begin();
    handle first, second, plain = allocate(7);
    SUCCEEDS(cu.MemAllocAsync(&first, 500, 0));
    SUCCEEDS(cu.MemAllocAsync(&second, 40 * MIB, 0));
    EQUAL(counted(), 40 * MIB + 507);
    SUCCEEDS(cu.MemFreeAsync(first, 0));
    SUCCEEDS(cu.MemFree(second));
    EQUAL(counted(), 7);
    SUCCEEDS(cu.MemFreeAsync(plain, 0));
    EQUAL(counted(), 0);
}

SCENARIO(a_pool_counts_on_its_own_gpu_even_once_destroyed) {
    see_both_gpus();
    begin();
    struct properties properties = located(ON_DEVICE, 1);
    handle pool, address;
    SUCCEEDS(cu.MemPoolCreate(&pool, &properties));
    SUCCEEDS(cu.MemAllocFromPoolAsync(&address, 3 * MIB, pool, 0));
    SUCCEEDS(cu.MemPoolDestroy(pool));
    EQUAL(counted(), 0);
    EQUAL(shared_page->gpus[1].bytes, 3 * MIB);
    SUCCEEDS(cu.MemFreeAsync(address, 0));
    EQUAL(shared_page->gpus[1].bytes, 0);
}

SCENARIO(arrays_count_by_shape_and_format) {
    begin();
    handle line, flat, cube;
    SUCCEEDS(cu.ArrayCreate(&line, &(struct array_2d){100, 0, FORMAT_FLOAT, 1}));
    EQUAL(counted(), 100 * 4);
    SUCCEEDS(cu.ArrayCreate(&flat, &(struct array_2d){100, 30, FORMAT_FLOAT, 4}));
    SUCCEEDS(cu.ArrayDestroy(line));
    EQUAL(counted(), 100 * 30 * 4 * 4);
    SUCCEEDS(cu.Array3DCreate(&cube, &(struct array_3d){10, 20, 30, FORMAT_HALF, 2, 0}));
    SUCCEEDS(cu.ArrayDestroy(flat));
    EQUAL(counted(), 10 * 20 * 30 * 2 * 2);
    SUCCEEDS(cu.ArrayDestroy(cube));
    EQUAL(counted(), 0);
}

static handle map_new(handle address, size_t bytes) {
    struct properties properties = located(ON_DEVICE, 0);
    handle physical;
    SUCCEEDS(cu.MemCreate(&physical, bytes, &properties, 0));
    SUCCEEDS(cu.MemMap(address, bytes, 0, physical, 0));
    return physical;
}

SCENARIO(virtual_memory_released_first_counts_until_it_is_unmapped) {
    begin();
    handle address = reserve(64 * MIB);
    EQUAL(counted(), 0);
    SUCCEEDS(cu.MemRelease(map_new(address, 2 * MIB)));
    SUCCEEDS(cu.MemRelease(map_new(address + 2 * MIB, 4 * MIB)));
    SUCCEEDS(cu.MemRelease(map_new(address + 6 * MIB, 8 * MIB)));
    EQUAL(counted(), 14 * MIB);
    EQUAL(cu.MemUnmap(address, 4 * MIB), INVALID_VALUE);
    EQUAL(counted(), 14 * MIB);
    SUCCEEDS(cu.MemUnmap(address, 6 * MIB));
    EQUAL(counted(), 8 * MIB);
    SUCCEEDS(cu.MemUnmap(address + 6 * MIB, 8 * MIB));
    EQUAL(counted(), 0);
}

SCENARIO(virtual_memory_counts_once_until_its_last_reference_goes) {
    begin();
    handle address = reserve(64 * MIB), physical = map_new(address, 8 * MIB), retained;
    SUCCEEDS(cu.MemMap(address + 8 * MIB, 8 * MIB, 0, physical, 0));
    SUCCEEDS(cu.MemRetainAllocationHandle(&retained, address));
    SUCCEEDS(cu.MemUnmap(address, 16 * MIB));
    SUCCEEDS(cu.MemRelease(physical));
    EQUAL(counted(), 8 * MIB);
    SUCCEEDS(cu.MemRelease(retained));
    EQUAL(counted(), 0);
}

SCENARIO(a_destroyed_context_takes_only_what_it_owned) {
    begin();
    allocate(5);
    handle context, array, pooled;
    SUCCEEDS(cu.CtxCreate(&context, NULL, 0, 0));
    EQUAL(shared_page->gpus[0].contexts, 2);
    allocate(16 * MIB);
    SUCCEEDS(cu.ArrayCreate(&array, &(struct array_2d){64, 64, FORMAT_FLOAT, 1}));
    SUCCEEDS(cu.MemAllocAsync(&pooled, 100, 0));
    map_new(reserve(2 * MIB), 2 * MIB);
    SUCCEEDS(cu.CtxDestroy(context));
    EQUAL(shared_page->gpus[0].contexts, 1);
    EQUAL(counted(), 5 + 100 + 2 * MIB);
    EQUAL(free_bytes(), GPU_BYTES - CONTEXT_BYTES - (2 + 32 + 2) * MIB);
}

SCENARIO(the_primary_context_ends_with_its_last_release_or_a_reset) {
    begin();
    SUCCEEDS(cu.DevicePrimaryCtxRetain(&primary, 0));
    allocate(MIB);
    SUCCEEDS(cu.DevicePrimaryCtxRelease(0));
    EQUAL(counted(), MIB);
    EQUAL(shared_page->gpus[0].contexts, 1);
    SUCCEEDS(cu.DevicePrimaryCtxRelease(0));
    EQUAL(counted(), 0);
    EQUAL(shared_page->gpus[0].contexts, 0);

    SUCCEEDS(cu.DevicePrimaryCtxRetain(&primary, 0));
    allocate(MIB), allocate(100 * MIB);
    EQUAL(shared_page->gpus[0].contexts, 1);
    SUCCEEDS(cu.DevicePrimaryCtxReset(0));
    EQUAL(counted() + COUNTS.movable_bytes, 0);
    EQUAL(shared_page->gpus[0].contexts, 0);
    SUCCEEDS(cu.DevicePrimaryCtxRetain(&primary, 0));
    EQUAL(free_bytes(), GPU_BYTES - CONTEXT_BYTES);
}

SCENARIO(each_gpu_has_its_own_count_and_uuid) {
    see_both_gpus();
    begin();
    allocate(11);
    handle context;
    SUCCEEDS(cu.CtxCreate(&context, NULL, 0, 1));
    handle address = allocate(22);
    for (int gpu = 0; gpu < 2; gpu++) {
        uint8_t uuid[16];
        SUCCEEDS(cu.DeviceGetUuid(uuid, gpu));
        CHECK(shared_page->gpus[gpu].known && memcmp(shared_page->gpus[gpu].uuid, uuid, sizeof uuid) == 0);
    }
    EQUAL(shared_page->gpus[1].bytes, 22);
    SUCCEEDS(cu.CtxSetCurrent(primary));
    SUCCEEDS(cu.MemFree(address));
    EQUAL(shared_page->gpus[1].bytes, 0);
    EQUAL(counted(), 11);
}

SCENARIO(unknown_and_failed_frees_change_nothing) {
    inject("cuMemFree:1:700");
    begin();
    handle address = allocate(4 * MIB), freed = allocate(MIB);
    EQUAL(cu.MemFree(freed), ILLEGAL_ADDRESS);
    EQUAL(counted(), 5 * MIB);
    SUCCEEDS(cu.MemFree(freed));
    EQUAL(cu.MemFree(freed), INVALID_VALUE);
    EQUAL(cu.MemFree(address + 512), INVALID_VALUE);
    SUCCEEDS(cu.MemFree(0));
    CHECK(cu.MemRelease(address) != OK);
    CHECK(cu.ArrayDestroy(address) != OK);
    EQUAL(counted(), 4 * MIB);
}

SCENARIO(bad_arguments_get_the_drivers_own_errors) {
    begin();
    handle result;
    struct properties nowhere = located(ON_DEVICE, 99);
    EQUAL(cu.MemAlloc(NULL, MIB), INVALID_VALUE);
    EQUAL(cu.MemAlloc(&result, 0), INVALID_VALUE);
    EQUAL(cu.ArrayCreate(&result, NULL), INVALID_VALUE);
    EQUAL(cu.Array3DCreate(&result, NULL), INVALID_VALUE);
    EQUAL(cu.MemCreate(&result, 2 * MIB, NULL, 0), INVALID_VALUE);
    EQUAL(cu.MemPoolCreate(&result, NULL), INVALID_VALUE);
    CHECK(cu.MemCreate(&result, 2 * MIB, &nowhere, 0) != OK);
    CHECK(cu.DevicePrimaryCtxRetain(&result, -1) != OK);
    CHECK(cu.DevicePrimaryCtxRetain(&result, 5) != OK);
    CHECK(cu.DevicePrimaryCtxRelease(MAX_GPUS) != OK);
    CHECK(cu.CtxDestroy(0) != OK);
    EQUAL(counted(), 0);
    EQUAL(shared_page->gpus[0].contexts, 1);
}

SCENARIO(host_and_managed_memory_are_not_counted) {
    begin();
    struct properties on_host = located(ON_HOST, 0);
    handle result, pool, managed;
    allocate(9);
    SUCCEEDS(cu.MemAllocHost(&result, MIB));
    SUCCEEDS(cu.MemCreate(&result, 2 * MIB, &on_host, 0));
    SUCCEEDS(cu.MemPoolCreate(&pool, &on_host));
    SUCCEEDS(cu.MemAllocFromPoolAsync(&result, MIB, pool, 0));
    SUCCEEDS(cu.MemPoolCreate(&pool, &(struct properties){.type = MANAGED, .location = ON_DEVICE}));
    SUCCEEDS(cu.MemAllocFromPoolAsync(&result, 4 * MIB, pool, 0));
    SUCCEEDS(cu.MemAllocManaged(&managed, MIB, 1));
    SUCCEEDS(cu.MemFree(managed));
    EQUAL(counted(), 9);
    EQUAL(shared_page->gpus[0].peak_bytes, 9);
}

SCENARIO(work_and_sharing_are_flagged) {
    begin();
    handle kernel = load_kernel(), address = allocate(4);
    char text[64] = "";
    shared_page->worked = 0;
    free_bytes();
    CHECK(!shared_page->worked);
    SUCCEEDS(launch(kernel));
    CHECK(atomic_exchange(&shared_page->worked, 0));
    SUCCEEDS(cu.MemcpyHtoD(address, "abc", 4));
    CHECK(atomic_exchange(&shared_page->worked, 0));
    SUCCEEDS(cu.MemcpyDtoH(text, address, 4));
    CHECK(shared_page->worked && strcmp(text, "abc") == 0);

    CHECK(!shared_page->is_linked);
    SUCCEEDS(cu.IpcGetMemHandle(&(struct ipc_handle){{0}}, address));
    CHECK(shared_page->is_linked);
    EQUAL(shared_page->park_blockers, 0);
}

enum { THREADS = 16, ROUNDS = 100 };

/* Leaves `mark` bytes allocated. The driver hands each freed address straight to another thread. */
static int churn(handle mark) {
    handle range = reserve(2 * MIB), pooled;
    for (size_t round = 1; round <= ROUNDS; round++) {
        handle address = allocate(mark * 1000 + round);
        SUCCEEDS(cu.MemAllocAsync(&pooled, mark + round, 0));
        SUCCEEDS(cu.MemRelease(map_new(range, 2 * MIB)));
        SUCCEEDS(cu.MemFree(address));
        SUCCEEDS(cu.MemUnmap(range, 2 * MIB));
        SUCCEEDS(cu.MemFreeAsync(pooled, 0));
    }
    return try_allocate(mark);
}

SCENARIO(many_threads_keep_an_exact_count) {
    begin();
    struct background threads[THREADS];
    for (int index = 0; index < THREADS; index++) background_start(&threads[index], churn, index + 1);
    for (int index = 0; index < THREADS; index++) SUCCEEDS(background_finish(&threads[index]));
    EQUAL(counted(), THREADS * (THREADS + 1) / 2);
}
