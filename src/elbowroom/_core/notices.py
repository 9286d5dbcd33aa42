"""Tells users why their jobs wait, without repeating itself."""

from __future__ import annotations

from elbowroom._core import reasons, tuning
from elbowroom._core.job import NEVER, Job, WaitKind
from elbowroom._core.state import Process, State, Waiter
from elbowroom._model.actions import Action, Notify
from elbowroom._model.reasons import Code, Reason

_BYPASS_SECONDS = 10.0  # a shim finds a new governor well within this
_MOST_TOPICS = 256  # a kernel adds one for each cell that waits


def audience(process: Process) -> tuple[int, int | None]:
    """Return a key for who reads the notices about a process: its job's user, or a kernel's own."""
    reading = process.reading
    return reading.job, reading.key if reading.is_kernel else None


def record_wait(
    state: State,
    job: Job,
    kind: WaitKind | None,
    notice: Reason,
    outlook: Reason | None = None,
    waiter: Waiter | None = None,
) -> list[Action]:
    """Record what the job waits for. Send `notice` if that or its outlook is new, and was not said lately.

    In a kernel, it is new to each cell.
    """
    job.waits_for = kind
    topic = f"{kind}:{outlook and outlook.code.name}"
    reading = waiter.process.reading if waiter else None
    if reading and reading.is_kernel:
        topic += f":{reading.key}:{max((request.where for request in reading.requests), default='')}"
    is_known = kind == job.waited_for and topic in job.notified_at
    if is_known or state.now - job.notified_at.get(topic, NEVER) < tuning.NOTICE_REPEAT_SECONDS:
        return []
    if len(job.notified_at) >= _MOST_TOPICS:
        del job.notified_at[min(job.notified_at, key=job.notified_at.__getitem__)]
    job.notified_at[topic] = state.now
    return [Notify(job.id, notice, reading.key if reading else None)]


def of_bypasses(state: State) -> list[Action]:
    """Tell each job, once, that a process of it has long been on a GPU without the shim."""
    actions: list[Action] = []
    bypassing = {each.reading.job: each.reading.pid for each in state.processes.values() if not each.has_shim}
    for job in state.running.values():
        if job.id not in bypassing:
            job.all_shimmed_at = state.now
        elif state.now - max(job.since, job.all_shimmed_at) >= _BYPASS_SECONDS and not job.is_told_of_bypass:
            job.is_told_of_bypass = True
            actions.append(
                Notify(job.id, Reason(Code.BYPASSING, job=reasons.title(job), pid=bypassing[job.id]))
            )
    return actions
