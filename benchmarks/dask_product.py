"""The tiled product in dask.array, with CuPy and dask-cuda's spilling.

On the CPU it runs in plain Dask, which only checks the benchmark.
"""

from __future__ import annotations

import time
from typing import Any

import dask.array
import numpy
from distributed import Client, LocalCluster, wait

Tiles = dict[tuple[int, int], Any]
_LOCAL = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}


def open_cluster(device: str, budget_bytes: int) -> Any:
    # With no dashboard, the scheduler still serves its health checks, by default on every interface.
    options = {**_LOCAL, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    if device == "cpu":
        return LocalCluster(**options)
    from dask_cuda import LocalCUDACluster

    return LocalCUDACluster(device_memory_limit=budget_bytes, **options)


def to_device(tile: Any, device: str) -> Any:
    if device == "cpu":
        return tile
    import cupy

    return cupy.asarray(tile)


def to_host(tile: Any) -> Any:
    return tile if isinstance(tile, numpy.ndarray) else tile.get()


def multiply(a: Tiles, b: Tiles, device: str, budget_bytes: int, most_s: float) -> tuple[float, Tiles]:
    """The seconds from when the worker has both inputs until it has the product, and that product.

    It is empty if it was stopped after `most_s`.
    """
    rows, sample = range(max(a)[0] + 1), a[0, 0]
    meta = to_device(sample[:0, :0], device)
    with open_cluster(device, budget_bytes) as cluster, Client(cluster) as client:

        def put(tile: Any) -> Any:
            there = client.submit(to_device, client.scatter(tile, hash=False), device)
            return dask.array.from_delayed(dask.delayed(there), sample.shape, meta=meta)

        left, right = (
            dask.array.block([[put(x[i, j]) for j in rows] for i in rows]).persist() for x in (a, b)
        )
        wait([left, right])
        wait((left.blocks[0, :2] @ right.blocks[:2, 0]).persist())  # loads cuBLAS and the kernels

        began = time.perf_counter()
        try:
            wait(product := (left @ right).persist(), timeout=most_s)
        except TimeoutError:
            return most_s, {}
        seconds = time.perf_counter() - began
        tiles = product.map_blocks(to_host, meta=sample[:0, :0]).blocks
        return seconds, {at: tiles[at].compute() for at in a}
