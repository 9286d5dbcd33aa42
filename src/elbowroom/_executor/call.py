"""A task with its function and arguments, its future, and its waiting allocations."""

from __future__ import annotations

import concurrent.futures
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from elbowroom._cuda.context import StreamEvent
from elbowroom._executor import interrupts
from elbowroom._executor.meters import Measurement
from elbowroom._executor.options import Function, Options
from elbowroom._executor.policy.model import Answer, Task, Use, Version, Wait
from elbowroom._runtime.frameworks.base import Framework
from elbowroom._runtime.retry.changes import Snapshot


class _Engine(Protocol):
    def begin_waiting(self, call: Call) -> Callable[[], None] | None: ...


@dataclass(eq=False, slots=True)
class AllocationRequest(Wait):
    """A waiting allocation, its answer, and what must leave the device before its task goes on."""

    answer: Answer | None = None
    retiring: list[threading.Thread] = field(default_factory=list)
    leaving: tuple[Version, ...] = ()
    answered: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class Call(Task):
    options: Options
    function: Function
    positional: tuple[Any, ...]
    named: dict[str, Any]
    future: Future = field(init=False)
    name: str = ""
    arrays: list[tuple[Framework, Any]] | tuple[()] = ()
    targets: dict[int, Use] | None = None  # by the id of each Access among its arguments
    caller_events: tuple[StreamEvent, ...] = ()  # the caller's streams, as they were at `submit`
    streams: dict[tuple[Framework, int], Any] | None = None

    is_internal: bool = False  # a merge or a copy, which the statistics leave out
    is_trial: bool = False  # it runs only to be measured
    has_begun: bool = False
    ancestors: tuple[Call, ...] = ()  # the tasks that submitted it, and those that submitted them
    has_written: bool = False  # to a handle, through a task that it submitted, which cannot be undone
    is_settled: bool = False  # its future has been failed from outside
    is_measured: bool = False
    measurement: Measurement | None = None
    snapshot: Snapshot | None = None  # of its arguments, if it may be called again
    staging_error: BaseException | None = None
    retiring: list[threading.Thread] | tuple[()] = ()  # workers that must be gone before it runs
    waiter_locks: tuple[threading.Lock, ...] = ()  # to release at its end: one for each `get` that waits

    split_depth: int = 0
    may_split: bool = True
    oversize: float = 0.0  # its declared size, as a multiple of what there is

    def drop_references(self) -> None:
        """Drop the function and its arguments. Call it outside the lock: the program's finalizers may run."""
        self.future._link.awaited = None
        gone: Any = None
        self.future = self.function = self.positional = self.named = self.options = gone
        self.arrays = self.caller_events = self.ancestors = ()
        self.targets = self.streams = self.cause = self.staging_error = self.snapshot = None


class Future(concurrent.futures.Future[Any]):
    """A future that tells the engine who waits for it, so that a waiting task gives way to the awaited."""

    def __init__(self, engine: _Engine, call: Call) -> None:
        super().__init__()
        self._condition.__class__ = interrupts.Condition  # cheaper than to make another
        self._waiters = self._link = _Waiters()
        self._link.awaited = engine, call

    def cancel(self) -> bool:
        awaited = self._link.awaited
        is_cancelled = super().cancel()
        if is_cancelled and awaited:
            awaited[1].is_skipped = True
        return is_cancelled

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[Any]], object]) -> None:
        """Count a callback as a wait if an event loop is running, since that is how a loop waits."""
        asyncio = sys.modules.get("asyncio")
        if asyncio and asyncio._get_running_loop() and (stop := self._link.begin()):
            super().add_done_callback(lambda _: stop())
        super().add_done_callback(fn)

    def result(self, timeout: float | None = None) -> Any:
        stop = self._link.awaited and self._link.begin()
        try:
            return super().result(timeout)
        finally:
            if stop:
                stop()
            del self  # or the exception's traceback would hold its future in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        stop = self._link.begin()
        try:
            return super().exception(timeout)
        finally:
            if stop:
                stop()


class _Waiters(list[Any]):
    """A future's list of waiters. `wait` and `as_completed` add to it, and call no method of the future."""

    __slots__ = ("awaited",)
    awaited: tuple[_Engine, Call] | None  # until the task has ended

    def begin(self) -> Callable[[], None] | None:
        return awaited[0].begin_waiting(awaited[1]) if (awaited := self.awaited) else None

    def append(self, waiter: Any) -> None:
        if stop := self.begin():
            vars(waiter).setdefault("elbowroom_stops", {})[id(self)] = stop
        super().append(waiter)

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        if stop := vars(waiter).get("elbowroom_stops", {}).pop(id(self), None):
            stop()
