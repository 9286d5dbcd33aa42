"""`retry_on_oom` on functions that only pretend to need memory."""

import asyncio
import inspect
import random
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from elbowroom import on_pressure, retry_on_oom
from elbowroom._runtime import callbacks
from elbowroom._runtime.retry.size_search import FIRST_PATIENCE_CALLS


class Tensor:
    pass


class Gpu:
    """Sizes up to `room` fit."""

    def __init__(self, room):
        self.room, self.tried = room, []

    def run(self, batch_size):
        self.tried.append(batch_size)
        if batch_size > self.room:
            raise RuntimeError("CUDA out of memory.")
        return batch_size


@pytest.fixture(autouse=True)
def forget_callbacks():
    yield
    callbacks.registered.clear()


def test_it_reclaims_then_halves_then_climbs_in_later_calls(capsys):
    gpu = Gpu(11)
    run = retry_on_oom(gpu.run, shrink="batch_size")
    assert [run(32) for _ in range(6)] == [8, 8, 10, 11, 11, 11]
    assert gpu.tried == [32, 32, 16, 8, 12, 8, 10, 11, 11, 11]
    assert (run(3), run(1000)) == (3, 11)
    assert capsys.readouterr() == (
        "",
        "elbowroom: Gpu.run() ran out of memory, and worked with batch_size=8, not 32.\n",
    )


@pytest.mark.parametrize("seed", range(20))
def test_it_settles_on_the_largest_size_and_succeeds_once_a_call(seed):
    generator = random.Random(seed)
    gpu = Gpu(generator.randint(1, 500))
    run = retry_on_oom(gpu.run, shrink="batch_size")
    for wanted in [generator.randint(1, 1000) for _ in range(5)] + [700] * 12:
        gpu.tried.clear()
        size = run(wanted)
        assert [each for each in gpu.tried if each <= gpu.room] == [size]
        assert size <= wanted
    assert gpu.tried == [gpu.room]


def test_it_follows_the_room_down_and_back_up():
    gpu = Gpu(40)
    run = retry_on_oom(gpu.run, shrink="batch_size")
    for gpu.room in (40, 5, 64):
        sizes = [run(64) for _ in range(3 * FIRST_PATIENCE_CALLS)]
        assert sizes[-1] == gpu.room


def test_a_lasting_limit_is_tested_ever_more_rarely():
    gpu = Gpu(8)
    run = retry_on_oom(gpu.run, shrink="batch_size")
    assert {run(16) for _ in range(1000)} == {8}
    assert len(gpu.tried) <= 1000 + 10


def test_a_call_that_fails_at_every_size_is_not_remembered():
    gpu = Gpu(0)
    run = retry_on_oom(gpu.run, shrink="batch_size", fallback=lambda batch_size: f"cpu {batch_size}")
    assert (run(4), gpu.tried) == ("cpu 4", [4, 4, 2, 1])
    gpu.room = 4
    assert run(4) == 4


def test_the_size_may_be_passed_in_any_way():
    fit = Gpu(2).run
    shrinking = retry_on_oom(shrink="n")
    assert shrinking(lambda a, n, b: (a, fit(n), b))("a", 8, "b") == ("a", 2, "b")
    assert shrinking(lambda a, n: (a, fit(n)))(n=8, a="a") == ("a", 2)
    assert shrinking(lambda a="a", n=8: (a, fit(n)))() == ("a", 2)
    assert shrinking(lambda *rest, n=8: (rest, fit(n)))(9, 9) == ((9, 9), 2)
    assert shrinking(lambda a="a", n=8, /: (a, fit(n)))() == ("a", 2)
    assert shrinking(lambda **named: fit(named["n"]))(n=8) == 2


def test_methods_of_every_kind():
    fit = Gpu(2).run

    class Model:
        @retry_on_oom(shrink="n", fallback=lambda self, n: (self, "cpu"))
        def plain(self, n):
            """Its own words."""
            return self, fit(100 if n < 4 else n)

        @retry_on_oom(shrink="n")
        @classmethod
        def of_class(cls, n):
            return cls, fit(n)

        @retry_on_oom(shrink="n")
        @staticmethod
        def static(n):
            return fit(n)

    model = Model()
    assert (model.plain(8), model.of_class(8), model.static(8)) == ((model, "cpu"), (Model, 2), 2)
    assert (model.plain.__doc__, str(inspect.signature(model.plain))) == ("Its own words.", "(n)")


def test_async_functions_and_fallbacks():
    gpu = Gpu(2)

    async def on_cpu(n):
        return "cpu"

    @retry_on_oom(shrink="n", fallback=on_cpu)
    async def run(n):
        await asyncio.sleep(0)
        return gpu.run(n)

    assert inspect.iscoroutinefunction(run)
    assert asyncio.run(run(8)) == 2
    gpu.room = 0
    assert asyncio.run(run(8)) == "cpu"


