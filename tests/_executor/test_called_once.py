"""By default a task is called once, and its allocations wait. With consent, it is retried if that is safe."""

import ast
import functools
import io
import subprocess
import sys
import textwrap
import threading
import time

import numpy
import pytest

from _executor.helpers import MIB, PATIENCE, Gauge
from _executor.test_on_the_simulator import evaluate

CONSENTS = [{"retry": True}, {"split": lambda *_: ()}, {"fallback": len}, {"retry": False, "fallback": len}]


def test_by_default_no_task_is_called_twice_and_its_error_names_the_option(make):
    calls = []

    def task():
        calls.append(1)
        raise MemoryError

    ex = make()
    with pytest.raises(MemoryError, match=r"task\(\) ran out of memory.*options\(retry=True\)"):
        ex.submit(task).result(PATIENCE)
    assert calls == [1] and ex.stats()["retries"] == 0


@pytest.mark.parametrize("consent", CONSENTS)
@pytest.mark.parametrize(
    ("argument", "change", "what"),
    [
        (lambda: {"a": [numpy.ones(3)]}, lambda nested: nested["a"][0].__imul__(2), "changed an array in"),
        (lambda: iter(range(9)), next, "taken items from an iterator in"),
        (lambda: io.StringIO("a\nb\n"), io.StringIO.readline, "read or written a file in"),
    ],
)
def test_nothing_runs_again_on_a_changed_argument(make, reclaims, consent, argument, change, what):
    calls = []

    def task(given):
        calls.append(change(given))
        raise MemoryError

    with pytest.raises(MemoryError, match=f"not run again: the failed attempt .*{what} argument 'given'"):
        make().options(**consent).submit(task, argument()).result(PATIENCE)
    assert len(calls) == 1


def test_a_split_does_not_repeat_parts_that_changed_their_rows(make, reclaims):
    def double(rows):
        if len(rows) > 2 and 7 in rows:
            raise MemoryError
        rows *= 2

    rows = numpy.arange(8)
    with pytest.raises(MemoryError, match="changed an array"):
        make().options(split=lambda rows: numpy.array_split(rows, 2)).submit(double, rows).result(PATIENCE)
    assert rows.tolist() == [0, 2, 4, 6, 4, 5, 6, 7]


class Counter:
    def __init__(self):
        self.total, self.lock = numpy.zeros(1), threading.Lock()

    def add(self, amounts):
        with self.lock:
            self.total += next(amounts)


def test_capacity_leaves_its_arguments_alone(make):
    ex, counter, amounts, array = make(), Counter(), iter([5]), numpy.array([2, 1])
    ex.capacity(counter.add, amounts)
    ex.capacity(lambda nested: nested["a"][0].fill(0), nested={"a": [array]})
    ex.capacity(functools.partial(numpy.negative, array, out=array))
    ex.capacity(array.sort)
    assert (counter.total, list(amounts), array.tolist()) == (0, [5], [2, 1])
    with pytest.raises(TypeError, match=r"cannot be copied.*options\(memory=\)"):
        ex.capacity(sum, (each for each in range(3)))


@pytest.mark.skipif(sys.platform == "win32", reason="NumPy's allocations are hooked on Linux only")
def test_tasks_that_look_small_at_first_do_not_all_grow_at_once(make):
    """Each takes 75% of the budget in steps. Two that had both begun on that could not both finish."""
    gauge, started = Gauge(), threading.Barrier(4, timeout=PATIENCE)

    def grow(steps):
        scratch = numpy.empty(15 * MIB, "u1")
        with gauge.holding(scratch.nbytes // MIB):
            time.sleep(0.01)
            return steps == 1 or grow(steps - 1)

    def task(_):
        started.wait()
        return grow(5)

    ex = make(4, memory="100M")
    assert all(ex.map(task, range(4)))
    assert gauge.peak <= 100 and ex.stats()["waits"] >= 3


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.slow
def test_an_allocation_that_really_fails_waits_for_another_task(library):
    pytest.importorskip(library)
    program = f"""
        import resource, threading, time, psutil, elbowroom, {library} as arrays
        def task(array):
            array *= 2
            started.wait()
            scratch = arrays.empty(300 << 20, dtype=arrays.uint8)
            time.sleep(0.1)
            return float(array[0])
        started = threading.Barrier(4)
        with elbowroom.Executor(4, device="cpu") as ex:
            list(ex.map(task, [arrays.ones(4) for _ in range(4)]))
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (500 << 20), -1))
            values = list(ex.map(task, [arrays.ones(4) for _ in range(8)]))
            assert elbowroom.available("cpu") <= 500 << 20
            hopeless = ex.submit(arrays.empty, 900 << 20, dtype=arrays.uint8).exception()
        print((values, ex.stats()["waits"] > 0, str(hopeless)))
    """
    values, waited, error = ast.literal_eval(
        subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True, timeout=120)
    )
    assert values == [2.0] * 8 and waited and "even alone" in error


@pytest.mark.parametrize("kind", ["Memory", "install_cupy()", "install_torch()"])
def test_on_a_gpu_each_allocation_waits_in_place(machine, kind):
    """`Memory` is the driver's own call, which only the shim sees."""
    text = f"""
        Kind, started = {kind}, threading.Barrier(4)
        def task(array):
            array *= 2
            started.wait(PATIENCE)
            scratch = Kind(600 * MIB)
            time.sleep(0.05)
            return int(array[0])
        with elbowroom.Executor(4) as ex:
            print(list(ex.map(task, [numpy.full(1, 4) for _ in range(4)])))
    """
    assert evaluate(machine, text, gpus="1G") == [8] * 4


def test_of_two_tasks_that_wait_for_each_other_one_fails_and_the_other_finishes(machine):
    text = """
        both = threading.Barrier(2)
        def task(_):
            first = Memory(400 * MIB)
            both.wait(PATIENCE)
            return Memory(400 * MIB).size // MIB
        with elbowroom.Executor(2) as ex:
            older, younger = (ex.options(memory=0).submit(task, n) for n in range(2))
        print((older.result(), str(younger.exception())))
    """
    size, error = evaluate(machine, text, gpus="1G")
    assert size == 400 and "beside another task" in error and "options(retry=True)" in error


def test_a_cupy_reader_that_changes_its_array_fails(machine):
    text = """
        Kind = install_cupy()
        use(0)
        ex = elbowroom.Executor()
        handle = ex.put(Kind(64))
        print([str(ex.submit(task, handle.read).exception()) for task in (id, lambda array: array.fill(7))])
    """
    innocent, guilty = evaluate(machine, text)
    assert innocent == "None" and "had it to read" in guilty


def test_submitting_a_long_list_does_not_look_at_every_item(make):
    class Row(dict):
        def values(self):
            looks.append(1)
            return super().values()

    looks = []
    assert make().submit(len, [Row(a=n) for n in range(10_000)]).result() == 10_000
    assert len(looks) < 100


def test_a_handle_deep_in_a_long_list_is_still_found(make):
    ex, rows = make(), [{"a": [n]} for n in range(1000)]
    rows[777]["a"].append(ex.put(numpy.full(1, 5)).read)
    assert ex.submit(lambda rows: int(rows[777]["a"][1][0]), rows).result(PATIENCE) == 5
