"""Answers processes that ask before they allocate: at a job's first use of a GPU, and while a GPU is blocked.

Jobs of unknown size start early, so that their imports and data loading overlap. They are held here, owning
nothing, until the sizes of the jobs before them are known and there is still room.
"""

from __future__ import annotations

from dataclasses import replace

from elbowroom._core import capacity, entry, estimates, fit, notices, overcommit, reasons, tuning, wait_causes
from elbowroom._core.job import Held, RunningJob
from elbowroom._core.pressure import answers
from elbowroom._core.queue import interactive
from elbowroom._core.state import Gpu, State, Waiter
from elbowroom._model.actions import Action, Notify
from elbowroom._model.readings import RequestKind
from elbowroom._model.reasons import Code, Reason


def serve(state: State, gpu: Gpu, here: list[Waiter], free: int) -> list[Action]:
    """Let each allocation go ahead, unless its job is held or it would take memory promised to a waiter."""
    actions: list[Action] = []
    is_promised = gpu.blocked and free < gpu.reading.free_bytes
    asking = [each for each in here if each.request.kind == RequestKind.ASK and not each.request.answered]
    held_jobs: set[int] = set()
    for waiter in asking:
        process, request = waiter
        job = state.running.get(process.reading.job)
        if job and not answers.is_overdue(state, waiter):
            if job.id in held_jobs and not process.reading.is_kernel:
                continue
            owner, held = _context_owner(state, job, gpu), _why_held(state, job, gpu)
            if owner and not held:
                fields = {"gpu": gpu.reading.index, "process": reasons.title(owner)}
                if job.id in owner.awaits and state.now - request.since >= tuning.PROVEN_DEPENDENCY_SECONDS:
                    job.failure = Reason(Code.CONTEXT_TAKEN, **fields)  # it goes on, for the driver to refuse
                    actions.append(Notify(job.id, reasons.notice(job, job.failure), process.reading.key))
                else:
                    held = Held(Reason(Code.EXCLUSIVE_MODE, **fields))
            if held:
                held_jobs.add(job.id)
                actions += _hold(state, job, held, waiter)
                continue
        if overcommit.must_refuse(process, gpu, request.bytes, free):
            actions.append(answers.answer(process, request, go=False))
        # One that cannot fit takes nothing from a waiter, and has to fail before it counts as one itself.
        elif not is_promised or answers.size_of(request) <= free or request.bytes > gpu.reading.free_bytes:
            free -= min(free, request.bytes)
            if request.bytes <= gpu.reading.free_bytes:
                gpu.promised_bytes += answers.size_of(request)
            actions.append(answers.answer(process, request, go=True))
            if job and not process.usage(gpu.uuid).contexts:
                process.let_in_at = job.workers.turnover_at = state.now
            if job and job.entered_at is None:
                job.entered_at = state.now
    return actions


def _context_owner(state: State, job: RunningJob, gpu: Gpu) -> RunningJob | None:
    """Return the other job that has the one context of an exclusive-process GPU. Parking does not free it."""
    owners = (state.running.get(each.reading.job) for each in gpu.holders if gpu.takes_one_process)
    return next((each for each in owners if each and each is not job), None)


def _hold(state: State, job: RunningJob, held: Held, waiter: Waiter) -> list[Action]:
    job.status = held = replace(held, lacks={**job.lacks, **held.lacks})
    if held.is_brief or job.is_prestarted:
        return []
    outlook = wait_causes.of_start(state, job, held.lacks)
    job.status = replace(held, reason=reasons.with_outlook(held.reason, outlook))
    notice = Reason(Code.HELD_AT_FIRST_USE, job=reasons.title(job), why=job.reason)
    return notices.record_wait(state, job, "first use", notice, outlook, waiter)


def _why_held(state: State, job: RunningJob, gpu: Gpu) -> Held | None:
    """Return why the job may not use the GPU yet, or None if it may."""
    index = gpu.reading.index
    if paused := state.paused_by(job):
        return Held(Reason(Code.PAUSED, id=paused.id))
    if (owner := _new_owner(state, job, gpu)) and not capacity.must_go_next(state, job, gpu):
        return Held(Reason(Code.GPU_TAKEN, job=reasons.title(owner), gpu=index))
    if job.entered_at is None and gpu.uuid in job.gpus and interactive.starts_at_once(job, gpu):
        return interactive.why_held(state, job, gpu)
    if job.entered_at is not None or job.spec.declares_vram or gpu.uuid not in job.gpus:
        return None
    if (gpu.is_exclusive_to(job) and job.spec.parent is None) or capacity.must_go_next(state, job, gpu):
        return None
    if entry.is_urgent(state, job):
        return None
    if job.spec.parent is None and entry.is_blocked(state, job, gpu):
        return Held(Reason(Code.RUNNING_JOB_BLOCKED, gpu=index))
    others = [
        other
        for other in capacity.neighbours(state, job, gpu)
        if job.spec.parent in (None, other.spec.parent) and _goes_before(state, other, job, gpu)
    ]
    if all(other.spec.service for other in others):
        return None
    exiting = [other for other in others if _may_overlap_exit(state, other, job, gpu)]
    others = [other for other in others if other not in exiting]
    coming_bytes = sum(other.held.get(gpu.uuid, 0) for other in exiting)
    if shortage := fit.shortage(state, job, gpu, others, estimates.likely_reservation, coming_bytes):
        return Held(shortage.reason, shortage.lacks)
    if fit.shortage(state, job, gpu, others, estimates.growth_reservation, coming_bytes):
        growing = [reasons.title(other) for other in others if estimates.is_size_unknown(state, other, gpu)]
        return Held(Reason(Code.SIZES_UNKNOWN, gpu=index, jobs=growing), is_brief=True)
    return None


def _may_overlap_exit(state: State, other: RunningJob, job: RunningJob, gpu: Gpu) -> bool:
    """Return whether `other` is an exiting job of the same batch, whose memory `job` may count on.

    PyTorch takes about as long to exit as to get going on a GPU, so a batch's jobs do both at once.
    """
    if job.spec.batch is None or other.spec.batch != job.spec.batch or other.entered_at is None:
        return False
    if state.now - other.entered_at > tuning.SHORT_JOB_SECONDS or gpu.is_exclusive_to(other):
        return False
    holders = [process for process in state.members(other) if process.held(gpu.uuid)]
    if not holders or any(state.now - each.ending_since > tuning.EXIT_SECONDS for each in holders):
        return False
    return estimates.can_park(state, job, gpu)


def _new_owner(state: State, job: RunningJob, gpu: Gpu) -> RunningJob | None:
    """Return the job that was given the whole GPU while this one was parked, if there is one."""
    if gpu.uuid not in job.gpus or gpu.uuid in job.occupies or state.root(job).spec.alone:
        return None
    owners = capacity.sole_users(state, job, gpu)
    return next(
        (each for each in owners if each.held.get(gpu.uuid) or each.spec.alone or each.since > job.since),
        None,
    )


def _goes_before(state: State, other: RunningJob, job: RunningJob, gpu: Gpu) -> bool:
    """Return whether `job` has to leave room for `other`."""
    if other.entered_at is not None or other.spec.declares_vram:
        return True
    return other.rank < job.rank and (other.is_held or estimates.vram(state, other, gpu).basis == "exact")
