"""Handles on the CPU, where they spill to disk."""

import concurrent.futures as futures
import copy
import gc
import threading

import numpy
import pytest

from _executor.helpers import KIB, PATIENCE, Gate, add, block, until
from _executor.programs import graphs
from elbowroom._executor.policy import accounting


def bump_two(values):
    if len(values) > 2:
        raise MemoryError
    values += 1


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_equal_the_sequential_program(make, reclaims, seed):
    graphs.check(seed, make, graphs.OnTheHost())


@pytest.mark.parametrize(
    "array",
    [
        numpy.arange(24.0).reshape(2, 3, 4).T[::2],
        numpy.array(3 + 4j),
        numpy.float32(7),
        numpy.empty((0, 3)),
        numpy.array(["2020-01-01"], "M8[D]"),
        numpy.array([(1, b"a")], ">i4,S3"),
    ],
    ids=["strided", "no dimensions", "scalar", "empty", "dates", "records"],
)
def test_any_plain_array_survives_the_disk(make, array):
    ex = make(memory=64 * KIB)
    handle = ex.put(array)
    ex.put(block())
    assert ex.stats()["disk_bytes"] == array.nbytes
    for back in (handle.get(), ex.submit(lambda a: a, handle.read).result()):
        assert back.dtype == handle.dtype == array.dtype and numpy.array_equal(back, array)


def test_tensors_stay_tensors(make):
    torch = pytest.importorskip("torch")
    ex = make(memory=100)
    with torch.inference_mode():
        values = ex.put(torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T)
    peak, filler = (
        ex.put(torch.zeros(3, 2, dtype=torch.bfloat16, requires_grad=True)),
        ex.put(torch.zeros(25)),
    )
    ex.submit(lambda a: a.mul_(2).unsqueeze_(0), values.write)
    ex.submit(lambda top, a: top.copy_(a), peak.reduce("max"), values.read)
    assert torch.equal(peak.get(), torch.tensor([[0, 6], [2, 8], [4, 10]], dtype=torch.bfloat16))
    assert ex.stats()["fetched_bytes"] and not filler.get().any()
    result = ex.submit(lambda: torch.ones(1000)[:1]).result()
    assert ex.stats()["result_bytes"] >= 4000
    del result
    until(lambda: ex.stats()["result_bytes"] < 4000)


def test_nothing_outside_shares_a_handles_memory(make):
    ex, original = make(), block(1)
    handle = ex.put(original)
    original[:] = 5
    handle.get()[:] = 6
    ex.submit(lambda a: {"view": a[:3]}, handle.write).result()["view"][:] = 7
    with pytest.raises(ValueError, match="read-only"):
        ex.submit(add, handle.read, 1).result()
    assert (handle.get() == 1).all()


def test_readers_and_reducers_run_side_by_side(make):
    ex, barrier = make(4), threading.Barrier(4, timeout=PATIENCE)
    values, total = ex.put(block(2)), ex.put(block(1))
    for _ in range(4):
        ex.submit(lambda part, a: (barrier.wait(), add(part, a)), total.reduce("sum"), values.read)
    assert (total.get() == 9).all()


def test_handles_may_be_in_containers_and_keywords(make):
    ex = make()
    a, b = ex.put(block(1)), ex.put(block(2))
    ex.submit(lambda pairs, *, out: add(out["x"], sum(pairs[0])), [(a.read, b.read)], out={"x": a.write})
    assert (a.get() == 4).all()


def test_a_task_may_return_a_handle_even_during_shutdown(make):
    with make() as ex:
        future = ex.submit(
            lambda a: until(lambda: ex._frontend.engine.refusal) and ex.put(a + 1), ex.put(block(1)).read
        )
    assert (future.result().get() == 2).all()


def test_free_returns_at_once_and_the_memory_after_the_last_use(make):
    ex, gate = make(1), Gate()
    freed, dropped = ex.put(block(1)), ex.put(block(2))
    ex.submit(gate)
    future = ex.submit(lambda a, b: int(a[0] + b[0]), freed.read, dropped.read)
    freed.free()
    freed.free()
    del dropped
    assert ex.stats()["resident_bytes"] == 128 * KIB
    gate.open()
    assert future.result() == 3
    until(lambda: ex.stats()["resident_bytes"] == 0)


