"""Gives memory back between attempts, on the program's own thread, with or without the shim."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator

from elbowroom._cuda import driver
from elbowroom._injected.helper import empty_caches, reclaim_steps
from elbowroom._runtime import callbacks

_LOCK_SECONDS = 5  # a callback on another thread may be waiting for a lock that this thread holds

_lock = threading.Lock()
_this_thread = threading.local()


def reclaim(*, call_back: bool) -> None:
    """Take all of the guard's steps at once, with or without the callbacks, and then empty the caches."""
    with _callbacks(call_back) as chosen:
        for step in reclaim_steps(chosen, gc.collect, say):
            step()
    empty_caches()
    if (cuda := driver.loaded()) and (ordinal := cuda.current_ordinal()) is not None:
        cuda.trim_pools(ordinal)


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is broken, closed or None
        sys.stderr.write(f"elbowroom: {text}\n")


@contextlib.contextmanager
def _callbacks(are_wanted: bool) -> Iterator[list[Callable[[], object]]]:
    """Yield the callbacks to one thread at a time, and none to a callback that is itself out of memory."""
    is_nested = getattr(_this_thread, "is_calling_back", False)
    if not (are_wanted and callbacks.registered) or is_nested or not _lock.acquire(timeout=_LOCK_SECONDS):
        yield []
        return
    try:
        _this_thread.is_calling_back = True
        yield list(callbacks.registered)
    finally:
        _this_thread.is_calling_back = False
        _lock.release()
