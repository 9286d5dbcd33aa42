"""Tasks wait for memory, and with consent are retried when they run out. The failures are injected."""

import concurrent.futures as futures
import gc
import threading
import time
import traceback
import weakref

import numpy
import pytest

from _executor.helpers import MIB, PATIENCE, Gate, Gauge, until


def halve(rows):
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def test_declared_sizes_fill_the_budget_and_no_more(make):
    ex, gauge, barrier = make(16, memory="100M"), Gauge(), threading.Barrier(3, timeout=PATIENCE)

    def task(_):
        with gauge.holding(30):
            barrier.wait()

    list(ex.options(memory="30M").map(task, range(12)))
    assert gauge.peak == 90 and ex.stats()["peak_running"] == 3
    assert ex.options(memory="30M").capacity(task, 0) == 3


def test_a_size_is_learned_for_each_size_of_input(make):
    def task(mebibytes):
        block = numpy.ones(mebibytes * MIB, "u1")
        until(lambda: any(call.measurement.seen_bytes > 0.9 * block.nbytes for call in budget.admitted))

    ex = make(32, memory="400M")
    budget = ex._frontend.engine.budgets[0]
    gc.collect()  # what earlier tests left would be freed in the middle of the measurement
    assert ex.capacity(task, 120) == 3
    assert 7 <= ex.capacity(task, 40) <= 11
    assert ex.stats()["submitted"] == 0


def test_living_results_stay_counted(make):
    ex = make(memory="100M")
    result = ex.submit(lambda: {"rows": [numpy.empty(60 * MIB, "u1")[:5]]}).result()
    assert ex.stats()["result_bytes"] == 60 * MIB
    assert ex.options(memory="20M").capacity(int) == 2
    ex.submit(lambda rows: rows[:2], numpy.empty(MIB, "u1")).result()
    del result
    until(lambda: ex.stats()["result_bytes"] == 0)


def test_a_map_waits_for_a_slow_consumer(make):
    ex, most = make(4, memory="100M"), 0
    for result in ex.options(memory="30M").map(lambda _: numpy.empty(30 * MIB, "u1"), range(20)):
        time.sleep(0.01)
        most = max(most, ex.stats()["result_bytes"])
        del result
    assert most <= 90 * MIB


def test_results_beyond_the_budget_do_not_stop_a_map(make):
    results = make(memory="100M").options(memory="30M").map(lambda _: numpy.empty(30 * MIB, "u1"), range(9))
    assert len(list(results)) == 9


def test_a_large_task_does_not_starve(make):
    ex, order, gate = make(4, memory="100M"), [], Gate()
    ex.options(memory="20M").submit(gate)
    gate.reached()
    large = ex.options(memory="90M").submit(order.append, "large")
    ex.options(memory="20M").map(order.append, range(50))
    gate.open()
    large.result()
    assert order[0] == "large"


@pytest.mark.parametrize("how", ["result", "wait", "as_completed", "map"])
def test_a_task_may_await_others(make, how):
    ex = make(1, memory="100M").options(memory="80M")

    def fibonacci(n):
        if n < 2:
            return n
        if how == "map":
            return sum(ex.map(fibonacci, (n - 1, n - 2)))
        parts = [ex.submit(fibonacci, n - 1), ex.submit(fibonacci, n - 2)]
        if how == "wait":
            parts = futures.wait(parts).done
        return sum(
            each.result() for each in (futures.as_completed(parts) if how == "as_completed" else parts)
        )

    assert [each.result(PATIENCE) for each in [ex.submit(fibonacci, n) for n in (7, 6)]] == [13, 8]


def test_many_parents_do_not_make_as_many_threads(make):
    ex = make(2)
    assert list(ex.map(lambda n: ex.submit(abs, -n).result(), range(200))) == list(range(200))
    assert ex.stats()["workers"] <= 6


def test_a_child_that_is_awaited_unseen_runs_in_the_end(make):
    ex, done = make(2, memory="100M").options(memory="80M"), threading.Event()
    assert ex.submit(lambda: ex.submit(done.set) and done.wait(PATIENCE)).result()


def test_a_task_that_awaits_itself_is_told(make):
    ex, own = make(), futures.Future()
    own.set_result(future := ex.submit(lambda: own.result().result()))
    with pytest.raises(RuntimeError, match="would wait for ever"):
        future.result(PATIENCE)


def test_four_threads_that_each_need_thirty_percent_at_once(make, reclaims):
    ex, gauge, barrier = make(4).options(retry=True), Gauge(100), threading.Barrier(4, timeout=PATIENCE)
    first_time = set(range(4))

    def task(number):
        if number in first_time:
            first_time.remove(number)
            barrier.wait()
        with gauge.holding(30):
            until(lambda: ex.stats()["retries"])
        return number

    assert list(ex.map(task, range(4))) == list(range(4))
    assert ex.stats()["failed"] == 0 and reclaims


def test_the_ladder_ends_truly_alone_and_others_never_notice(make, reclaims):
    ex, running, crowds, done = make(8), Gauge(), [], threading.Event()

    def neighbour(_):
        with running.holding(1):
            done.wait(0.01)

    def greedy():
        crowds.append(running.level)
        if True not in reclaims:
            until(lambda: running.level >= 3 or len(crowds) > 1)
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 MiB")
        time.sleep(0.03)
        return running.level

    future = ex.options(retry=True).submit(greedy)
    others = [ex.submit(neighbour, n) for n in range(3000)]
    assert future.result(PATIENCE) == crowds[-1] == 0 and len(crowds) in (3, 4)
    done.set()
    assert [each.exception() for each in others] == [None] * 3000


