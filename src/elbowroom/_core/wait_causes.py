"""Works out what has to happen for a wait to end, where Elbowroom cannot bring that about."""

from __future__ import annotations

from collections.abc import Mapping

from elbowroom._core import capacity, estimates, foreign_activity, reasons, tuning
from elbowroom._core.job import Job, RunningJob
from elbowroom._core.pressure import deadlock, parkability, restore
from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.readings import Request
from elbowroom._model.reasons import Code, Reason


def _until(code: Code, job: Job, **fields: object) -> Reason:
    return Reason(code, job=reasons.title(job), id=job.id, **fields)


def _of_job(state: State, job: RunningJob, process: Process | None) -> Reason | None:
    """Return why the job could keep its memory for ever, or None if it would be parked once idle."""
    if job.id in state.stopped:
        return _until(Code.UNTIL_CONTINUED, job)
    if state.root(job).spec.alone:
        paused = state.paused_by(job)
        return _until(Code.UNTIL_UNPARKED, paused) if paused else _until(Code.UNTIL_ALONE_ENDS, job)
    if process and (obstacle := parkability.obstacle(state, process)):
        return _until(Code.UNTIL_UNPARKABLE_FREES, job, obstacle=obstacle)
    is_kept = process and job.spec.idle_after is None and not process.is_parked
    return _until(Code.UNTIL_NEVER_IDLE_FREES, job) if is_kept else None


def _of_residue(state: State, job: RunningJob, process: Process, gpu: Gpu) -> tuple[int, Reason] | None:
    """Return what stays of an idle process once it is parked, and that this lasts until its job ends."""
    if process.reading.requests or not (process.is_parked or parkability.is_idle(state, process)):
        return None
    kept = process.held(gpu.uuid) - parkability.freeable(state, process, gpu)
    return kept, _until(Code.UNTIL_PARKED_ENDS, job, held_bytes=kept)


def of_call(state: State, waiter: Process, request: Request) -> Reason | None:
    """Return what a blocked call or a restore depends on. None if our other jobs are sure to make room."""
    gpu = state.gpus[request.gpu]
    if request.has_failed:
        return _of_shortage(state, waiter, gpu, request.bytes or gpu.reading.free_bytes + 1)
    if sole_user := deadlock.sole_user(state, waiter, gpu):
        return _of_job(state, sole_user, None) or _until(Code.UNTIL_ALONE_ENDS, sole_user)
    if outlook := _of_shortage(state, waiter, gpu, request.bytes):
        return outlook
    if _of_shortage(state, waiter, gpu, restore.need(state, waiter, gpu, request)):
        return Reason(Code.UNTIL_FOREIGN_IDLES)
    return None


def _of_shortage(state: State, waiter: Process, gpu: Gpu, need_bytes: int) -> Reason | None:
    """Return the largest holder that may never give way, unless the others hold enough."""
    own, sure_bytes = state.running.get(waiter.reading.job), 0
    unsure: list[tuple[int, Reason]] = []
    may_overflow = own is not None and estimates.can_overflow(own, gpu) and not waiter.reading.blockers
    for process in gpu.holders:
        held, job = process.held(gpu.uuid), state.running.get(process.reading.job)
        if process is waiter or not held or (process.is_fixture and not state.is_service(waiter)):
            continue
        if outlook := _of_job(state, job, process) if job else Reason(Code.UNTIL_FOREIGN_FREES):
            is_own = job is own or (
                job and own and state.root(job) is state.root(own) and outlook.code == Code.UNTIL_ALONE_ENDS
            )
            unsure.append((held, Reason(Code.UNTIL_SAME_JOB_FREES) if is_own else outlook))
        elif job and not may_overflow and (residue := _of_residue(state, job, process, gpu)):
            unsure.append(residue)
            sure_bytes += held - residue[0]
        else:
            sure_bytes += held
    if need_bytes <= gpu.reading.free_bytes + sure_bytes:
        return None
    if gpu.competitors:
        unsure.append((gpu.foreign_bytes, Reason(Code.UNTIL_FOREIGN_FREES)))
    if waiter.is_parked and gpu.display_bytes:
        unsure.append((gpu.display_bytes, Reason(Code.UNTIL_FOREIGN_FREES)))
    if gpu.has_hidden_user and not gpu.foreign_is_excess:
        seconds = None if waiter.is_parked else foreign_activity.seconds_until_permanent(gpu)
        code = Code.UNTIL_UNLISTED_IDLES if seconds else Code.UNTIL_UNLISTED_FREED
        unsure.append((gpu.unlisted_bytes, Reason(code, seconds=seconds)))
    return max(unsure, key=lambda each: each[0])[1] if unsure else None


def of_start(state: State, job: Job, lacks: Mapping[str, int], *, gives_up: bool = False) -> Reason | None:
    """Return the idle job that keeps this one from starting or from its first use, if each GPU has one.

    A job that gives up gets no later notice, so for it a shorter rest counts as idleness.
    """
    seconds = tuning.BUSY_SECONDS if gives_up else tuning.IDLE_NOTICE_SECONDS
    found = [_idle_neighbour(state, job, state.gpus[uuid], count, seconds) for uuid, count in lacks.items()]
    return found[0] if found and all(found) else None


def _idle_neighbour(state: State, job: Job, gpu: Gpu, lacking: int, idle_seconds: float) -> Reason | None:
    needs_it_empty, gives_way = lacking >= gpu.total_bytes, None
    for other in capacity.neighbours(state, job, gpu):
        holders = [each for each in state.members(other) if each.held(gpu.uuid)]
        if other.is_fixture or not (holders or needs_it_empty):
            continue
        if gpu.is_vacated_by(other):
            if needs_it_empty or other.is_blocked or capacity.occupants(state, job, gpu):
                continue
            return _until(Code.UNTIL_PARKED_ENDS, other, held_bytes=other.held.get(gpu.uuid, 0))
        is_idle = state.now - max(other.worked_at, other.since) > idle_seconds and not other.is_computing
        for process in holders or (None,):
            outlook = _of_job(state, other, process)
            if gpu.takes_one_process and other.id not in state.stopped:  # parking leaves it its context
                outlook = _until(Code.UNTIL_ALONE_ENDS, other)
            if outlook and (is_idle or outlook.code in (Code.UNTIL_CONTINUED, Code.UNTIL_UNPARKED)):
                return outlook
            if is_idle and process and process.is_resident and not (other.is_waiting or gives_way):
                seconds = parkability.idle_after(state, process)
                if seconds and parkability.quiet_seconds(state, process) < seconds:
                    gives_way = _until(Code.UNTIL_IDLE_GIVES_WAY, other, seconds=seconds)
    return gives_way
