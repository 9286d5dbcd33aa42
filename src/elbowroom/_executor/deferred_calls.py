"""How a finalizer reaches the engine. It may run anywhere, under any lock, so it only enqueues."""

from __future__ import annotations

import contextlib
import queue
from collections import deque
from collections.abc import Callable


class Mailbox:
    def __init__(self) -> None:
        self.errands: deque[Callable[[], object]] = deque()  # each is run under the engine's lock
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def post(self, errand: Callable[[], object]) -> None:
        self.errands.append(errand)
        self.ring()

    def ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def sleep(self, seconds: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=seconds)

    def empty(self) -> None:
        while self.errands:
            self.errands.popleft()()
