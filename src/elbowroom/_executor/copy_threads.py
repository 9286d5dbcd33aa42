"""The threads that move handles' data ahead of the tasks."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable


class CopyThreads:
    """Not a `ThreadPoolExecutor`: that refuses work at exit, while the queued tasks still have to run."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, copy: Callable[[], None]) -> bool:
        """Queue a copy. Returns False if no thread can be started for it."""
        if len(self._threads) < self._most:
            thread = threading.Thread(target=self._serve, name="elbowroom-copy", daemon=True)
            with contextlib.suppress(RuntimeError):  # at a limit on threads
                thread.start()
                self._threads.append(thread)
        if self._threads:
            self._queue.put(copy)
        return bool(self._threads)

    def stop(self) -> list[threading.Thread]:
        for _ in self._threads:
            self._queue.put(None)
        return self._threads

    def _serve(self) -> None:
        while (copy := self._queue.get()) is not None:
            with contextlib.suppress(
                Exception
            ):  # the data stays, and whoever next needs the room is told why
                copy()
            del copy
