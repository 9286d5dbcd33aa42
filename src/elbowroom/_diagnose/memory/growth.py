"""Tells from the ages of what a line holds whether it leaks, and how fast, or loads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from elbowroom._base.sizes import MIB
from elbowroom._flight.usage import Birth, Line, Usage

_LEAST_BIRTHS = 6
_LEAST_VISITS = 6
_LEAST_PASSES = 4
_LEAST_TURNOVER = 8  # what the process allocated meanwhile, in multiples of what the line kept
_LEAST_WORK = 1.5  # likewise, for there to have been any work between its allocations
_SLOWEST_LOAD = 2 * MIB  # a second
_SKIPPED_SHARES = (0, 0.1, 0.5)  # of its oldest bytes, which it may have held since before the leak began
_EVENNESS = 4


class Growth(NamedTuple):
    bytes: int
    seconds: float
    since_bytes: int  # how much the process has allocated since it began

    @property
    def bytes_per_second(self) -> int:
        return round(self.bytes / self.seconds)


def even_growth(line: Line) -> Growth | None:
    """Return the growth of a line whose blocks were allocated at an even pace, up to the present."""
    for share in _SKIPPED_SHARES:
        births, skipped_bytes = line.births, 0
        while len(births) > 1 and skipped_bytes < share * line.bytes:
            births, skipped_bytes = births[1:], skipped_bytes + births[0].bytes
        if len(births) >= _LEAST_BIRTHS and (growth := _growth_since(births[0], births[1:])):
            return growth
    return None


def _growth_since(first: Birth, births: Sequence[Birth]) -> Growth | None:
    """The last quarter has the current step's own blocks too, so it need only have some."""
    quarters = [0] * 4
    early = []
    for birth in births:
        quarter = 3 - min(3, max(0, 4 * birth.since_bytes // max(first.since_bytes, 1)))
        quarters[quarter] += birth.bytes
        early += [birth] * (quarter < 3)
    if min(quarters) <= 0 or min(quarters[:3]) * _EVENNESS < max(quarters[:3]):
        return None
    early_bytes = sum(quarters[:3])
    grown_bytes = early_bytes + min(quarters[3], max(quarters[:3]))
    early_seconds = max(first.age_microseconds - early[-1].age_microseconds, 1) / 1e6
    return Growth(grown_bytes, early_seconds * grown_bytes / early_bytes, first.since_bytes)


def _has_ended(line: Line, growth: Growth) -> bool:
    return line.births[-1].age_microseconds / 1e6 > max(growth.seconds / 2, 2)


def is_still_loading(line: Line, usage: Usage) -> bool:
    """Return whether a running job is in a loop of its own that loads."""
    growth = even_growth(line)
    return bool(
        growth and line.visits >= _LEAST_VISITS and not _has_ended(line, growth) and loads(line, usage)
    )


def loads(line: Line, usage: Usage) -> bool:
    """Return whether the line has allocated block after block, with no steps of work between them."""
    growth = even_growth(line)
    if growth is None or line.passes >= _LEAST_PASSES:
        return False
    recounted = bool(usage.latest_pool)  # a block for which a pool has grown is counted as the driver's too
    slow = [
        later.bytes < _SLOWEST_LOAD * (earlier.age_microseconds - later.age_microseconds) / 1e6
        for earlier, later in itertools.pairwise(line.births)
    ]
    return growth.since_bytes < (_LEAST_WORK + recounted) * growth.bytes and 2 * sum(slow) < len(slow)


def leak(line: Line, usage: Usage, *, is_now: bool, is_in_loader: bool) -> Growth | None:
    """Return the growth of a line that leaks.

    One forward pass grows evenly too, but in one call or one pass. So does a framework's loader, which may
    convert each block, and use threads that have no line. A queue of fixed length has blocks of all ages,
    but the process's peak stays where it was.
    """
    growth = even_growth(line)
    if growth is None or usage.since_peak_bytes > 0.75 * growth.since_bytes or loads(line, usage):
        return None
    if is_in_loader and not (line.file and line.visits >= _LEAST_VISITS):
        return None
    if is_now and _has_ended(line, growth):
        return None
    has_turnover = not line.passes and growth.since_bytes >= _LEAST_TURNOVER * growth.bytes
    return growth if line.visits >= _LEAST_VISITS or line.passes >= _LEAST_PASSES or has_turnover else None
