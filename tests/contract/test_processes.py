"""Several processes on one GPU: sharing it, dying, forking, and being checkpointed."""

import pytest
from contract.remote import MIB, eventually, fails

SIZE = 256 * MIB


def test_a_full_gpu_refuses_everyone_until_its_holder_is_killed(gpu, machine):
    holder, newcomer, before = machine.start(), machine.start(), gpu.free_bytes()
    newcomer.with_driver()
    holder.with_context().fill_gpu()
    assert gpu.free_bytes() < SIZE
    with fails("OUT_OF_MEMORY"):
        gpu.cuMemAlloc(SIZE)
    with fails("OUT_OF_MEMORY"):
        newcomer.cuDevicePrimaryCtxRetain(0)

    holder.popen.kill()  # and not waited for: a zombie holds nothing
    assert eventually(lambda: gpu.free_bytes() >= before - 16 * MIB)
    newcomer.with_context().cuMemAlloc(SIZE)


def test_only_a_child_forked_before_initialisation_can_use_the_driver(machine):
    parent = machine.start()
    assert parent.in_forked_child(["cuInit", 0], ["cuDeviceGetCount"]) == [None, None]
    parent.with_context()
    _, error = parent.in_forked_child(["cuInit", 0], ["cuMemAlloc", MIB])
    assert error is not None
    assert parent.cuMemAlloc(MIB)


def test_a_checkpoint_frees_the_gpu_and_a_restore_brings_the_data_back(gpu, machine):
    if gpu.cuDriverGetVersion() < 12080:
        pytest.skip("checkpoints need driver 570 or later")
    target = machine.start().with_context()
    address = target.cuMemAlloc(SIZE)
    target.cuMemcpyHtoD(address, b"kept", 4)
    before = gpu.free_bytes()

    def state():
        return gpu.cuCheckpointProcessGetState(target.pid).removeprefix("CU_PROCESS_STATE_")

    assert state() == "RUNNING"
    with fails():
        gpu.cuCheckpointProcessCheckpoint(target.pid, None)
    gpu.cuCheckpointProcessLock(target.pid, {"struct": "CUcheckpointLockArgs", "timeoutMs": 10_000})
    assert state() == "LOCKED"
    target.begin("read", address, 4)

    gpu.cuCheckpointProcessCheckpoint(target.pid, None)
    assert state() == "CHECKPOINTED"
    assert eventually(lambda: gpu.free_bytes() >= before + SIZE)
    with fails():
        gpu.cuCheckpointProcessUnlock(target.pid, None)

    gpu.cuCheckpointProcessRestore(target.pid, None)
    assert state() == "LOCKED"
    assert gpu.free_bytes() == pytest.approx(before, abs=SIZE / 4)
    assert not target.answers_within(0.1)
    gpu.cuCheckpointProcessUnlock(target.pid, None)
    assert target.finish() == b"kept"
