"""Holds back the next tasks briefly, so that new workers can set themselves up on a quiet GPU.

Beside tasks that are always in the driver, such as PyTorch's SVDs, making a stream or a library's handle
advances only in the gaps between them. It then takes seconds in place of milliseconds.
"""

from __future__ import annotations

LONGEST_SECONDS = 1.0  # after a worker is added; and of all the waits together, since they may not help
HEAD_START_SECONDS = 0.05  # for a worker that makes its handles inside its first task, where we cannot see it


class WarmupPause:
    def __init__(self) -> None:
        self._left_seconds, self._until, self._busy_at = LONGEST_SECONDS, 0.0, 0.0
        self._held_at: float | None = None

    @property
    def is_on(self) -> bool:
        return self._held_at is not None

    def begin(self, now: float) -> None:
        """Note that a worker has been added."""
        self._until, self._busy_at = now + LONGEST_SECONDS, now

    def holds(self, now: float, *, is_wanted: bool, is_busy: bool) -> bool:
        """Return whether tasks must still wait. `is_busy` while a worker warms up, or an older one works."""
        if self._held_at is not None:
            self._left_seconds -= now - self._held_at
        if is_busy or self._held_at is None:
            self._busy_at = now
        elif now - self._busy_at >= HEAD_START_SECONDS:
            self._until = now
        self._held_at = now if is_wanted and now < self._until and self._left_seconds > 0 else None
        return self.is_on
