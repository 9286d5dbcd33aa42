"""Checks of the Executor and its handles with a real framework: `executing.py LIBRARY CHECK...`.

Each prints a line of JSON. With `numpy` they run on the CPU, which only checks the checks.
"""

import faulthandler
import itertools
import json
import os
import sys
import threading
import time
import traceback
import types
from concurrent.futures import BrokenExecutor
from pathlib import Path

import numpy

sys.path.append(str(Path(__file__).resolve().parents[3] / "benchmarks"))

from libraries import GIB, LIBRARIES, MIB, cuda

import elbowroom

PATIENCE_SECONDS = 40


def executor(*positional, **named):
    return elbowroom.Executor(*positional, device=library.device, **named)


def block(size_bytes):
    return library.zeros(size_bytes // 4)


def value_of(array):
    values = library.to_host(array) if not isinstance(array, numpy.ndarray) else array
    assert values.min() == values.max(), f"torn: {values.min()} to {values.max()}"
    return float(values.flat[0])


def add(target, amount):
    target += amount


def fifty_svds_in_a_gibibyte():
    values = numpy.random.default_rng(0).random((500, 500), "f4")
    matrices = [library.from_host(values * n) for n in range(1, 51)]
    wanted = library.to_host(library.svdvals(matrices[0]))
    with library.leaving(GIB), executor(50) as ex:
        for n, got in enumerate(ex.map(library.svdvals, matrices), 1):
            numpy.testing.assert_allclose(library.to_host(got) / n, wanted, atol=1e-3 * wanted[0])
    return ex.stats()


def four_threads_that_each_need_thirty_percent():
    def task(number):
        scratch = block(int(0.3 * room_bytes))
        time.sleep(0.3)
        return number + float(scratch[-1])

    room_bytes = 64 * MIB if library.device == "cpu" else 8 * GIB
    with library.leaving(room_bytes), executor(4) as ex:
        assert list(ex.map(task, range(4))) == [0, 1, 2, 3]
    return ex.stats()


def tasks_that_change_their_input_and_grow_in_steps_are_called_once():
    """Each needs 75% of the room, and only after a pause in which all look small."""

    def task(array):
        calls.append(1)
        array *= 2
        time.sleep(0.4)
        held = []
        for _ in range(5):
            held.append(block(int(0.15 * room_bytes)))
            time.sleep(0.03)
        return value_of(array)

    calls, room_bytes = [], 64 * MIB if library.device == "cpu" else 4 * GIB
    arrays = [block(4096) + 4 for _ in range(5)]
    with library.leaving(room_bytes), executor() as ex:
        assert list(ex.map(task, arrays)) == [8] * 5 and len(calls) == 5
    return ex.stats()


def a_failed_allocation_waits_for_a_task_to_end():
    """The holder's memory is not the framework's, so the other task learns of it only by failing."""

    def holder():
        with library.leaving(256 * MIB):
            holding.set()
            while not ex.stats()["waits"]:
                time.sleep(0.01)

    def waiter(array):
        array *= 2
        holding.wait()
        return value_of(array + block(GIB)[:1024])

    holding = threading.Event()
    with library.leaving(4 * GIB), executor(2) as ex:
        declared = ex.options(memory="1100M")
        futures = declared.submit(waiter, block(4096) + 4), declared.submit(holder)
        assert [each.result() for each in futures] == [8, None]
    return ex.stats()


def sizes_that_the_arguments_do_not_show_all_finish():
    def task(number):
        calls.append(number)
        held = [block(sizes[number] // 4) for _ in range(4)]
        time.sleep(0.02)
        return sum(float(each[-1]) for each in held)

    calls, rng = [], numpy.random.default_rng(0)
    sizes = {f"{n}": int(MIB * rng.choice([8, 8, 8, 8, 400, 1500, 2600])) for n in range(120)}
    with library.leaving(4 * GIB), executor() as ex:
        assert list(ex.map(task, sizes)) == [0] * 120 and sorted(calls) == sorted(sizes)
    return ex.stats()


def a_librarys_own_allocation_waits_in_the_shim():
    def task(_):
        both.wait()
        address = cuda("cuMemAlloc", 3 * GIB)
        while not ex.stats()["waits"]:
            time.sleep(0.01)
        cuda("cuMemFree", address)

    both = threading.Barrier(2)
    with library.leaving(4 * GIB), executor(2) as ex:
        list(ex.options(memory=0).map(task, range(2)))
    assert ex.stats()["waits"]
    return ex.stats()


def backward_passes_wait_for_each_other():
    torch = library.xp

    def train(weights):
        time.sleep(0.3)
        layers = [torch.full((64 * MIB,), 1.0, device="cuda", requires_grad=True) for _ in range(4)]
        (weights * sum(each[:8].sum() for each in layers)).sum().backward()
        return float(weights.grad.sum())

    weights = [torch.ones(2, device="cuda", requires_grad=True) for _ in range(6)]
    with library.leaving(3 * GIB), executor() as ex:
        assert list(ex.map(train, weights)) == [64] * 6
    return ex.stats()


def no_attempt_is_repeated_on_a_changed_array():
    def run(change, array):
        def task(nested):
            calls.append(1)
            if len(calls) == 1:
                change(nested["arrays"][0])
                block(1024 * GIB)

        calls = []
        return ex.options(retry=True).submit(task, {"arrays": [array]}).exception(), len(calls)

    def raw(array):
        return array.data if library.name == "torch" else array

    changes = (
        lambda a: raw(a).__imul__(2),
        lambda a: raw(a)[-1:].__iadd__(1),
        lambda a: raw(a).__imul__(-1),
    )
    with executor() as ex:
        for dtype, step, count in itertools.product(("f4", "f8", "i1", "f2"), (1, 3), (5, 1 << 22)):
            array = library.from_host(numpy.ones(count, dtype))[::step]
            assert run(len, array) == (None, 2), (dtype, step, count)
            for change in changes:
                array = library.from_host(numpy.ones(count, dtype))[::step]
                error, calls = run(change, array)
                assert calls == 1 and "changed an array" in str(error), (dtype, step, count, error)
        ex.capacity(add, array := block(64), 1)
        assert value_of(array) == 0


def a_handle_that_is_misused_is_an_error():
    with executor() as ex:
        read, written, total = (ex.put(block(4 * MIB) + 1) for _ in range(3))
        assert ex.submit(value_of, read.read).result() == 1
        assert "had it to read" in str(ex.submit(add, read.read, 1).exception())
        assert "wrote nothing" in str(ex.submit(lambda a: a * 2, written.write).exception())
        assert "wrote nothing" in str(ex.submit(lambda a: a + 2, total.reduce()).exception())
        for handle in (read, written, total):
            numpy.testing.assert_raises(RuntimeError, handle.get)


def an_input_from_the_callers_stream_is_complete():
    with executor() as ex, library.new_stream()():
        array = block(4 * MIB)
        for expected in (1, 2):  # the first round loads kernels, which may wait for the device
            library.spin(0.2)
            array += 1
            assert ex.submit(value_of, array).result() == expected


def a_result_is_not_reused_while_the_caller_reads_it():
    def filled(value):
        array = block(32 * MIB)
        array += value
        return types.SimpleNamespace(array=array)

    with executor(1) as ex, library.new_stream()():
        for _ in range(2):
            copy, result = block(32 * MIB), ex.submit(filled, 1).result().array
            dropped = threading.Event()
            overwriting = ex.submit(lambda dropped=dropped: dropped.wait() and filled(7))
            library.spin(0.2)
            copy += result
            del result
            dropped.set()
            overwriting.result()
            assert value_of(copy) == 1


def a_size_is_learned_and_the_programs_peak_is_kept():
    def task(size_bytes):
        scratch = block(size_bytes)
        scratch += 1
        time.sleep(0.05)

    read_peak = library.xp.cuda.max_memory_allocated if library.name == "torch" else int
    unit_bytes = 64 * MIB if library.device == "cpu" else 2 * GIB
    block(8 * unit_bytes)
    peak_bytes = read_peak()
    with executor(16, memory=int(4.9 * unit_bytes)) as ex:
        counts = ex.capacity(task, unit_bytes), ex.capacity(task, 2 * unit_bytes)
    assert counts == (4, 2), (counts, ex.stats())
    assert read_peak() == peak_bytes


def what_does_not_fit_is_split_or_explained():
    def task(rows):
        return [len(rows) + int(block(len(rows) * GIB)[0])]

    with library.leaving(3 * GIB), executor() as ex:
        halve = ex.options(split=lambda rows: (rows[: len(rows) // 2], rows[len(rows) // 2 :]))
        assert halve.submit(task, [0] * 8).result() == [2] * 4
        error = ex.submit(task, [0] * 8).exception()
    assert isinstance(error, MemoryError) and "needed at least 8.0 GiB" in str(error), repr(error)


def a_destroyed_context_fails_the_queue():
    def culprit():
        submitted.wait()
        if library.name == "torch":
            library.zeros(4)[library.from_host(numpy.array([99]))]
        else:
            library.xp.RawKernel('extern "C" __global__ void k(int *p) { *p = 1; }', "k")(
                (1,), (1,), (numpy.int64(8),)
            )

    submitted, ex = threading.Event(), executor(1)
    _, queued = ex.submit(culprit), ex.submit(int)
    submitted.set()
    assert isinstance(error := queued.exception(), BrokenExecutor) and "culprit()" in str(error), repr(error)


def handles_survive_every_shelf():
    ex = executor(memory="64M")
    spill = ex._frontend.engine.spill
    if library.device != "cpu":
        spill.pinned.limit_bytes = spill.pageable.limit_bytes = 64 * MIB
    with ex:
        handles = [ex.put(block(20 * MIB) + n if n % 2 else numpy.full(5 * MIB, n, "f4")) for n in range(16)]
        total, least = ex.put(block(4)), ex.put(block(4) + 99)
        for handle in handles * 2:
            ex.submit(add, handle.write, 1)
            ex.submit(lambda part, array: add(part, array[-1]), total.reduce("sum"), handle.read)
            ex.submit(lambda part, array: part.__setitem__(..., array[:1]), least.reduce("min"), handle.read)
    assert [value_of(each.get()) for each in handles] == list(range(2, 18))
    assert (value_of(total.get()), value_of(least.get())) == (sum(range(1, 17)) + sum(range(2, 18)), 1)
    assert ex.stats()["disk_bytes"]


def a_handle_freed_before_its_copy_has_run_harms_nothing():
    with executor() as ex, library.new_stream()():
        ones, twos = block(8 * MIB) + 1, numpy.full(2 * MIB, 2, "f4")
        for _ in range(2):
            kept = ex.put(twos)
            library.spin(0.2)
            ex.put(ones).free()
            other = threading.Thread(target=lambda kept=kept: ex.submit(add, kept.write, 1).result())
            other.start()
            other.join()
            library.drain()
            assert value_of(kept.get()) == 3


def snapshots_are_never_torn():
    def advance(array):
        for part in array.reshape(8, -1):
            library.spin(0.0003)
            part += 1

    with executor() as ex:
        handle, seen = ex.put(block(8 * MIB)), [0]
        for _ in range(400):
            last = ex.submit(advance, handle.write)
        while not last.done():
            seen.append(value_of(handle.snapshot()))
        assert seen == sorted(seen) and len(set(seen)) > 5 and value_of(handle.get()) == 400, seen


def a_merge_of_the_users_own_keeps_every_value():
    square = numpy.arange(1 << 20, dtype="i4").reshape(1024, 1024)
    wide = library.from_host(numpy.array([200]))
    with executor() as ex:
        turned, narrow = (ex.put(library.from_host(each)) for each in (square, numpy.ones(1, "i1")))
        ex.submit(add, turned.reduce(lambda total, _: total.T, 0), 1)
        ex.submit(add, narrow.reduce(lambda total, _: total + wide, 0), 1)
    assert (library.to_host(turned.get()) == square.T).all()
    numpy.testing.assert_raises_regex(RuntimeError, "returned 201", narrow.get)
    assert value_of(narrow.snapshot()) == 1


def managed_memory_is_advised():
    from cuda.bindings import driver

    cupy, size_bytes = library.xp, 8 * MIB
    array = cupy.ndarray(size_bytes // 4, "f4", cupy.cuda.malloc_managed(size_bytes))
    with executor() as ex:
        ex.submit(array.__class__.fill, array, 3).result()
    kinds = driver.CUmem_range_attribute
    for kind in (
        kinds.CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION,
        kinds.CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION,
    ):
        assert driver.cuMemRangeGetAttribute(4, kind, array.data.ptr, size_bytes)[1] == 0, kind
    assert value_of(array) == 3


def jax_is_calibrated():
    """XLA's pool is given 4 GiB or so by the test."""
    import jax

    def task(seed):
        return (jax.numpy.ones(GIB // 8) + seed).block_until_ready()[0]

    jax.numpy.zeros(1).block_until_ready()
    with elbowroom.Executor(16) as ex:
        count = ex.capacity(task, 20)
        assert [float(each) for each in ex.map(task, [20] * 24)] == [21] * 24
    assert 1 <= count < 12, (count, ex.stats())
    return ex.stats()


if __name__ == "__main__":
    if os.environ.get("WITH_GUARD"):
        assert elbowroom.guard()
    library = LIBRARIES[sys.argv[1]]() if sys.argv[1] in LIBRARIES else None
    for name in sys.argv[2:]:
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        began, figures, failure = time.monotonic(), None, None
        try:
            figures = globals()[name]()
        except Exception:
            failure = traceback.format_exc()
        answer = {"name": name, "failure": failure, "seconds": time.monotonic() - began, "figures": figures}
        print("checked", json.dumps(answer), flush=True)
