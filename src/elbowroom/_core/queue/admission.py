"""Goes through the queue in order, and starts each job that can be placed, or gives it up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from elbowroom._core import notices, reasons, tuning, wait_causes
from elbowroom._core.job import Obstacle, QueuedJob, RunningJob
from elbowroom._core.queue import order, placement
from elbowroom._core.queue.placement import Placement
from elbowroom._core.rank import FREE_OVERTAKES, LOOKAHEAD
from elbowroom._core.state import State
from elbowroom._model.actions import Action, GiveUp, Start
from elbowroom._model.reasons import Code, Reason

_NOT_ITS_TURN = Obstacle(None, Reason(Code.OLDER_IN_BATCH))


def admit(state: State) -> list[Action]:
    actions: list[Action] = []
    ahead: list[QueuedJob] = []  # those that were tried, and have to wait
    passed_over: Counter[int | None] = Counter()
    queue = order.of_queue(state)
    for job in queue:
        spec, job.waited_for, job.waits_for = job.spec, job.waits_for, None
        placed: Placement | Obstacle
        if job.id in state.stopped:  # it would keep room that it cannot use
            job.obstacle, job.reserved_gpus = Obstacle(None, Reason(Code.STOPPED)), ()
            continue
        if spec.batch is not None and passed_over[spec.batch] >= LOOKAHEAD:
            placed = _NOT_ITS_TURN
        elif spec.batch_jobs is not None and len(placement.batch_mates(state, job)) >= spec.batch_jobs:
            job.obstacle = Obstacle(None, Reason(Code.BATCH_JOB_LIMIT, count=spec.batch_jobs))
            job.since = state.now  # this wait does not count against --max-wait
            continue
        else:
            placed = placement.place(state, job, ahead)
        if isinstance(placed, Placement):
            actions.append(_start(state, job, placed, ahead))
        elif placed.is_permanent or (spec.max_wait is not None and state.now - job.since >= spec.max_wait):
            del state.queue[job.id]
            code = Code.CANNOT_START if placed.is_permanent else Code.QUEUE_TIMED_OUT
            outlook = wait_causes.of_start(state, job, placed.lacks, gives_up=True)
            why = placed.reason if placed.is_permanent else reasons.with_outlook(placed.reason, outlook)
            actions.append(GiveUp(job.id, Reason(code, job=reasons.title(job), why=why)))
        elif placed is _NOT_ITS_TURN:
            job.obstacle = placed
        else:
            passed_over[spec.batch] += 1
            ahead.append(job)
            if job.overtaken >= FREE_OVERTAKES or job.rank.precedence < queue[-1].rank.precedence:
                job.reserved_gpus = placement.gpus_to_reserve(state, job)
            actions += _keep_waiting(state, job, placed)
    return actions


def _start(state: State, job: QueuedJob, placed: Placement, ahead: list[QueuedJob]) -> Start:
    gpus = set(placed.gpus)
    for other in ahead:
        other.overtaken += other.waits_for in ("ram", "cpu") or not gpus.isdisjoint(other.spec.allowed)
    for each in state.running.values():
        each.overtaken += each.is_parked and each.is_blocked and not gpus.isdisjoint(each.gpus)
    del state.queue[job.id]
    state.pending.free_place(job.id)
    state.running[job.id] = RunningJob(
        job.id,
        job.spec,
        state.now,
        partners=job.partners,
        notified_at=job.notified_at,
        gpus=placed.gpus,
        is_prestarted=placed.is_prestart,
    )
    return Start(job.id, placed.gpus)


def _keep_waiting(state: State, job: QueuedJob, obstacle: Obstacle) -> list[Action]:
    outlook = wait_causes.of_start(state, job, obstacle.lacks)
    job.obstacle = replace(obstacle, reason=reasons.with_outlook(obstacle.reason, outlook))
    if obstacle.kind == "cpu" and state.now - job.since < tuning.CPU_NOTICE_SECONDS:
        job.waits_for = obstacle.kind
        return []
    notice = Reason(Code.QUEUED, job=reasons.title(job), why=job.reason)
    return notices.record_wait(state, job, obstacle.kind, notice, outlook)


def allow(state: State, job: QueuedJob, uuids: Container[str]) -> None:
    """Add those of the GPUs that are large enough to the ones that the job may be given."""
    spec = job.spec
    more = (uuid for uuid, gpu in state.gpus.items() if uuid in uuids and gpu.total_bytes >= spec.vram_bytes)
    job.spec = replace(spec, allowed=tuple(dict.fromkeys([*spec.allowed, *more])))