def test_nothing_is_left_of_a_cycle(make):
    ex = make(2)
    total, counts = ex.put(block()), []
    for _ in range(3):
        for _ in range(300):
            ex.submit(lambda part, a: add(part, 1) or a + 1, total.reduce(), ex.put(block()).read)
        total.get()
        until(lambda: not ex._frontend.engine._scheduler.busy and not ex.stats()["result_bytes"])
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 150


def test_use_after_free(make):
    ex = make()
    handle = ex.put(block())
    access = handle.read
    handle.free()
    uses = (
        handle.get,
        handle.snapshot,
        handle.reduce,
        lambda: handle.to("cpu"),
        lambda: ex.submit(len, access),
    )
    for use in (*uses, lambda: handle.write):
        with pytest.raises(ValueError, match="has been freed"):
            use()


def test_a_failed_writer_spoils_what_depends_on_it(make):
    def scribble(a):
        a[:5] = 99
        raise cause

    ex, cause = make(), OSError("mine")
    a, b, total, apart = (ex.put(block(1)) for _ in range(4))
    assert ex.submit(scribble, a.write).exception() is cause
    later = [ex.submit(add, b.write, a.read), ex.submit(len, b.read), ex.submit(add, total.reduce(), a.read)]
    assert [each.exception().__cause__ for each in later] == [cause] * 3
    for handle in (a, b, total):
        with pytest.raises(RuntimeError, match=r"scribble\(\), which was to write the data"):
            handle.get()
        assert (handle.snapshot() == 1).all()
    assert ex.submit(len, apart.read).result()


def test_a_cancelled_writer_is_not_passed_over_in_silence(make):
    ex, gate = make(1), Gate()
    handle = ex.put(block())
    ex.submit(gate, handle.read)
    assert ex.submit(add, handle.write, 1).cancel()
    gate.open()
    assert isinstance(ex.submit(len, handle.read).exception().__cause__, futures.CancelledError)


@pytest.mark.parametrize("dtype", ["M8[s]", "m8[s]"])
@pytest.mark.parametrize(("operation", "wanted"), [("min", [3, 10]), ("max", [10, 10])])
def test_times_have_a_least_and_a_greatest(make, dtype, operation, wanted):
    ex = make()
    total = ex.put(numpy.array([10, 10], dtype))
    ex.submit(lambda part: part[:1].fill(3), total.reduce(operation)).result()
    assert total.get().view("i8").tolist() == wanted


def test_a_split_writer_starts_again_from_the_old_contents(make, reclaims):
    def bump(rows):
        rows += 1
        if len(rows) > 1000:
            raise MemoryError

    ex = make()
    handle = ex.put(block())
    ex.options(split=lambda rows: numpy.array_split(rows, 2)).submit(bump, handle.write)
    assert (handle.get() == 1).all()


@pytest.mark.parametrize("mode", ["write", "reduce"])
@pytest.mark.parametrize(
    "divide",
    [
        lambda a: (a[[0, 1, 2, 3]], a[[4, 5, 6, 7]]),
        lambda a: (a[:4], a[4:].copy()),
        lambda a: (a[:2], a[2:4]),
        lambda a: (a[:4], a[4:]) if len(a) == 8 else (a[:2].copy(), a[2:].copy()),
    ],
    ids=["copies", "one copy", "only some", "copies further down"],
)
def test_a_split_that_would_lose_writes_is_refused(make, reclaims, mode, divide):
    ex = make()
    handle = ex.put(numpy.arange(8))
    future = ex.options(split=divide).submit(bump_two, handle.write if mode == "write" else handle.reduce())
    with pytest.raises(ValueError, match=r"bump_two\(\).*slices"):
        future.result(PATIENCE)
    assert handle.snapshot(partial=True).tolist() == list(range(8))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_split_may_copy_what_is_read_and_share_out_what_is_written(make, reclaims, library):
    def task(targets, total, values):
        if len(values) > 1:
            raise MemoryError
        add(targets[0], values[0])
        add(total, values[0])

    def divide(targets, total, values):
        return [([target[:]], total, values[[n]]) for n, target in enumerate(targets)]

    ex, arrays = make(), pytest.importorskip(library)
    targets, total, values = (
        [ex.put(arrays.zeros(2)) for _ in range(3)],
        ex.put(arrays.zeros(1)),
        ex.put(arrays.arange(3)),
    )
    ex.options(split=divide).submit(task, [each.write for each in targets], total.reduce(), values.read)
    assert [each.get().tolist() for each in (*targets, total)] == [[0, 0], [1, 1], [2, 2], [3]]


