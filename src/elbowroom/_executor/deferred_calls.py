"""Calls that are to run under the engine's lock. A finalizer, which may run under any lock, queues them."""

from __future__ import annotations

import contextlib
import queue
from collections import deque
from collections.abc import Callable


class DeferredCalls:
    def __init__(self) -> None:
        self.pending: deque[Callable[[], object]] = deque()  # each is run under the engine's lock
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def sleep(self, seconds: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)

    def run(self) -> None:
        while self.pending:
            self.pending.popleft()()
