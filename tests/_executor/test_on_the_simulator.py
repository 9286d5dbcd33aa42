"""Streams, events, pinned copies and several GPUs, through the simulated driver.

Nothing takes time there, so a busy stream is imitated by having `cuStreamQuery` say "not ready".
"""

import ast
import sys
import textwrap
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
PRELUDE = """
import threading, time, numpy, elbowroom
from _executor.helpers import *
from _executor.programs.stand_ins import *
"""
BUSY = "cuStreamQuery:1+:600"
each_framework = pytest.mark.parametrize("install", ["install_cupy()", "install_torch()"])


def start(machine, text, gpus="2x1G", fail=None, prefix=()):
    machine.environ["ELBOWROOM_SIMULATE"] = gpus
    variables = {"PYTHONPATH": str(TESTS), "_ELBOWROOM_SIM_FAIL": fail}
    return machine.spawn(*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(text), env=variables)


def evaluate(machine, text, **how):
    return ast.literal_eval(start(machine, text, **how).succeeds().out)


@pytest.mark.parametrize("install", ["None", "install_cupy()", "install_torch()"])
def test_random_graphs_on_two_gpus_and_every_shelf(machine, install):
    text = f"""
        import gc
        from _executor.programs import graphs
        gc.freeze()
        place = OnTheGpus({install})
        peers = spy("cuMemcpyPeerAsync")
        print((sorted(graphs.check_on_all_devices(place)), bool(peers)))
    """
    assert evaluate(machine, text, fail=BUSY) == (["disk", "pageable", "pinned"], True)


def test_the_default_is_the_current_gpu_or_else_the_cpu(machine):
    text = """
        use(1)
        print(elbowroom.Executor().submit(current).result())
        try:
            elbowroom.Executor(device=2)
        except ValueError as error:
            sys.exit(error)
    """
    program = start(machine, text).end()
    assert (program.out, program.err) == (
        "1\n",
        "there is no cuda:2; this process sees only cuda:0 to cuda:1\n",
    )
    text = (
        "import numpy; from elbowroom import Executor as E; print(E().put(numpy.ones(1)).device); E(device=0)"
    )
    program = machine.spawn(sys.executable, "-c", text, env={"_ELBOWROOM_SIM_FAIL": "cuInit:1+:100"}).end()
    assert program.out == "cpu\n" and 'CUDA_ERROR_NO_DEVICE); give device="cpu"' in program.err


@each_framework
def test_tasks_that_outnumber_the_gpu_all_finish(machine, install):
    text = f"""
        Kind = {install}
        def task(mebibytes):
            block = Kind(mebibytes * MIB)
            time.sleep(0.02)
            return Kind(8), Stream.current().ptr, threading.get_ident()
        with elbowroom.Executor(50) as ex:
            results = list(ex.map(task, [8, 60, 8, 8, 150] * 10))
            figures = ex.stats()
        print((len(results), all(stream for _, stream, _ in results), figures["peak_running"]))
    """
    count, has_streams, peak = evaluate(machine, text, gpus="256M")
    assert (count, has_streams) == (50, True) and peak > 1


@each_framework
def test_a_footprint_is_learned_and_workers_are_counted(machine, install):
    text = f"""
        Kind = {install}
        ex = elbowroom.Executor(50, memory="500M")
        def task(rows):
            Kind(80 * MIB), Kind(10 * MIB)
        use(0)
        print((ex.capacity(task, Kind(MIB)), ex._frontend.engine.budgets[0].worker_cost_bytes // MIB))
    """
    count, cost = evaluate(machine, text)
    assert 24 <= cost <= 28 and count == 4


def test_no_task_waits_long_for_a_worker_that_is_slow_to_make_its_handles(machine):
    text = """
        install_cupy()
        ex, gate = elbowroom.Executor(4), Gate()
        first = ex.submit(threading.get_ident).result()
        sys.modules["cupy"].cuda.device.get_cublas_handle = gate
        futures = [ex.submit(lambda: (gate.reached(), threading.get_ident())[1]) for _ in range(8)]
        print({each.result(PATIENCE / 2) for each in futures} == {first})
        gate.open()
    """
    assert evaluate(machine, text)


def test_new_workers_get_a_quiet_gpu_on_which_to_make_their_handles(machine):
    """Here a handle needs 30 ms with no task running, and the first worker alone would leave no such gap."""
    text = """
        install_cupy()
        ex, ended_at = elbowroom.Executor(4), [0]
        def task(_):
            ended_at[0] = time.monotonic() + 0.1
            time.sleep(0.1)
            return threading.get_ident()
        def make_handle():
            until(lambda: time.monotonic() > ended_at[0] + 0.03)
        ex.submit(int).result()
        sys.modules["cupy"].cuda.device.get_cublas_handle = make_handle
        print(len(set(ex.map(task, range(16)))))
    """
    assert evaluate(machine, text) == 4


