"""An allocator for CuPy that stands in front of its memory pool, so that a task's allocations can wait.

A memory hook would do, but it slows every small operation.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

from elbowroom._runtime.frameworks.hooks import Watch

_COUNTED_BYTES = 256 << 10  # smaller blocks wait only when they fail


class _ThisThread(threading.local):
    watch: Watch | None = None


this_thread = _ThisThread()


class _Charge:
    """Counts a block towards the task that allocated it, until the block is freed."""

    __slots__ = ("_size_bytes", "_task", "_watch")

    def __init__(self, watch: Watch, size_bytes: int) -> None:
        self._watch, self._task, self._size_bytes = watch, watch.task, size_bytes
        watch.held_bytes += size_bytes

    def __del__(self) -> None:
        if (watch := self._watch).task == self._task:
            watch.held_bytes -= min(self._size_bytes, watch.held_bytes)


def install(cuda: Any) -> bool:
    """Wrap CuPy's allocator if it is a pool's. Returns whether the current one is wrapped."""
    current = cuda.get_allocator()
    if getattr(getattr(current, "__func__", None), "__module__", None) == __name__:
        return True
    if not isinstance(pool := getattr(current, "__self__", None), cuda.MemoryPool):
        return False
    try:
        # A method of the pool, since that is how programs find the pool that is in use.
        cuda.set_allocator(MethodType(_wrap(current, cuda.memory.OutOfMemoryError), pool))
    except ValueError:  # inside `using_allocator`
        return False
    return True


def _wrap(malloc: Callable[[int], Any], out_of_memory: type[Exception]) -> Callable[[Any, int], Any]:
    def allocate(pool: Any, size_bytes: int) -> Any:
        if size_bytes >= _COUNTED_BYTES and (watch := this_thread.watch) and watch.allowed_bytes:
            return allocate_counted(pool, size_bytes, watch)
        try:
            return malloc(size_bytes)
        except out_of_memory:
            if not ((watch := this_thread.watch) and watch.allowed_bytes):
                raise
        return allocate_waiting(size_bytes, watch)

    def allocate_counted(pool: Any, size_bytes: int, watch: Watch) -> Any:
        if watch.held_bytes + size_bytes > watch.allowed_bytes:
            watch.before_growth(size_bytes)
        pool_bytes = pool.total_bytes()
        pointer = allocate_waiting(size_bytes, watch)
        if hasattr(pointer.mem, "__dict__"):
            pointer.mem.elbowroom_charge = _Charge(watch, size_bytes)
        if pool.total_bytes() > pool_bytes:
            watch.on_pool_growth(0)
        return pointer

    def allocate_waiting(size_bytes: int, watch: Watch) -> Any:
        for failures in itertools.count():
            try:
                return malloc(size_bytes)
            except out_of_memory:
                if not watch.after_failure(size_bytes, failures):
                    raise

    return allocate
