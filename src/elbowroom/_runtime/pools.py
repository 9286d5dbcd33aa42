"""What the frameworks that the program has loaded say of their memory. None is imported here."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple


class Pool(NamedTuple):
    held_bytes: int = 0
    idle_bytes: int = 0  # the part that emptying it would give back


def pools(ordinal: int) -> Pool:
    """All of them together, on the GPU whose context is current."""
    found = []
    for measure in (_torch, _cupy, _numba):
        with contextlib.suppress(Exception):  # half imported, or unlike any we know: the others still count
            found.append(measure(ordinal))
    return Pool(sum(pool.held_bytes for pool in found), sum(pool.idle_bytes for pool in found))


def is_capturing() -> bool:
    """Whether this thread is recording a graph. It must have a context, or asking would make one."""
    with contextlib.suppress(Exception):
        if (cuda := _torch_cuda()) and cuda.is_current_stream_capturing():
            return True
    with contextlib.suppress(Exception):
        stream = sys.modules["cupy"].cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())
    return False


def _torch_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() else None


def _torch(ordinal: int) -> Pool:
    """By segment: the totals count as cached what a graph keeps, and the gaps between live tensors.

    With the `cudaMallocAsync` backend this raises, and rightly counts nothing: that pool is the driver's.
    """
    cuda = _torch_cuda()
    segments = [each for each in cuda.memory_snapshot() if each["device"] == ordinal] if cuda else []
    idle_bytes = sum(
        each["total_size"] - each["allocated_size"]
        for each in segments
        if not any(each.get("segment_pool_id", ()))
        and (each.get("is_expandable") or not each["allocated_size"])
    )
    return Pool(sum(each["total_size"] for each in segments), idle_bytes)


def _cupy(_: int) -> Pool:
    if (cupy := sys.modules.get("cupy")) is None:
        return Pool()
    candidates = {cupy.get_default_memory_pool(), getattr(cupy.cuda.get_allocator(), "__self__", None)}
    found = [pool for pool in candidates if isinstance(pool, cupy.cuda.MemoryPool)]
    return Pool(sum(pool.total_bytes() for pool in found), sum(pool.free_bytes() for pool in found))


def _numba(ordinal: int) -> Pool:
    module = sys.modules.get("numba.cuda.cudadrv.driver")
    # Not getattr: a missing attribute of Numba's driver object initialises CUDA.
    device = vars(module.driver).get("devices", {}).get(ordinal) if module else None
    if device is None or device.primary_context is None:
        return Pool()
    manager = device.primary_context.memory_manager
    idle_bytes = manager.deallocations._size
    return Pool(idle_bytes + sum(block.size for block in list(manager.allocations.values())), idle_bytes)
