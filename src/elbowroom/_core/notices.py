"""Tells users why their jobs wait, without repeating itself."""

from __future__ import annotations

from elbowroom._core import tuning
from elbowroom._core.job import NEVER, Job, WaitKind
from elbowroom._core.state import State
from elbowroom._model.actions import Action, Notify
from elbowroom._model.reasons import Reason


def record_wait(
    state: State, job: Job, kind: WaitKind | None, notice: Reason, outlook: Reason | None = None
) -> list[Action]:
    """Record what the job waits for. Send `notice` if that or its outlook is new, and was not said lately."""
    job.waits_for = kind
    topic = f"{kind}:{outlook and outlook.code.name}"
    is_known = kind == job.waited_for and topic in job.notified_at
    if is_known or state.now - job.notified_at.get(topic, NEVER) < tuning.NOTICE_REPEAT_SECONDS:
        return []
    job.notified_at[topic] = state.now
    return [Notify(job.id, notice)]