def test_workers_are_added_together_once_the_callers_stream_has_passed(machine):
    text = """
        install_cupy()
        use(0)
        ex, warming, running = elbowroom.Executor(4), threading.Barrier(3), threading.Barrier(4)
        ex.submit(int).result()
        sys.modules["elbowroom._executor.policy.scheduler"].STALL_SECONDS = 2 * PATIENCE
        sys.modules["cupy"].cuda.device.get_cublas_handle = lambda: warming.wait(PATIENCE / 2)
        print(sorted(ex.map(lambda _: running.wait(PATIENCE / 2), range(4))))
    """
    assert evaluate(machine, text, fail=BUSY) == [0, 1, 2, 3]


@each_framework
@pytest.mark.parametrize("pause_s", [0, 0.005])
def test_calls_beside_a_long_kernel_start_no_thread(machine, install, pause_s):
    text = f"""
        Kind = {install}
        use(0)
        ex, kernel, loaded = elbowroom.Executor(), threading.Event(), driver.load()
        sys.modules["elbowroom._executor.policy.scheduler"].STALL_SECONDS = 2 * PATIENCE
        loaded.cuEventQuery = lambda _: 0 if kernel.is_set() else 600
        loaded.cuEventSynchronize = lambda _: 0 if kernel.wait(PATIENCE) else 999
        array, added = Kind(MIB), []
        for _ in range(3):
            kernel.clear()
            before, futures = set(threading.enumerate()), []
            for _ in range(20):
                futures.append(ex.submit(id, (handle := ex.put(array)).read))
                handle.free()
                time.sleep({pause_s})
            added.append(len(set(threading.enumerate()) - before))
            assert not any(each.done() for each in futures)
            kernel.set()
            [each.result(PATIENCE) for each in futures]
        print(added[1:])
    """
    assert evaluate(machine, text, fail=BUSY) == [0, 0]


def test_a_task_whose_worker_is_still_warming_can_be_cancelled(machine):
    text = """
        install_cupy()
        gate = sys.modules["cupy"].cuda.device.get_cublas_handle = Gate()
        future = (ex := elbowroom.Executor()).submit(int)
        gate.reached()
        running = ex.stats()["running"]
        ex.shutdown(wait=False, cancel_futures=True)
        gate.open()
        print((running, future.cancelled()))
    """
    assert evaluate(machine, text) == (0, True)


@pytest.mark.parametrize("before", ["None", "install_cupy(); sys.modules['cupy'].empty = None"])
def test_a_workers_cost_is_measured_again_if_the_first_could_not_tell(machine, before):
    text = f"""
        {before}
        (ex := elbowroom.Executor(2)).submit(int).result()
        install_cupy()
        vars(sys.modules["elbowroom._runtime.frameworks"].CUPY).pop("module", None)
        barrier = threading.Barrier(2)
        list(ex.options(memory=0).map(lambda _: barrier.wait(), range(2)))
        print(ex._frontend.engine.budgets[0].worker_cost_bytes // MIB)
    """
    assert 24 <= evaluate(machine, text) <= 28


@each_framework
@pytest.mark.parametrize(("memory", "made"), [("1G", 2), ("90M", 0)])
def test_in_little_room_only_the_first_worker_makes_handles_in_advance(machine, install, memory, made):
    text = f"""
        {install}
        ex, barrier = elbowroom.Executor(3, memory="{memory}").options(memory=0), threading.Barrier(3)
        print(sorted(ex.map(lambda _: (barrier.wait(), len(this.handles))[1], range(3))))
    """
    assert evaluate(machine, text) == [made, made, 2]


def test_handles_that_pytorch_hands_on_do_not_make_workers_seem_free(machine):
    text = """
        install_torch()
        sys.modules["torch"].linalg.cholesky_ex = lambda _: None
        (ex := elbowroom.Executor()).submit(int).result()
        print(ex._frontend.engine.budgets[0].worker_cost_bytes // MIB)
    """
    assert evaluate(machine, text) == 256


def test_a_task_that_needs_the_whole_gpu_gets_the_workers_share_too(machine):
    text = """
        Kind = install_cupy()
        ex, barrier = elbowroom.Executor(4), threading.Barrier(4)
        list(ex.map(lambda _: barrier.wait(), range(4)))
        use(0)
        handle = ex.put(Kind(40 * MIB))
        print(ex.submit(lambda: Kind(190 * MIB).nbytes // MIB).result())
    """
    assert evaluate(machine, text, gpus="256M") == 190


