/* What rules out moving a process's memory. */
#include <dlfcn.h>
#include <sys/mman.h>

#include "stage.h"

static void expect_blocked(enum park_blocker blocker) {
    EQUAL(order(ORDER_PARK, ALL), OUTCOME_IGNORED);
    EQUAL(shared_page->residency, RESIDENCY_RESIDENT);
    EQUAL(shared_page->park_blockers, blocker);
}

static void expect_the_drivers_own_memory(enum park_blocker blocker) {
    begin();
    EQUAL(shared_page->park_blockers, blocker);
    struct data plain = data_plain(4 * MIB + 8), pooled = data_pooled(4 * MIB, 0);
    EQUAL(counted(), 8 * MIB + 8);
    EQUAL(COUNTS.movable_bytes, 0);
    SUCCEEDS(bare.IpcGetMemHandle(&(struct ipc_handle){{0}}, plain.address));
    expect_blocked(blocker);
    data_check(plain), data_check(pooled);
}

SCENARIO(a_job_can_opt_out) {
    set_variable("_ELBOWROOM_NO_PARK", "1");
    expect_the_drivers_own_memory(BLOCKER_OPTED_OUT);
}

SCENARIO(a_rank_that_sees_several_gpus_keeps_the_drivers_memory) {
    see_both_gpus();
    expect_the_drivers_own_memory(BLOCKER_SEVERAL_GPUS);
}

SCENARIO(so_does_a_process_whose_gpus_lack_peer_access) {
    set_variable("CUDA_VISIBLE_DEVICES", "0,1");
    set_variable("_ELBOWROOM_SIM_LACKS", "peer-access");
    expect_the_drivers_own_memory(BLOCKER_SEVERAL_GPUS);
}

static void run_under_tool(const char *variable) {
    set_variable(variable, "1");
    expect_the_drivers_own_memory(BLOCKER_TOOL);
}

SCENARIO(a_process_under_a_tool_keeps_the_drivers_memory) {
    in_own_process(run_under_tool, "CUDA_INJECTION64_PATH");
    in_own_process(run_under_tool, "NV_SANITIZER_INJECTION_PORT_BASE");
    in_own_process(run_under_tool, "NV_NSIGHT_INJECTION_PORT_BASE");
}

static void run_without(const char *capability) {
    set_variable("_ELBOWROOM_SIM_LACKS", capability);
    expect_the_drivers_own_memory(BLOCKER_UNSUPPORTED);
}

SCENARIO(a_gpu_that_lacks_something_keeps_the_drivers_memory) {
    in_own_process(run_without, "virtual-memory");
    in_own_process(run_without, "fd-handles");
    in_own_process(run_without, "own-memory");
}

SCENARIO(a_gpu_needs_no_rdma_and_no_registered_memory) {
    set_variable("_ELBOWROOM_SIM_LACKS", "rdma");
    inject("cuMemHostRegister:1+");
    begin();
    struct data data = data_plain(4 * MIB);
    park(ALL);
    EQUAL(COUNTS.swapped_bytes, data.bytes);
    restore(0);
    data_check(data);
}

SCENARIO(a_video_decoder_rules_out_moving_what_was_allocated_before) {
    begin();
    struct data data = data_plain(4 * MIB);
    CHECK(dlopen(VIDEO_DECODER, RTLD_NOW));
    expect_blocked(BLOCKER_DIRECT_ACCESS);
    data_check(data);
    SUCCEEDS(cu.MemFree(data.address));
    EQUAL(counted(), 0);
}

SCENARIO(an_open_rdma_device_rules_out_parks_and_promotions_but_no_restore) {
    begin();
    struct data data = data_plain(2 * BLOCK_BYTES);
    park(ALL);
    CHECK(memfd_create("/dev/infiniband/uverbs0", 0) >= 0); /* the shim goes by the descriptor's name */
    restore(BLOCK_BYTES);
    expect_blocked(BLOCKER_DIRECT_ACCESS);
    EQUAL(order(ORDER_PROMOTE, ALL), OUTCOME_IGNORED);
    data_check(data);
}

SCENARIO(a_capture_rules_parking_out_while_it_lasts) {
    begin();
    handle stream = create_stream(), graph;
    SUCCEEDS(cu.StreamBeginCapture(stream, CAPTURE_GLOBAL));
    expect_blocked(BLOCKER_CAPTURE);
    SUCCEEDS(cu.StreamEndCapture(stream, &graph));
    park(ALL);
}

SCENARIO(a_broken_context_is_not_parked_again) {
    begin();
    allocate(4 * MIB);
    start_work(8, 0, 0);
    expect_blocked(BLOCKER_REFUSED);
    EQUAL(cu.CtxSynchronize(), ILLEGAL_ADDRESS);
}

SCENARIO(nccl_links_a_process_and_does_not_rule_parking_out) {
    begin();
    handle stream = create_stream();
    CHECK(!shared_page->is_linked);
    SUCCEEDS(from_nccl(cu.StreamCreate, &stream));
    CHECK(shared_page->is_linked);
    park(ALL);
}

SCENARIO(so_does_nccl_that_is_linked_statically_once_a_communicator_asks_about_its_kernels) {
    begin();
    handle module, old, kernel, function;
    int value;
    SUCCEEDS(cu.ModuleLoadData(&module, "image"));
    SUCCEEDS(
        cu.ModuleGetFunction(&old, module, "_Z42ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t12ncclWorkElem"));
    SUCCEEDS(cu.LibraryGetKernel(&kernel, module, "_Z21ncclDevKernel_GenericP11ncclDevCommmP8ncclWork"));
    SUCCEEDS(cu.KernelGetFunction(&function, kernel));
    SUCCEEDS(cu.FuncGetAttribute(&value, 0, load_kernel()));
    CHECK(!shared_page->is_linked);

    SUCCEEDS(cu.FuncGetAttribute(&value, 0, old));
    CHECK(atomic_exchange(&shared_page->is_linked, 0));
    SUCCEEDS(cu.KernelGetAttribute(&value, 0, kernel, 0));
    CHECK(atomic_exchange(&shared_page->is_linked, 0));
    SUCCEEDS(cu.FuncGetAttribute(&value, 0, function));
    CHECK(shared_page->is_linked);
}
