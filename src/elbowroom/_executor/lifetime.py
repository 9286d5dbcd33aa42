"""Closes the engines when the interpreter exits, and disables them in a forked child."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref

from elbowroom._executor.engine import Engine

_GRACE_SECONDS = 0.5  # after Ctrl-C, for the tasks that are running

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_is_exiting = False


def register(engine: Engine) -> None:
    _engines.add(engine)
    if _is_exiting:
        engine.close("interpreter shutdown")


def await_end(engine: Engine) -> None:
    try:
        engine.join()
    except KeyboardInterrupt:
        engine.abandon()
        raise


def _at_exit() -> None:
    """Finish what was submitted, as a thread pool does, except after Ctrl-C."""
    global _is_exiting
    _is_exiting, engines = True, list(_engines)
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(
        sys, "ps1"
    )
    for engine in engines:
        engine.close("interpreter shutdown")
        if is_interrupted:
            engine.abandon()
    for engine in engines:
        engine.join(_GRACE_SECONDS if engine.is_broken else None)


def _in_child() -> None:
    for engine in list(_engines):
        engine.reset_after_fork()
    _engines.clear()


with contextlib.suppress(RuntimeError):  # it is exiting already
    # What concurrent.futures uses: unlike `atexit`, it is also run in a child of multiprocessing.
    threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
