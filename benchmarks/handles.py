"""Data handles, each figure beside its peer from the same run.

  stream   reading 4 GiB through a budget of 1 GiB, against copies from pinned memory
  product  the tiled product of examples/, against a copy-in, compute, copy-out loop, and dask-cuda
  latency  `put`, `submit` and `free` beside a kernel that takes half a second
  cycles   the growth of memory over 100,000 cycles of create, reduce and free

With `--library numpy` it runs on the CPU, where the first three are shrunk and only check the benchmark.
"""

from __future__ import annotations

import gc
import itertools
import random
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy
from libraries import MIB, NumPy, cuda, judge_on_gpu, main, report, watch_growth

import elbowroom

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

from tiled_matmul import TILES, multiply


def tile_side(library: NumPy) -> int:
    return 256 if library.device == "cpu" else 4096


def copy_bytes_per_second(library: NumPy, size_bytes: int) -> float:
    if library.device == "cpu":
        source, target = numpy.ones((2, size_bytes), "u1")
        copy, ends = numpy.copyto, (target, source)
    else:
        source, target = cuda("cuMemHostAlloc", size_bytes, 0), cuda("cuMemAlloc", size_bytes)
        copy, ends = cuda, ("cuMemcpyHtoDAsync", target, source, size_bytes, 0)
    for count in (2, 64):
        began = time.perf_counter()
        for _ in range(count):
            copy(*ends)
        if library.device != "cpu":
            cuda("cuCtxSynchronize")
    return count * size_bytes / (time.perf_counter() - began)


def stream(library: NumPy) -> None:
    tile = numpy.ones((tile_side(library),) * 2, "f4")
    peer = copy_bytes_per_second(library, tile.nbytes)
    with elbowroom.Executor(device=library.device, memory=16 * tile.nbytes) as ex:
        handles = [ex.put(tile) for _ in range(64)]
        for passes in (1, 4):
            fetched_bytes, began = ex.stats()["fetched_bytes"], time.perf_counter()
            sums = list(ex.map(lambda array: array[::64].sum(), [each.read for each in handles * passes]))
        own = (ex.stats()["fetched_bytes"] - fetched_bytes) / (time.perf_counter() - began)
    is_right = {float(each) for each in sums} == {tile[::64].size}
    figures = f"{own / 1e9:.1f} GB/s; plain copies {peer / 1e9:.1f} GB/s; {own / peer:.0%}"
    report(
        library,
        "streaming",
        figures + ("" if is_right else "; WRONG"),
        judge_on_gpu(library, is_right, own >= 0.8 * peer),
    )


def product(library: NumPy) -> None:
    side, rows = tile_side(library), range(TILES)
    places, base = list(itertools.product(rows, rows)), numpy.random.default_rng(0).random((side, side), "f4")
    a, b = ({(i, j): base - (i + shift * j) / 32 for i, j in places} for shift in (1, 2))
    library.to_host(library.from_host(base) @ library.from_host(base))

    began, wanted = time.perf_counter(), {}
    for i, j in places:
        total = library.zeros(side, side)
        for k in rows:
            total += library.from_host(a[i, k]) @ library.from_host(b[k, j])
        wanted[i, j] = library.to_host(total)
    peer_s = time.perf_counter() - began

    budget_bytes = 3 * len(places) * base.nbytes // 4
    with elbowroom.Executor(device=library.device, memory=budget_bytes) as ex:
        began = time.perf_counter()
        handles = [{at: ex.put(each[at]) for at in places} for each in (a, b)]
        c = {at: ex.put(library.zeros(side, side)) for at in places}
        multiplying = time.perf_counter()
        multiply(ex, *handles, c)
    own_s = time.perf_counter() - multiplying
    got = {at: library.to_host(c[at].get()) for at in places}
    whole_s = time.perf_counter() - began
    is_right = agree(got, wanted)
    figures = f"{own_s:.2f} s, or {whole_s:.2f} s with put and get; the loop {peer_s:.2f} s"
    report(
        library,
        "tiled product",
        figures + ("" if is_right else "; WRONG"),
        judge_on_gpu(library, is_right, own_s < peer_s),
    )
    if library.name == "torch":
        return None
    try:
        import dask_product
    except ImportError as error:
        return report(library, "tiled product in Dask", f"not run: {error}; install '.[benchmarks]'")
    dask_s, theirs = dask_product.multiply(a, b, library.device, budget_bytes, max(20, 10 * own_s))
    figures = f"{dask_s:.2f} s, without put and get" if theirs else f"stopped after {dask_s:.0f} s"
    figures += "" if not theirs or agree(theirs, wanted) else "; WRONG"
    report(library, "tiled product in Dask", figures, judge_on_gpu(library, is_right, own_s < dask_s))


def agree(got: dict[Any, Any], wanted: dict[Any, Any]) -> bool:
    return all(numpy.allclose(got[at][::97], wanted[at][::97], rtol=1e-3, atol=0.1) for at in wanted)


def add(part: Any, values: Any) -> None:
    part += values.sum()


def count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


def latency(library: NumPy) -> None:
    """The kernel is on the caller's own stream, so the copies and tasks are all queued behind it.

    A pause lets the core sleep, and the next calls find its caches cold.
    """
    array = library.zeros(MIB)
    with elbowroom.Executor(device=library.device) as ex:
        total = ex.put(library.zeros(1))
        for way, pause_s in ((None, 0.005), ("in a row", 0), ("5 ms apart", 0.005)):
            gc.collect()  # or one that is due for earlier objects falls on some call
            library.spin(0.5)
            began, rounds, collected = time.perf_counter(), [], []
            for _ in range(20):
                collections, times = count_collections(), [time.perf_counter()]
                handle = ex.put(array)
                times.append(time.perf_counter())
                ex.submit(add, total.reduce(), handle.read)
                times.append(time.perf_counter())
                handle.free()
                times.append(time.perf_counter())
                rounds.append(numpy.diff(times) * 1e3)
                collected.append(count_collections() > collections)
                if pause_s:
                    time.sleep(pause_s)
            library.drain()
            kernel_s = time.perf_counter() - began
            total.get()
            if way:  # the first round starts the threads, and fills the pools
                calls = zip(("put", "submit", "free"), numpy.transpose(rounds), strict=True)
                figures = ", ".join(f"{name} {numpy.median(ms):.2f} ({max(ms):.2f})" for name, ms in calls)
                if collected[numpy.max(rounds, axis=1).argmax()]:
                    figures += "; the worst had a garbage collection in its round"
                is_met = judge_on_gpu(library, True, numpy.max(rounds) < 1)
                report(library, f"20 {way}, beside {kernel_s:.2f} s", f"median (worst) ms: {figures}", is_met)


def cycles(library: NumPy) -> None:
    rng, pending, ones = random.Random(0), deque(), library.zeros(1 << 18) + 1
    with elbowroom.Executor(device=library.device, memory="64M") as ex:
        total, wanted = ex.put(numpy.zeros(1)), 0

        def advance(count: int) -> None:
            nonlocal wanted
            for _ in range(count):
                handle = ex.put(ones[: (length := int(len(ones) ** rng.random()))])
                pending.append(ex.submit(add, total.reduce(), handle.read))
                handle.free()
                wanted += length
                if len(pending) > 32:
                    pending.popleft().result()
            assert total.get()[0] == wanted, "the sum is WRONG"

        watch_growth(library, "cycles", advance)


if __name__ == "__main__":
    parts = {"stream": stream, "product": product, "latency": latency, "cycles": cycles}
    main(__doc__, parts, ["stream", "product", "latency"])