@pytest.mark.parametrize(
    "error", [ValueError("no"), KeyboardInterrupt(), RuntimeError("CUDA error: device-side assert triggered")]
)
def test_other_errors_pass_through_untouched(error):
    calls = []

    @retry_on_oom(shrink="n", fallback=calls.append)
    def run(n):
        calls.append(n)
        raise error

    with pytest.raises(type(error)) as caught:
        run(8)
    assert (caught.value, calls, vars(error), error.__context__) == (error, [8], {}, None)
    assert caught.traceback[-1].locals["n"] == 8  # still there for a debugger


def test_nothing_of_a_failed_attempt_lives_on():
    made, alive_at_start = weakref.WeakSet(), []

    def make():
        made.add(tensor := Tensor())
        tensor.cycle = tensor
        return tensor

    @retry_on_oom
    def run(argument):
        alive_at_start.append(len(made))
        captured = make()

        def layer():
            local = make()
            raise MemoryError(len([captured, local, locals()]))

        try:
            layer()
        except MemoryError as cause:
            raise RuntimeError("in a layer") from cause

    argument = [Tensor()]
    given = weakref.ref(argument[0])
    with pytest.raises(RuntimeError) as caught:
        run(argument.pop())
    assert (alive_at_start, len(made), given()) == ([0, 0], 0, None)
    text = "".join(traceback.format_exception(caught.value))
    assert "in layer\n    raise MemoryError(len(" in text
    assert "run() ran out of memory again after reclaiming." in caught.value.__notes__[0]
    assert "raise MemoryError(len(" in str(caught.getrepr())


def test_the_fallback_runs_with_the_memory_free_and_its_error_is_its_own():
    made = weakref.WeakSet()

    def on_cpu():
        raise LookupError(len(made))

    @retry_on_oom(fallback=on_cpu)
    def run():
        made.add(_tensor := Tensor())
        raise MemoryError

    with pytest.raises(LookupError) as caught:
        run()
    assert (caught.value.args, caught.value.__context__) == ((0,), None)


def test_the_error_that_the_caller_is_handling_keeps_its_frames():
    run = retry_on_oom(Gpu(2).run, shrink="batch_size")
    try:
        raise RuntimeError("an illegal memory access was encountered")
    except RuntimeError as outside:
        before = outside.__traceback__
        assert run(8) == 2
        assert outside.__traceback__ is before


def test_callbacks_make_room_and_a_broken_one_is_reported_once(capsys):
    gpu = Gpu(0)
    on_pressure(lambda: 1 / 0)
    on_pressure(lambda: setattr(gpu, "room", 8))
    run = retry_on_oom(gpu.run)
    for gpu.room in (0, 0):
        assert run(8) == 8
    assert capsys.readouterr().err.count("raised ZeroDivisionError") == 1


def test_a_step_upwards_that_fails_spares_the_programs_caches():
    run = retry_on_oom(Gpu(8).run, shrink="batch_size")
    run(16)
    cache = [Tensor()]
    on_pressure(cache.clear)
    assert ([run(16) for _ in range(5)], len(cache)) == ([8] * 5, 1)


def test_a_callback_that_runs_out_of_memory_is_not_called_from_itself():
    inner = Gpu(0)
    on_pressure(retry_on_oom(lambda: inner.run(1)))
    assert retry_on_oom(Gpu(0).run, fallback=str)(1) == "1"
    assert inner.tried == [1, 1]


def test_threads_share_what_is_learned():
    gpu, start = Gpu(37), threading.Barrier(8)
    run = retry_on_oom(gpu.run, shrink="batch_size")

    def work(_):
        start.wait()
        return [run(256) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        sizes = [size for each in pool.map(work, range(8)) for size in each]
    assert sorted(sizes) == sorted(size for size in gpu.tried if size <= 37)
    assert 37 in [run(256) for _ in range(8)]


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda: retry_on_oom("batch_size"), TypeError, "shrink='batch_size'"),
        (lambda: retry_on_oom(shrink=True), TypeError, "name of a parameter"),
        (lambda: retry_on_oom(fallback="cpu"), TypeError, "must be a function"),
        (lambda: retry_on_oom(lambda a, b: 0, shrink="n"), TypeError, "no parameter 'n'.*a, b"),
        (lambda: retry_on_oom(generator), TypeError, "is a generator"),
        (lambda: retry_on_oom(async_generator), TypeError, "is a generator"),
        (lambda: retry_on_oom(lambda: 0, fallback=asyncio.sleep), TypeError, "nothing would await"),
        (lambda: retry_on_oom(lambda n: 0, shrink="n")(), TypeError, "without 'n'"),
        (lambda: retry_on_oom(lambda n: 0, shrink="n")(2.5), TypeError, "an integer, not float"),
        (lambda: retry_on_oom(lambda n: 0, shrink="n")(0), ValueError, "at least 1"),
    ],
)
def test_mistakes_are_named(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake()
