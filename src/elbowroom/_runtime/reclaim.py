"""Gives memory back between attempts, on the program's own thread, with or without the shim."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading

from elbowroom._cuda import driver
from elbowroom._injected.helper import empty_caches
from elbowroom._runtime import callbacks
from elbowroom._runtime.arguments import name_of

_TURN_SECONDS = 5  # a callback on another thread may be waiting for a lock that this thread holds

_turn = threading.Lock()
_this_thread = threading.local()


def reclaim(*, call_back: bool) -> None:
    """Caches come last, because what the callbacks and the collector free goes into them."""
    if call_back and callbacks.registered:
        _call_back()
    gc.collect()
    empty_caches()
    if (cuda := driver.loaded()) and (ordinal := cuda.current_ordinal()) is not None:
        cuda.trim_pools(ordinal)


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is broken, closed or None
        sys.stderr.write(f"elbowroom: {text}\n")


def _call_back() -> None:
    """One thread at a time, and never from within a callback that has run out of memory itself."""
    if getattr(_this_thread, "is_calling_back", False) or not _turn.acquire(timeout=_TURN_SECONDS):
        return
    try:
        _this_thread.is_calling_back = True
        for callback in list(callbacks.registered):
            try:
                callback()
            except Exception as error:
                say(f"the on_pressure callback {name_of(callback)} raised {error!r}")
    finally:
        _this_thread.is_calling_back = False
        _turn.release()
