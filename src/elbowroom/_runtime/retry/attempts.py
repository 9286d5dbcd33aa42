"""What one call does after each failure. Pure."""

from __future__ import annotations

from enum import Enum, auto

from elbowroom._runtime.oom import Verdict
from elbowroom._runtime.retry.size_search import Search

_ROOMY_BYTES = 1 << 30  # more than any library's handle or a context takes


class Step(Enum):
    PASS_ON = auto()  # the error is not ours to handle
    RETRY = auto()  # after reclaiming everything
    STEP_BACK = auto()  # to a size that has worked: no reason to empty the program's own caches
    GIVE_UP = auto()


def has_room(free_bytes: int | None, total_bytes: int | None) -> bool:
    """Whether the GPU was seen to have so much free that a library cannot have lacked memory."""
    return bool(free_bytes and total_bytes and free_bytes > min(_ROOMY_BYTES, total_bytes // 4))


class Attempts:
    """A call with nothing to shrink is one that wants size 1."""

    def __init__(self, search: Search, wanted: int) -> None:
        self.wanted, self.size = wanted, search.first(wanted)
        self.failed_size: int | None = None
        self.has_reclaimed = False
        self._search = search

    @property
    def is_venturing(self) -> bool:
        return self.size < self.wanted and self.failed_size is None and self._search.is_venture(self.size)

    def fail(self, verdict: Verdict, *, had_room: bool) -> Step:
        if verdict in (Verdict.OTHER, Verdict.FATAL):
            return Step.PASS_ON
        if self.is_venturing:
            self._shrink()
            return Step.STEP_BACK
        if not self.has_reclaimed:  # a doubtful error too: another thread may have made the room since
            self.has_reclaimed = True
            return Step.RETRY
        if verdict is Verdict.DOUBTFUL and had_room:
            return Step.PASS_ON
        if self.size == 1:
            return Step.GIVE_UP
        self._shrink()
        return Step.RETRY

    def _shrink(self) -> None:
        self.failed_size, self.size = self.size, self._search.below(self.size)