@each_framework
def test_a_task_waits_for_the_callers_stream_and_ends_with_its_own(machine, install):
    text = f"""
        Kind = {install}
        use(0)
        (mine := Stream()).use()
        ex = elbowroom.Executor()
        ex.submit(int).result()
        noted = spy("cuEventRecord", "cuEventSynchronize", "cuStreamSynchronize", "cuStreamWaitEvent")
        result = ex.submit(lambda: noted.append(("task", Stream.current().ptr)) or Kind(8)).result()
        (_, event, stream), waited, (_, own), drained = noted
        assert (waited, drained) == (("cuEventSynchronize", event), ("cuStreamSynchronize", own))
        assert stream == mine.ptr and own not in (0, mine.ptr)
        if Kind is Tensor:
            print(result.data.recorded == mine.ptr)
        else:
            del result
            until(lambda: len(noted) == 6)
            event = noted[4][1]
            print(noted[4:] == [("cuEventRecord", event, mine.ptr), ("cuStreamWaitEvent", own, event, 0)])
    """
    assert evaluate(machine, text, fail=BUSY)


def test_one_worker_spins_for_a_stream_and_does_not_hold_up_one_whose_mark_has_passed(machine):
    text = """
        install_cupy()
        use(0)
        ex, barrier, gate = elbowroom.Executor(2), threading.Barrier(2), Gate()
        list(ex.map(lambda _: barrier.wait(), range(2)))
        loaded, spinning, asked, passed = driver.load(), [], [], set()
        loaded.cuEventQuery = lambda event: 0 if event in passed else asked.append(event) or 600
        loaded.cuEventSynchronize = lambda event: event not in passed and (spinning.append(event) or gate())
        first = ex.submit(int)
        gate.reached()
        second = ex.options(memory=0).submit(int)
        passed.update(until(lambda: len(asked) > 2 and set(asked) - set(spinning)))
        print((second.result(PATIENCE / 2), first.done(), len(spinning)))
        gate.open()
    """
    assert evaluate(machine, text, fail=BUSY) == (0, False, 1)


def test_tasks_that_come_one_by_one_all_use_the_oldest_workers_stream(machine):
    text = """
        install_cupy()
        ex, barrier = elbowroom.Executor(4), threading.Barrier(4)
        names = list(ex.map(lambda _: (barrier.wait(), threading.current_thread().name)[1], range(4)))
        until(lambda: not ex._frontend.engine._scheduler.busy)
        print(ex.submit(lambda: threading.current_thread().name).result() == min(names))
    """
    assert evaluate(machine, text)


def test_a_handle_is_kept_until_its_copy_has_ended(machine):
    text = """
        Kind = install_cupy()
        use(0)
        ex, answers = elbowroom.Executor(), [600]
        driver.load().cuEventQuery = lambda _: answers[0]
        ex.put(Kind(8 * MIB)).free()
        before = ex.stats()["resident_bytes"], held_bytes(0)
        answers[0] = 0
        until(lambda: held_bytes(0) == 0)
        print(before)
    """
    assert evaluate(machine, text, fail=BUSY) == (8 << 20, 8 << 20)


def test_in_steady_state_nothing_is_pinned_unpinned_or_created(machine):
    text = """
        install_cupy()
        from elbowroom._executor.data import put_get
        from elbowroom._executor.storage import tiers
        put_get._WORTH_PINNING_BYTES = tiers._SLAB_BYTES = 64 * KIB
        ex = elbowroom.Executor(1, memory="256K")
        def cycle(count):
            for n in range(count):
                handles = [ex.put(numpy.zeros(64 * KIB + 4096 * (n % 5), "u1")) for _ in range(4)]
                for each in handles * 2:
                    ex.options(memory=0).submit(lambda a: a.fill(1), each.write).result()
        cycle(10)
        noted = spy("cuMemHostAlloc", "cuMemFreeHost", "cuEventCreate", "cuStreamCreate")
        cycle(20)
        print((noted, ex.stats()["evictions"] > 100))
    """
    noted, has_spilt = evaluate(machine, text, fail=BUSY)
    assert has_spilt and len(noted) < 20 and "cuMemFreeHost" not in str(noted)  # a race may set a peak


def test_placement(machine):
    text = """
        Kind = install_cupy()
        ex, ones = elbowroom.Executor(device=["cuda:0", "cuda:1"]), numpy.ones(1000)
        def where(*arrays):
            assert all(each.data.device_id == current() for each in arrays)
            return current()
        left, right = ([ex.put(ones, group=name) for _ in range(3)] for name in ("left", "right"))
        moved = left[0].to("cuda:1")
        use(1)
        barrier, scheduler = threading.Barrier(2), ex._frontend.engine._scheduler
        print((
            [each.device for each in (*left, *right, moved)],
            [ex.submit(where, *arguments).result() for arguments in (
                [left[0].read], [moved.read], [Kind(8)], [left[1].read, left[2].read, right[0].write],
            )],
            until(lambda: not scheduler.busy)
            and sorted(ex.map(lambda _: (barrier.wait(), current())[1], range(2))),
            float(moved.get().sum()),
        ))
    """
    assert evaluate(machine, text) == (["cuda:0"] * 3 + ["cuda:1"] * 4, [0, 1, 1, 1], [0, 1], 1000)


