"""The search for the largest size that works. Pure.

A call that has succeeded is never run again, so one call can only go down. The way back up is a bisection
that takes one step in each later call.
"""

from __future__ import annotations

from typing import NamedTuple

FIRST_PATIENCE_CALLS = 32


class Search(NamedTuple):
    fits: int = 0  # the largest size that is known to work
    fails: int | None = None  # the smallest that is known not to
    settled_calls: int = 0  # those held down to `fits` since the two met
    patience_calls: int = FIRST_PATIENCE_CALLS  # after so many, `fails` is tried again

    def first(self, wanted: int) -> int:
        """Return the size with which a call begins."""
        if self.fails is None or wanted < self.fails:
            return wanted
        if self.settled_calls >= self.patience_calls:  # the shortage may have passed
            return self.fails
        return (self.fits + self.fails) // 2

    def is_step_up(self, size: int) -> bool:
        """Return whether the size is above any that is known to work, so that it may well fail."""
        return self.fails is not None and size > self.fits

    def below(self, failed: int) -> int:
        """Return the size to try next, or 0 if there is none."""
        return max(failed // 2, self.fits if self.fits < failed else 0)

    def after(self, wanted: int, worked: int, failed: int | None) -> Search:
        """Learn from a call that succeeded; `failed` is the smallest size that it gave up.

        One that failed at every size teaches nothing: its input was at fault, not the size.
        """
        if failed is not None:
            if (worked, failed) == (self.fits, self.fails):
                return Search(worked, failed, patience_calls=2 * self.patience_calls)
            return Search(worked, failed)
        if self.fails is not None and worked >= self.fails:
            return Search(worked)
        if worked > self.fits:
            return Search(worked, self.fails)
        return self._replace(settled_calls=self.settled_calls + (worked < wanted))
