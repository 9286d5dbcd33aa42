"""Keeps the program's signal handlers out of the executor's bookkeeping.

Python runs a handler between any two steps of the main thread. One that raised there, as Ctrl-C's does, would
leave a task half queued, and all that waits for it would hang. A signal mask is no help: another thread takes
the signal, and the handler still runs on the main one. So the handlers are swapped for the length of a call.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in slow look-ups of enums
import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from operator import attrgetter
from types import FrameType
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_Action = ctypes.c_char * 256  # room for a struct sigaction
_sigaction = (lambda *_: 0) if sys.platform == "win32" else ctypes.PyDLL(None).sigaction  # it keeps the GIL


class Condition(threading.Condition):
    """A condition whose `with` goes straight to the lock, so that no signal can leave that held."""

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class _DeferringHandler:
    """A signal handler that only notes signals. Left installed, as by a fork, it forwards them."""

    __slots__ = ("arrived", "replaced", "thread")

    def __init__(self, thread: int) -> None:
        self.thread: int | None = thread
        self.arrived: list[tuple[int, FrameType | None]] = []
        self.replaced: dict[int, tuple[Callable[[int, FrameType | None], object], Any]] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.thread == threading.get_ident():
            self.arrived.append((number, frame))
        else:
            self.replaced[number][0](number, frame)

    def install(self) -> None:
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                _sigaction(number, None, action := _Action())
                self.replaced[number] = handler, action
                try:
                    _signal.signal(number, self)
                except ValueError:  # in an embedded Python, what `threading` calls main may handle no signals
                    return

    def uninstall(self) -> None:
        for number, (handler, action) in self.replaced.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)
                _sigaction(number, action, None)  # Python forgets its flags, and a C library's own handler

    def deliver(self) -> None:
        arrival = self.arrived.pop(0)
        try:
            self(*arrival)
        finally:
            if self.arrived:
                self.deliver()


def deferring_signals(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Wrap a function so that signals are handled only as it ends. It must never wait for a task."""

    @functools.wraps(function)
    def call(*positional: _P.args, **named: _P.kwargs) -> _T:
        if (thread := threading.get_ident()) != threading.main_thread().ident:
            return function(*positional, **named)
        deferring = _DeferringHandler(thread)
        try:
            deferring.install()
            return function(*positional, **named)
        finally:
            try:
                deferring.uninstall()
            finally:
                deferring.thread = None
                if deferring.arrived:
                    deferring.deliver()

    return call
