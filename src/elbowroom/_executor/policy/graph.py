"""Orders the tasks that share data, so that they give the result of running one after another."""

from __future__ import annotations

from collections.abc import Iterator

from elbowroom._executor.policy.model import NEVER, Failure, Mode, Task


def link(task: Task) -> None:
    before: set[Task] = set()
    for use in task.uses:
        record = use.record
        if record.writer:
            before.add(record.writer)
        if use.mode is Mode.READ:
            record.readers.add(task)
        else:
            before |= record.readers
            record.writer, record.readers = task, set()
        record.users[task] = None
        record.next_use = min(record.next_use, task.number)
    task.before, task.after = before, []
    for earlier in before:
        assert isinstance(earlier.after, list)
        earlier.after.append(task)


def unlink(task: Task) -> list[Task]:
    """Remove a task that has ended, and return the tasks that waited for nothing else."""
    for use in task.uses:
        record = use.record
        record.readers.discard(task)
        if record.writer is task:
            record.writer = None
        del record.users[task]
        record.next_use = next(iter(record.users)).number if record.users else NEVER
    later, task.after = task.after, ()
    for each in later:
        assert isinstance(each.before, set)
        each.before.remove(task)
    return [each for each in later if not each.before]


def skip_if_failed(task: Task) -> None:
    """Skip a task whose turn has come if its data is invalid, or is a total that lacks a part.

    The other parts are still merged into such a total, so that they are not lost.
    """
    for use in task.uses:
        if cause := use.record.failure or (None if task.is_merge else use.record.omission):
            task.is_skipped, task.cause = True, cause
            return
    if task.is_merge:
        total, part = (use.record for use in task.uses)
        if part.omission:
            task.is_skipped, total.omission = True, total.omission or part.omission


def mark_failed(task: Task, failure: Failure) -> None:
    for use in task.uses:
        if use.mode is Mode.CONTRIBUTE and not task.cause:
            use.record.omission = failure._replace(mode=Mode.CONTRIBUTE)
        elif use.mode is not Mode.READ:
            use.record.failure = use.record.failure or task.cause or failure


def prerequisites(task: Task) -> Iterator[Task]:
    """Yield the task, and every task that has to end before it can."""
    seen, pending = {task}, [task]
    while pending:
        yield (current := pending.pop())
        for other in (*current.before, *current.awaited):
            if other not in seen:
                seen.add(other)
                pending.append(other)