def test_a_strided_window_on_a_handle_is_copied_like_any_view(make):
    ex = make()
    handle = ex.put(numpy.arange(4))
    ex.submit(numpy.lib.stride_tricks.as_strided, handle.write, (2,)).result()[:] = 9
    assert handle.get().tolist() == [0, 1, 2, 3]


def test_a_result_whose_buffer_leads_back_to_it_is_delivered(make):
    class Buffer:
        def __init__(self):
            self.data = numpy.arange(4)
            self.__array_interface__ = self.data.__array_interface__
            self.base = numpy.asarray(self)

    ex = make()
    handle = ex.put(numpy.arange(4))
    assert ex.submit(lambda _: Buffer().base, handle.read).result(PATIENCE).tolist() == [0, 1, 2, 3]


def test_scratch_is_admitted_like_other_memory(make):
    ex, levels = make(8, memory=4 * 64 * KIB), []
    total = ex.put(block())

    def task(part):
        figures = ex.stats()
        levels.append((figures["reserved_bytes"], figures["running"]))
        part += 1

    list(ex.options(memory=0).map(task, [total.reduce() for _ in range(50)]))
    assert (total.get() == 50).all()
    assert all(running * 64 * KIB <= reserved <= 4 * 64 * KIB for reserved, running in levels)


@pytest.mark.parametrize("budget_bytes", [64 * KIB, 1 << 20], ids=["no room for two versions", "room"])
def test_a_snapshot_neither_waits_nor_tears(make, budget_bytes):
    ex, gate = make(memory=budget_bytes), Gate()
    handle = ex.put(block(1))
    ex.submit(lambda a: (add(a[:9], 1), gate(), add(a[9:], 1)), handle.write)
    gate.reached()
    assert (handle.snapshot() == 1).all()
    gate.open()
    assert (handle.get() == 2).all()


def test_a_snapshot_taken_as_one_version_replaces_another_does_not_wait_for_later_writers(make, monkeypatch):
    ex, gate, seen = make(), Gate(), []
    handle = ex.put(block(1))
    reader = threading.Thread(target=lambda: seen.append(handle.snapshot()[0]))

    def drop(budget, version, drop=accounting.drop):
        """Freeing a tensor lets go of the GIL."""
        if not reader.ident:
            reader.start()
            reader.join(0.05)
        drop(budget, version)

    monkeypatch.setattr(accounting, "drop", drop)
    ex.submit(lambda a: (gate(), add(a, 1)), handle.write)
    ex.submit(lambda a: (until(lambda: seen), add(a, 1)), handle.write)
    gate.open()
    assert (handle.get()[0], seen) == (3, [2])


def test_snapshots_under_stress(make):
    ex = make(memory=3 * 64 * KIB)
    handle, other = ex.put(block()), ex.put(block(size_bytes=128 * KIB))
    for _ in range(200):
        ex.submit(len, other.read)
        last = ex.submit(lambda a: [add(part, 1) for part in numpy.split(a, 8)], handle.write)
    seen = [0]
    while not last.done():
        snapshot = handle.snapshot()
        assert snapshot.min() == snapshot.max() >= seen[-1]
        seen.append(snapshot[0])
    assert (handle.get() == 200).all()


