"""The Executor, untuned, beside ThreadPoolExecutor with a stream for each thread.

  svd       fifty singular-value problems, with 1 GiB free and with an empty GPU
  mixed     a hundred tasks whose footprints vary a hundredfold, with 6 GiB free
  in-place  the same, but each doubles its input first, and its arguments do not show its size
  cost      the time that an empty task takes
  flat      the growth of memory over 100,000 tasks

With `--library numpy` it runs on the CPU, where the first three are shrunk and only check the benchmark.
"""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from functools import partial
from statistics import median
from typing import Any

import numpy
from libraries import GIB, MIB, NumPy, judge_on_gpu, main, report, watch_growth

import elbowroom

THREADS = (1, 2, 4, 8, 16, 50)
HOPELESS = 1.4  # a pool that is on course to take this much longer than the Executor is stopped


def race(executor: Executor, task: Callable[..., Any], work: list[Any], give_up_s: float, width: int) -> Any:
    """The seconds, the results if it got them all, and a remark."""
    began = time.perf_counter()
    futures = [executor.submit(task, *each) for each in work]
    try:
        for count, future in enumerate(as_completed(futures), 1):
            if error := future.exception():
                return None, None, f"fails: {type(error).__name__}: {str(error)[:70]}".replace("\n", " ")
            elapsed_s = time.perf_counter() - began
            projected_s = elapsed_s * len(work) / count
            if count >= max(4, 3 * width) and count % width == 0 and projected_s > give_up_s:
                return projected_s, None, f" (projected from {count} tasks)"
        return elapsed_s, [each.result() for each in futures], ""
    finally:
        executor.shutdown(cancel_futures=True)


def compare(
    library: NumPy,
    title: str,
    task: Callable[..., Any],
    work: list[Any],
    room: int | None,
    margin: float,
    scale: int = 1,
) -> None:
    """The Executor goes first, so any handles that PyTorch keeps from one run to the next help its peers.

    `scale` is what one call of the task multiplies its matrix by.
    """

    def counted(*arguments: Any) -> Any:
        calls.append(None)
        return task(*arguments)

    calls: list[None] = []
    library.to_host(task(*work[0]))
    # The squares of the singular values add up to those of the elements.
    squares = [numpy.square(scale * library.to_host(each[0]), dtype="f8").sum() for each in work]
    with library.leaving(room):
        ex = elbowroom.Executor(device=library.device)
        own_s, results, remark = race(ex, counted, work, float("inf"), 1)
        if results is None:
            return report(library, f"{title}, Executor", remark, False)
        figures = ex.stats()
        remark = f"{figures['peak_running']} at once, {len(calls)} calls, {figures['waits']} waits"
        report(library, f"{title}, Executor", f"{own_s:.2f} s ({remark})")
        values, peers = [library.to_host(each) for each in results], {}
        del results
        for count in THREADS:
            library.empty_cache()
            on_stream = partial(library.on_own_stream, task)
            seconds, _, remark = race(ThreadPoolExecutor(count), on_stream, work, HOPELESS * own_s, count)
            report(library, f"{title}, {count} threads", f"{seconds:.2f} s{remark}" if seconds else remark)
            peers[count] = seconds or float("inf")
    is_right = numpy.allclose([numpy.square(each, dtype="f8").sum() for each in values], squares, rtol=5e-3)
    is_right = is_right and len(calls) == len(work)
    best = min(peers, key=peers.__getitem__)
    verdict = (
        f"{own_s / peers[best]:.2f} of the time of {best} threads; values {'right' if is_right else 'WRONG'}"
    )
    report(library, title, verdict, judge_on_gpu(library, is_right, own_s <= margin * peers[best]))


def matrices(library: NumPy, count: int, side: int) -> list[Any]:
    rng, side = numpy.random.default_rng(0), side // 16 if library.device == "cpu" else side
    return [library.from_host(rng.random((side, side), "f4") * (1 + n / count)) for n in range(count)]


def svd(library: NumPy) -> None:
    work = [(each,) for each in matrices(library, 50, 2000)]
    compare(library, "SVDs in 1 GiB", library.svdvals, work, GIB, 1.1)
    compare(library, "SVDs, empty GPU", library.svdvals, work, None, 1.1)


def mixed_work(library: NumPy) -> list[tuple[Any, int]]:
    rng, least_bytes = random.Random(0), (1 if library.device == "cpu" else 24) * MIB
    return [(each, int(least_bytes * 100 ** rng.random())) for each in matrices(library, 100, 1000)]


def mixed(library: NumPy) -> None:
    def task(matrix: Any, scratch_bytes: int) -> Any:
        scratch = library.zeros(scratch_bytes // 4)
        return library.svdvals(matrix) + scratch[-1]

    compare(library, "mixed in 6 GiB", task, mixed_work(library), 6 * GIB, 1.0)


def in_place(library: NumPy) -> None:
    def task(matrix: Any) -> Any:
        matrix *= 2
        scratch = library.zeros(scratch_bytes[id(matrix)] // 4)
        return library.svdvals(matrix) + scratch[-1]

    work = mixed_work(library)
    scratch_bytes = {id(matrix): size_bytes for matrix, size_bytes in work}
    compare(library, "in place in 6 GiB", task, [(matrix,) for matrix, _ in work], 6 * GIB, 1.1, scale=2)


def cost(library: NumPy) -> None:
    def queued(executor: Executor, count: int) -> None:
        for _ in executor.map(abs, range(count)):
            pass

    def in_turn(executor: Executor, count: int) -> None:
        for number in range(count):
            executor.submit(abs, number).result()

    for way, count in ((queued, 5000), (in_turn, 1000)):
        with ThreadPoolExecutor() as pool, elbowroom.Executor(device=library.device) as ex:
            samples: dict[Executor, list[float]] = {pool: [], ex: []}
            for _, executor in itertools.product(range(9), samples):
                began = time.perf_counter()
                way(executor, count)
                samples[executor].append(1e6 * (time.perf_counter() - began) / count)
        peer_us, own_us = map(median, samples.values())
        figures = f"{own_us:.0f} us; thread pool {peer_us:.0f} us; {own_us / peer_us:.1f} times"
        is_met = own_us <= 4 * peer_us if library.device == "cpu" else own_us < 100
        report(library, f"cost per task, {way.__name__.replace('_', ' ')}", figures, is_met)


def flat(library: NumPy) -> None:
    with elbowroom.Executor(device=library.device) as ex:
        sizes = (1 + number * 7919 % 50_000 for number in itertools.count())
        results = ex.map(library.zeros, sizes, buffersize=64)

        def advance(count: int) -> None:
            for _ in itertools.islice(results, count):
                pass

        watch_growth(library, "tasks", advance)
        results.close()


if __name__ == "__main__":
    parts = {"svd": svd, "mixed": mixed, "in-place": in_place, "cost": cost, "flat": flat}
    main(__doc__, parts, ["svd", "mixed", "in-place"])