def test_the_last_error_says_what_was_needed_and_holds_nothing(make, reclaims):
    seen = []

    def solve():
        seen.append(weakref.ref(scratch := numpy.empty(9)))
        raise RuntimeError(f"CUDA out of memory. Tried to allocate 3.00 GiB{' ' * len(scratch)}")

    error = make().options(retry=True).submit(solve).exception()
    assert isinstance(error, MemoryError) and isinstance(error.__cause__, RuntimeError)
    assert "solve() ran out of memory even alone on cpu: it needed at least 3.0 GiB, and " in str(error)
    assert [each() for each in seen] == [None] * 3
    assert "in solve" in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("error", [ValueError("no"), KeyError("out of memory")])
def test_other_errors_are_not_retried(make, error):
    def task():
        raise error

    ex = make()
    assert ex.submit(task).exception() is error and ex.stats()["retries"] == 0


def test_retry_false_never_calls_the_function_again(make, reclaims):
    calls, error = [], MemoryError("mine")

    def task(rows):
        calls.append(rows)
        raise error

    once = make().options(retry=False, split=halve)
    assert once.submit(task, [1, 2]).exception() is error
    assert once.options(fallback=sum).submit(task, [1, 2]).result() == 3
    assert calls == [[1, 2]] * 2


def fits(most):
    def double(rows, factor=2):
        if len(rows) > most:
            raise MemoryError
        return [factor * each for each in rows] if isinstance(rows, list) else factor * rows

    return double


def test_split_goes_as_deep_as_it_must(make, reclaims):
    ex = make()
    assert ex.options(split=halve).submit(fits(3), list(range(21)), factor=3).result() == list(
        range(0, 63, 3)
    )
    assert (ex.options(split=halve).submit(fits(2), numpy.arange(9)).result() == numpy.arange(0, 18, 2)).all()
    assert ex.stats()["splits"] == 2


def test_parts_that_cannot_be_concatenated_need_combine(make, reclaims):
    def total(rows):
        return sum(fits(2)(rows))

    assert make().options(split=(halve, sum)).submit(total, [1, 2, 3, 4, 5]).result() == 30
    with pytest.raises(TypeError, match=r"split=\(divide, combine\)"):
        make().options(split=halve).submit(total, [1, 2, 3]).result()


def test_fallback_comes_after_split_and_gets_the_whole(make, reclaims):
    ex = make().options(split=halve)
    assert ex.options(fallback=len).submit(fits(0), [1] * 5).result() == 5
    with pytest.raises(MemoryError, match="smallest part"):
        ex.submit(fits(0), [1] * 5).result()


def test_a_declared_size_beyond_the_budget(make):
    ex = make(memory="100M")
    large = ex.options(memory="350M")
    assert large.options(split=halve).submit(lambda rows: [len(rows)], [0] * 16).result() == [4] * 4
    assert large.options(fallback=len).submit(pytest.fail, "abc").result() == 3
    assert large.options(split=halve, fallback=len).submit(pytest.fail, "a").result() == 1
    with pytest.raises(
        MemoryError, match=r"len\(\) declares 350 MiB, and the budget is 100 MiB; give options"
    ):
        large.submit(len, "abc")
    assert ex.stats()["retries"] == 0


def test_a_destroyed_context_fails_the_queue_at_once(make):
    ex, stuck, trigger = make(2), Gate(), Gate()

    def innocent():
        stuck()

    def culprit():
        trigger()
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    running, guilty, queued = ex.submit(innocent), ex.submit(culprit), [ex.submit(int) for _ in range(5)]
    stuck.reached(), trigger.reached(), trigger.open()
    for each in queued:
        with pytest.raises(futures.BrokenExecutor, match=r"illegal memory.*innocent\(\), culprit\(\)"):
            each.result(PATIENCE)
    assert "innocent()" in guilty.exception().__notes__[0] and not running.done()
    with pytest.raises(futures.BrokenExecutor):
        ex.submit(int)
    stuck.open()


def test_the_counts_add_up(make):
    with make(1) as ex:
        ex.submit(gate := Gate())
        gate.reached()
        ex.submit(int), ex.submit(int, "x"), ex.submit(int).cancel()
        assert (ex.stats()["running"], ex.stats()["queued"]) == (1, 3)
        gate.open()
    wanted = {"submitted": 4, "finished": 2, "failed": 1, "cancelled": 1, "queued": 0, "reserved_bytes": 0}
    assert wanted.items() <= ex.stats().items()


def test_split_keeps_a_mask(make, reclaims):
    rows = numpy.ma.masked_equal([1, -999, 2, 3], -999)
    assert make().options(split=halve).submit(fits(3), rows).result().tolist() == [2, None, 4, 6]


def test_a_guessed_size_does_not_keep_a_task_from_the_one_that_it_waits_for(make, monkeypatch):
    monkeypatch.setattr("elbowroom._executor.policy.scheduler.IDLE_GUESS_SECONDS", 0.1)
    ex, shared, produced = make(2, memory="100M"), numpy.empty(50 * MIB, "u1"), threading.Event()
    consumer = ex.submit(lambda _: produced.wait(PATIENCE), shared)
    ex.submit(lambda _: produced.set(), shared)
    assert consumer.result()
