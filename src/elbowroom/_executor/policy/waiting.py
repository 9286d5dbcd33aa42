"""Decides which task that waits for memory in mid-run goes on, and which one fails if none can.

A task is called only once, so two that each hold half of what they need cannot be helped. To keep that from
happening, a task asks before it outgrows its reservation, and only one at a time may outgrow it by much.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

from elbowroom._executor.policy import accounting
from elbowroom._executor.policy.accounting import expected_bytes, usual_bytes
from elbowroom._executor.policy.model import Answer, DeviceBudget, Task, Wait

STEADY_SECONDS = 5.0  # without growth, after which the largest task is believed to need at most twice as much
# For so long the tasks that are waited for may use no CPU. Then they are taken to be waiting for the waiter.
IDLE_BEFORE_GROWTH_SECONDS, IDLE_BEFORE_REFUSAL_SECONDS = 15.0, 120.0
GRACE_SECONDS = 0.1  # after a task has ended, for whoever takes its result to let go of it
_FOLLOWERS_SHARE = 1 / 8  # of the capacity, for the unexpected growth of all tasks but the largest
_OVERCOMMIT = 1 / 32  # of the capacity: half of the margin that is kept for fragmentation


def leaves_room_to_finish(budget: DeviceBudget, sizes: dict[Task, int], now: float) -> bool:
    """Return whether, at these sizes, the task that is furthest beyond its estimate could still grow."""
    excesses = [max(0, size_bytes - expected_bytes(task)) for task, size_bytes in sizes.items()]
    largest, share_bytes = max(excesses), _FOLLOWERS_SHARE * budget.capacity_bytes
    if now - budget.grew_at >= STEADY_SECONDS:
        share_bytes = max(share_bytes, budget.capacity_bytes - 2 * largest)
    return sum(excesses) - largest <= share_bytes or now - budget.active_at >= IDLE_BEFORE_GROWTH_SECONDS


def answers(budget: DeviceBudget, now: float, *, awaits_consumer: bool) -> Iterator[tuple[Wait, Answer]]:
    """Yield the waits that end now, and remove them from the budget. The task that holds most goes first."""
    waits = sorted(budget.waits.values(), key=lambda wait: (-wait.task.allowed_bytes, wait.task.number))
    failed = [wait for wait in waits if wait.has_failed]
    for wait in waits:
        if wait.has_failed and wait.task.refused_at == budget.releases:  # another hook, for the same failure
            yield _end(budget, wait, Answer.REFUSE, now)
            return
        if not wait.has_failed and (wait.task.may_retry or (not failed and _may_grow(budget, wait, now))):
            yield _end(budget, wait, Answer.GO, now)
    # One at a time: together, they would each take a part of what was freed.
    untried = next((wait for wait in failed if wait.task.tried_at != budget.releases), None)
    if untried and budget.retried_at != budget.releases:
        budget.retried_at = budget.releases
        yield _end(budget, untried, Answer.GO, now)
        return
    if not budget.waits:
        return
    idle_seconds = now - budget.active_at if _has_task_at_work(budget) else float("inf")
    if idle_seconds < IDLE_BEFORE_GROWTH_SECONDS:
        return
    if uncleared := next((wait for wait in failed if wait.task.cleared_at != budget.releases), None):
        uncleared.task.cleared_at = budget.releases
        yield _end(budget, uncleared, Answer.CLEAR, now)
    elif paused := next((wait for wait in waits if not wait.has_failed and wait.task in budget.waits), None):
        yield _end(budget, paused, Answer.GO, now)
    elif awaits_consumer or now - budget.active_at < GRACE_SECONDS:
        return
    elif idle_seconds >= IDLE_BEFORE_REFUSAL_SECONDS:
        yield _end(budget, _victim(budget, failed), Answer.REFUSE, now)


def _wanted_bytes(wait: Wait) -> int:
    """Return what a task asks for: all that others like it have needed, so that it does not stop again."""
    return max(wait.held_bytes + wait.size_bytes, usual_bytes(wait.task))


def _may_grow(budget: DeviceBudget, wait: Wait, now: float) -> bool:
    sizes = {task: task.allowed_bytes for task in budget.admitted} | {wait.task: _wanted_bytes(wait)}
    room_bytes = budget.ceiling_bytes - budget.data.pinned_bytes + _OVERCOMMIT * budget.capacity_bytes
    return sum(sizes.values()) <= room_bytes and leaves_room_to_finish(budget, sizes, now)


def _has_task_at_work(budget: DeviceBudget) -> bool:
    """Return whether any task of the budget can end without one of the waiters."""
    stuck = sum(
        task in budget.waits or all(other.budget in (None, budget) for other in task.awaited)
        for task in budget.admitted
        if task.awaited or task in budget.waits
    )
    return budget.busy > stuck or any(task.phase == "staging" for task in budget.admitted)


def _victim(budget: DeviceBudget, failed: list[Wait]) -> Wait:
    """Choose one that could not fit alone; else one that may run again; else the youngest."""

    def rank(wait: Wait) -> tuple[bool, bool, int]:
        is_hopeless = wait.held_bytes + wait.size_bytes > budget.capacity_bytes
        return is_hopeless, wait.task.may_retry, wait.task.number

    return max(failed, key=rank)


def _end(budget: DeviceBudget, wait: Wait, answer: Answer, now: float) -> tuple[Wait, Answer]:
    task = wait.task
    del budget.waits[task]
    if answer is Answer.REFUSE:
        task.refused_at = budget.releases
    elif wait.has_failed:
        task.tried_at = budget.releases
    else:
        if (wanted_bytes := _wanted_bytes(wait)) > max(map(attrgetter("allowed_bytes"), budget.admitted)):
            budget.grew_at = now
        task.allowed_bytes = wanted_bytes
        accounting.reserve(budget, task, wanted_bytes)
        if not task.footprint.family.known:
            task.footprint.note_running(wait.held_bytes + wait.size_bytes - task.written_bytes)
    return wait, answer
