"""The live part of a batch's display. It uses no thread, since a batch forks."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from elbowroom._base import messages

if TYPE_CHECKING:
    from elbowroom._ui.progress import Row

_MOST_ROWS = 12
_ERASE = "\r\x1b[2K"  # the cursor's line may hold an echoed ^C
_UP_AND_ERASE = "\x1b[A\x1b[2K"


class Panel:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._height = 0

    def show(self, active: list[Row], ended: Counter[str], total: int, elapsed: float) -> None:
        table = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, None, None, None, 1):
            table.add_column(no_wrap=True, ratio=ratio)
        for row in active[: min(_MOST_ROWS, max(0, self._console.height - 3))]:
            age = messages.duration(int(time.monotonic() - (row.started_at or 0)))
            state = Text(row.state, "green" if row.state == "running" else "yellow")
            label = f"({row.label}) " if row.label else ""
            table.add_row(
                f"job {row.job}",
                state,
                row.where,
                age,
                Text(messages.printable(label + row.shown_command)),
            )
        counts = (
            Counter(row.state for row in active) + Counter(queued=total - ended.total() - len(active)) + ended
        )
        totals = Table.grid(padding=(0, 2))
        totals.add_row(
            ProgressBar(max(total, 1), ended.total(), width=20),
            f"{ended.total()}/{total}",
            Text(", ".join(f"{number} {state}" for state, number in counts.items()), no_wrap=True),
            Text(messages.duration(int(elapsed)), no_wrap=True),
        )
        with contextlib.suppress(OSError):  # even a capture flushes stderr, which may have been hung up
            with self._console.capture() as capture:
                self._console.print(Group(table, totals))
            self._replace(capture.get())

    def abandon(self) -> None:
        """Leave what is drawn on the screen, and draw below it next time."""
        self._height = 0

    def hide(self) -> None:
        self._replace("")

    def _replace(self, text: str) -> None:
        """Erase the panel and write `text`, unless we are in the background or the terminal is gone."""
        height, self._height = self._height, 0
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(2) == os.getpgrp():
                self._console.file.write(_ERASE + _UP_AND_ERASE * height + text)
                self._console.file.flush()
                self._height = text.count("\n")
