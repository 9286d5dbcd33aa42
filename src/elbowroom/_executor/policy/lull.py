"""For how long the next tasks wait, so that new workers can set themselves up on a quiet GPU.

Beside tasks that are always in the driver, such as PyTorch's SVDs, making a stream or a library's handle gets
on only in the gaps between them. It then takes seconds in place of milliseconds, or outlasts the queue.
"""

from __future__ import annotations

LONGEST_SECONDS = 1.0
HEAD_START_SECONDS = 0.05  # for a worker that makes its handles inside its first task, where we cannot see it


class Lull:
    """It counts from when it first keeps a task back, and does not come again once it is over."""

    def __init__(self) -> None:
        self._began_at: float | None = None
        self._busy_at, self._is_over = 0.0, False

    def holds(self, now: float, *, is_busy: bool) -> bool:
        """`is_busy` while a worker is seen to be warming, or one of the older ones is still in a task."""
        if self._began_at is None:
            self._began_at = self._busy_at = now
        if is_busy:
            self._busy_at = now
        self._is_over |= now - self._began_at >= LONGEST_SECONDS or now - self._busy_at >= HEAD_START_SECONDS
        return not self._is_over
