"""Decides what is tried next when a task runs out of memory."""

from __future__ import annotations

from enum import IntEnum


class RetryLevel(IntEnum):
    FIRST = 0
    RECLAIMED = 1
    FEWER = 2
    ALONE = 3  # with no other worker, cache or handle on the device
    SPLIT = 4
    FALLBACK = 5
    FAILED = 6


def after(
    retry_level: RetryLevel, *, concurrent_tasks: int, may_retry: bool, may_split: bool, has_fallback: bool
) -> RetryLevel:
    """Return the next level. `concurrent_tasks` includes the task itself. SPLIT repeats while `may_split`."""
    if may_retry:
        if retry_level is RetryLevel.FIRST:
            return RetryLevel.RECLAIMED
        if retry_level is RetryLevel.RECLAIMED and concurrent_tasks > 3:  # half of fewer than that is alone
            return RetryLevel.FEWER
        if retry_level < RetryLevel.ALONE:
            return RetryLevel.ALONE
        if retry_level <= RetryLevel.SPLIT and may_split:
            return RetryLevel.SPLIT
    return RetryLevel.FALLBACK if has_fallback and retry_level < RetryLevel.FALLBACK else RetryLevel.FAILED


def task_limit(retry_level: RetryLevel, concurrent_tasks: int) -> int:
    if retry_level is RetryLevel.FEWER:
        return concurrent_tasks // 2
    return 1 if retry_level in (RetryLevel.ALONE, RetryLevel.SPLIT) else 0
