"""Decides what one call does after each failure. Pure."""

from __future__ import annotations

from enum import Enum, auto

from elbowroom._runtime.retry.size_search import Search


class Step(Enum):
    PASS_ON = auto()  # the error is not ours to handle
    RETRY = auto()  # after reclaiming everything
    STEP_BACK = auto()  # to a size that has worked: no reason to empty the program's own caches
    GIVE_UP = auto()


class Attempts:
    """The sizes that one call tries. A call with nothing to shrink counts as one that wants size 1."""

    def __init__(self, search: Search, wanted: int) -> None:
        self.wanted, self.size = wanted, search.first(wanted)
        self.failed_size: int | None = None
        self.has_reclaimed = False
        self._search = search

    @property
    def is_stepping_up(self) -> bool:
        return self.size < self.wanted and self.failed_size is None and self._search.is_step_up(self.size)

    def fail(self, *, lacks_memory: bool) -> Step:
        if self.is_stepping_up:
            self._shrink()
            return Step.STEP_BACK
        if not self.has_reclaimed:  # a doubtful error too: another thread may have made the room since
            self.has_reclaimed = True
            return Step.RETRY
        if not lacks_memory:
            return Step.PASS_ON
        if self.size == 1:
            return Step.GIVE_UP
        self._shrink()
        return Step.RETRY

    def _shrink(self) -> None:
        self.failed_size, self.size = self.size, self._search.below(self.size)