def test_managed_memory_is_advised_and_prefetched(machine):
    text = """
        Kind = install_cupy()
        use(1)
        noted, managed = spy("cuMemAdvise", "cuMemPrefetchAsync"), Kind(MIB, is_managed=True)
        ex = elbowroom.Executor(device="all")
        stream = ex.submit(lambda *_: Stream.current().ptr, managed, Kind(MIB)).result()
        at = managed.data.ptr
        print(noted == [("cuMemAdvise", at, MIB, 3, 1), ("cuMemPrefetchAsync", at, MIB, 1, stream)])
    """
    assert evaluate(machine, text)


def test_handles_give_way_to_the_programs_own_allocation(machine):
    text = """
        Kind = install_cupy()
        use(0)
        ex = elbowroom.Executor()
        handles = [ex.put(Kind(10 * MIB)) for _ in range(3)]
        mine = Kind(38 * MIB)
        print(ex.stats()["pinned_bytes"] // MIB)
    """
    assert evaluate(machine, text, gpus="64M") == 30


def test_an_error_that_shows_only_in_the_stream_breaks_the_executor(machine):
    text = """
        ex, gate = elbowroom.Executor(1), Gate()
        def launch():
            gate()
            driver.load().cuStreamSynchronize = lambda _: 700
        futures = [ex.submit(launch), ex.submit(int)]
        gate.open()
        print([repr(each.exception()) for each in futures])
    """
    guilty, queued = evaluate(machine, text, fail=BUSY)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in guilty and "BrokenExecutor" in queued and "launch()" in queued


def test_under_the_governor_it_narrows_for_a_neighbour_and_widens_again(machine):
    text = """
        import itertools
        Kind = install_cupy()
        ex, gauge = elbowroom.Executor(4).options(memory="120M"), Gauge()
        use(0)
        idle, budget, yielded = ex.put(Kind(200 * MIB)), ex._frontend.engine.budgets[0], set()
        def task(_):
            with gauge.holding(1):
                block = Kind(120 * MIB)
                yielded.add(budget.is_yielding)
                time.sleep(0.05)
                return gauge.level
        levels = ex.map(task, itertools.count(), buffersize=8)
        assert 4 in levels
        print("wide", flush=True)
        while set(itertools.islice(levels, 6)) != {1} or True not in yielded:
            pass
        print("narrow", flush=True)
        assert 4 in levels and not ex.stats()["resident_bytes"]
        print("wide again", flush=True)
    """
    program = start(machine, text, gpus="1G", prefix=("elbowroom", "run", "--vram", "1M", "--"))
    program.prints("wide")
    neighbour = machine.holder(780)
    program.prints("narrow")
    neighbour.succeeds()
    program.prints("wide again").succeeds()


def test_memory_that_has_overflowed_counts_as_used(machine):
    """The rest of the GPU is kept by a parked job's context."""
    machine.environ["ELBOWROOM_SIMULATE"] = "1G"
    machine.holder(100)
    machine.elbowroom("park", "1").succeeds()
    text = """
        Kind = install_cupy()
        [device] = elbowroom.Executor(1)._frontend.engine.devices
        use(0)
        before_bytes, block = device.used_bytes(), Kind(1000 * MIB)
        print((device.used_bytes() - before_bytes) // MIB)
    """
    program = start(machine, text, gpus="1G", prefix=("elbowroom", "run", "--vram", "1M", "--")).succeeds()
    assert program.out == "1000\n" and "in place of memory" in program.err


def test_a_small_task_does_not_get_to_cut_up_a_large_ones_cached_block(machine):
    text = """
        install_cupy()
        ex, both = elbowroom.Executor(2), threading.Barrier(2)
        list(ex.options(memory="1M").map(lambda _: both.wait(30), range(2)))
        def look():
            return emptied.count(Stream.current().ptr)
        counts = []
        for memory in ("600M", "590M", "1M", "1M"):
            counts.append(ex.options(memory=memory).submit(look).result())
            while ex._frontend.engine._scheduler.busy:  # so that the same worker is next
                time.sleep(0.001)
        print(counts)
    """
    assert evaluate(machine, text, gpus="1G") == [0, 0, 1, 1]
