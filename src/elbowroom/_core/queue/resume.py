"""Decides which lines of a batch `--resume` and `rerun` run again."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from enum import Enum, auto


class Need(Enum):
    NOTHING = auto()
    RUN = auto()  # it has not finished, or did so before a line above its `wait`
    RUN_AFTER_ABOVE = auto()  # a line above its `wait` has to run, so no run of it so far can count


class Redo:
    """Takes a batch's lines in order. A run counts if it followed the runs of all lines above its `wait`."""

    def __init__(self) -> None:
        self._stage = 0
        self._latest_above = self._latest = -math.inf

    def needs(self, lines: Iterable[tuple[int, int | None]]) -> Iterator[Need]:
        """Yield each line's need. A line is its stage, and the serial number of its finished run, or None."""
        for stage, serial in lines:
            if stage > self._stage:
                self._stage, self._latest_above = stage, self._latest
            if serial is not None and serial > self._latest_above:
                self._latest = max(self._latest, serial)
                yield Need.NOTHING
            else:
                self._latest = math.inf
                yield Need.RUN_AFTER_ABOVE if self._latest_above == math.inf else Need.RUN
