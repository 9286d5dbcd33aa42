/* How programs find the driver's functions. */
#include <dlfcn.h>

#include "stage.h"

static void *look_up(const char *name, int version) {
    void *function;
    SUCCEEDS(cuGetProcAddress_v2(name, &function, version, 0, NULL));
    return function;
}

SCENARIO(a_look_up_repeated_many_times_still_gives_the_same_wrapper) {
    void *first = look_up("cuMemAlloc", 12000);
    for (int round = 0; round < 1000; round++) EQUAL(look_up("cuMemAlloc", 12000), first);
    cu.MemAlloc = first;
    begin();
    allocate(3);
    EQUAL(counted(), 3);
}

SCENARIO(the_look_up_of_cuda_11_is_wrapped_too) {
    __typeof__(cuGetProcAddress) *old_look_up;
    SUCCEEDS(cuGetProcAddress("cuGetProcAddress", &old_look_up, 11030, 0));
    SUCCEEDS(old_look_up("cuMemAlloc", &cu.MemAlloc, 11030, 0));
    begin();
    allocate(3);
    EQUAL(counted(), 3);
}

SCENARIO(each_version_of_a_call_is_read_by_its_own_signature) {
    see_both_gpus();
    begin();
    int (*create_v2)(handle *, unsigned, int) = look_up("cuCtxCreate", 11000);
    int (*create_v3)(handle *, void *, int, unsigned, int) = look_up("cuCtxCreate", 12000);
    handle context;
    SUCCEEDS(create_v2(&context, 0, 1));
    SUCCEEDS(create_v3(&context, NULL, 0, 0, 1));
    SUCCEEDS(cu.CtxCreate(&context, NULL, 0, 1));
    EQUAL(shared_page->gpus[0].contexts, 1);
    EQUAL(shared_page->gpus[1].contexts, 3);
}

SCENARIO(every_look_up_and_every_known_name_leads_through_the_barrier) {
    void *driver = dlopen("libelbowroom-driver.so", RTLD_NOW), *shim = dlopen("libcuda.so", RTLD_NOW);
    CHECK(driver && shim && driver != shim);
    CHECK(dlsym(shim, "cuMemGetInfo_v2") != dlsym(driver, "cuMemGetInfo_v2"));
    CHECK(look_up("cuMemGetInfo", 12000) != dlsym(driver, "cuMemGetInfo_v2"));
    EQUAL(look_up("cuMemGetInfo", 12000), look_up("cuMemGetInfo", 12000));
    EQUAL(dlsym(shim, "simulator_fail_calls"),
          dlsym(driver, "simulator_fail_calls")); /* unknown to the shim */
}

SCENARIO(what_the_driver_lacks_is_not_found) {
    EQUAL(look_up("cuNoSuchThing", 12000), NULL);
    EQUAL(look_up("cuMemAllocAsync", 11000), NULL);
    EQUAL(cuGetProcAddress_v2(NULL, NULL, 12000, 0, NULL), INVALID_VALUE);
    EQUAL(dlsym(RTLD_DEFAULT, "cuFuncLoad"), NULL); /* both are in the shim, and not in the simulator */
    EQUAL(dlsym(RTLD_DEFAULT, "cuTensorMapEncodeTiled"), NULL);
}

SCENARIO(a_recapture_counts_as_a_capture) {
    begin();
    handle stream, graph;
    SUCCEEDS(cu.StreamCreate(&stream, 1));
    int (*recapture)(handle, int) = dlsym(RTLD_DEFAULT, "cuStreamBeginRecaptureToGraph");
    SUCCEEDS(recapture(stream, 0));
    CHECK(shared_page->park_blockers & BLOCKER_CAPTURE);
    SUCCEEDS(cu.StreamEndCapture(stream, &graph));
    CHECK(!(shared_page->park_blockers & BLOCKER_CAPTURE));
}

SCENARIO(so_does_a_capture_for_a_graphics_queue) {
    begin();
    handle stream = create_stream();
    int (*begin_capture)(handle) = dlsym(RTLD_DEFAULT, "cuStreamBeginCaptureToCig");
    int (*end_capture)(handle) = dlsym(RTLD_DEFAULT, "cuStreamEndCaptureToCig");
    SUCCEEDS(begin_capture(stream));
    CHECK(shared_page->park_blockers & BLOCKER_CAPTURE);
    SUCCEEDS(end_capture(stream));
    CHECK(!(shared_page->park_blockers & BLOCKER_CAPTURE));
}

SCENARIO(memory_in_a_locality_domain_is_its_gpus_and_stays_there) {
    begin();
    int (*create)(handle *, size_t, const int *, uint64_t) = look_up("cuMemCreate", 12000);
    const int in_second_domain[8] = {1, 0, 6, 0x100};
    handle memory;
    SUCCEEDS(create(&memory, 4 << 20, in_second_domain, 0));
    EQUAL(shared_page->gpus[0].bytes, 4 << 20);
    EQUAL(shared_page->gpus[0].movable_bytes, 0);
}
