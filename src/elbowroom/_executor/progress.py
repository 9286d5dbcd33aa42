"""A bar on stderr for one `map`."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


class Bar:
    """Counts tasks as they end. It stops when the last has, or when the caller stops taking results."""

    def __init__(self, name: str, total: int | None) -> None:
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        self._progress = Progress(
            TextColumn(name.replace("{", "{{").replace("}", "}}"), markup=False),
            *columns,
            console=Console(stderr=True),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._row = self._progress.add_task(name, total=total)
        self._lock = threading.Lock()
        self._submitted = self._ended = 0
        self._is_complete = self._is_stopped = False
        self._progress.start()

    def feed(self, arguments: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        try:
            yield from arguments
        finally:
            self._is_complete = True
            self._progress.update(self._row, total=self._submitted)
            self._count(0)

    def watch(self, future: Future[Any]) -> None:
        self._submitted += 1
        future.add_done_callback(lambda done: self._count(1, not done.cancelled()))

    def follow(self, results: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from results
        finally:
            self.stop()

    def stop(self) -> None:
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._progress.stop()

    def _count(self, ended: int, has_run: bool = False) -> None:
        self._progress.advance(self._row, has_run)
        with self._lock:
            self._ended += ended
        if self._is_complete and self._ended == self._submitted:
            self.stop()
