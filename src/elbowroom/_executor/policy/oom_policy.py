"""What is tried next when a task runs out of memory."""

from __future__ import annotations

from enum import IntEnum


class Rung(IntEnum):
    FIRST = 0
    RECLAIMED = 1
    FEWER = 2
    ALONE = 3  # with no other worker, cache or handle on the device
    SPLIT = 4
    FALLBACK = 5
    FAILED = 6


def after(rung: Rung, *, crowd: int, may_retry: bool, may_split: bool, has_fallback: bool) -> Rung:
    """`crowd` counts the tasks that ran with it, and itself. SPLIT is repeated for as long as it may be."""
    if may_retry:
        if rung is Rung.FIRST:
            return Rung.RECLAIMED
        if rung is Rung.RECLAIMED and crowd > 3:  # half of fewer than that is alone
            return Rung.FEWER
        if rung < Rung.ALONE:
            return Rung.ALONE
        if rung <= Rung.SPLIT and may_split:
            return Rung.SPLIT
    return Rung.FALLBACK if has_fallback and rung < Rung.FALLBACK else Rung.FAILED


def crowd_limit(rung: Rung, crowd: int) -> int:
    if rung is Rung.FEWER:
        return crowd // 2
    return 1 if rung in (Rung.ALONE, Rung.SPLIT) else 0