def test_what_is_clean_is_not_written_again(make):
    ex = make(memory=4 * 64 * KIB)
    handles = [ex.put(block(n)) for n in range(12)]
    for _ in range(3):
        assert list(ex.map(lambda a: int(a[0]), [each.read for each in handles])) == list(range(12))
    assert ex.stats()["written_back_bytes"] <= 12 * 64 * KIB < ex.stats()["fetched_bytes"]


def test_data_is_fetched_while_the_task_before_runs(make):
    ex, gate = make(1, memory=2 * 64 * KIB), Gate()
    handles = [ex.put(block()) for _ in range(4)]
    ex.options(memory=0).submit(gate)
    ex.options(memory=0).submit(len, handles[0].read)
    until(lambda: ex.stats()["fetched_bytes"])
    gate.open()


def test_capacity_leaves_handles_as_they_were(make):
    ex = make(32, memory="1G")
    a, total = ex.put(block(1)), ex.put(block(1))
    assert ex.capacity(lambda a, part: (add(a, 1), add(part, 1)), a.write, total.reduce()) == 32
    assert (a.get() == 1).all() and (total.get() == 1).all()


def test_a_task_cannot_wait_for_a_handle_that_it_holds(make):
    ex = make()
    handle = ex.put(block())
    with pytest.raises(RuntimeError, match="would wait for ever"):
        ex.submit(lambda _: ex.submit(add, handle.write, 1).result(), handle.read).result(PATIENCE)
    with pytest.raises(RuntimeError, match="use the array that the task was given"):
        ex.submit(lambda _: handle.get(), handle.write).result(PATIENCE)


@pytest.mark.parametrize(
    ("attempt", "kind", "words"),
    [
        (lambda ex, _: ex.put([1, 2]), TypeError, "NumPy, PyTorch or CuPy, not list"),
        (lambda ex, _: ex.put(numpy.array([None])), TypeError, "objects"),
        (lambda ex, _: ex.put(block(size_bytes=2 << 20)), MemoryError, "2 MiB, and the budget is 1 MiB"),
        (lambda ex, h: ex.submit(add, h.read, ex.put(h.get()).read), MemoryError, "smaller tiles"),
        (lambda ex, h: type(ex)(device="cpu").submit(len, h.read), ValueError, "another executor's"),
        (lambda _, h: h.reduce("mean"), ValueError, '"sum", "min", "max"'),
        (lambda _, h: h.reduce(numpy.multiply), TypeError, "identity"),
        (lambda _, h: h.reduce(numpy.minimum, numpy.inf), ValueError, "one value that int64 can hold"),
        (lambda _, h: h.reduce(numpy.matmul, numpy.eye(2)), ValueError, "one value"),
        (lambda _, h: h.reduce(numpy.add, "x"), ValueError, "one value"),
        (lambda ex, h: ex.put(block(), group=[1]), TypeError, "group must be a name"),
        (lambda _, h: h.to("cpu"), MemoryError, r"^to\(\) .* its copy, takes 2 MiB"),
        (lambda _, h: h.reduce("sum", 5), TypeError, "its own identity"),
        (lambda ex, h: ex.submit(len, [h.reduce]), TypeError, "has to be called"),
        (lambda ex, h: ex.submit(add, h.reduce(), 1), MemoryError, r"^add\(\) .* its buffer, takes 2 MiB"),
        (lambda ex, h: ex.submit(add, h, 1).result(), TypeError, "pass its read, write"),
        (lambda _, h: h[0], TypeError, "pass its read, write"),
        (lambda _, h: h.read(), TypeError, "no parentheses"),
        (lambda _, h: 2 * h.read, TypeError, "argument of submit"),
        (lambda _, h: h.to("cuda:0"), ValueError, "runs on cpu"),
        (lambda _, h: copy.copy(h), TypeError, "get"),
        (lambda _, h: h.read.sum(), AttributeError, "argument of submit"),
    ],
)
def test_bad_input(make, attempt, kind, words):
    ex = make(memory="1M")
    with pytest.raises(kind, match=words):
        attempt(ex, ex.put(block(size_bytes=1 << 20)))
