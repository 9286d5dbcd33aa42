"""A job's first use of its GPU.

Jobs of unknown size start early, so that their imports and data loading overlap. They are held here,
owning nothing, until those before them have shown their size and there is still room.
"""

from __future__ import annotations

from elbowroom._core import capacity, estimates, reasons
from elbowroom._core.state import Gpu, Job, State
from elbowroom._model.reasons import Code, Reason

ENDING_SECONDS = 4.0  # an exit that takes longer may be hanging
SHORT_JOB_SECONDS = 300.0  # after a longer one, the seconds to be gained are not worth that risk


def hold(state: State, job: Job, gpu: Gpu) -> tuple[Reason, bool] | None:
    """Why it may not enter yet, and whether that is a real lack of room. None if it may."""
    if paused := state.paused_by(job):
        return Reason(Code.PAUSED, id=paused.id), True
    if owner := _successor(state, job, gpu):
        return Reason(Code.GPU_TAKEN, job=reasons.title(owner), gpu=gpu.reading.index), True
    if job.entered_at is not None or job.spec.declares_vram or gpu.uuid not in job.gpus:
        return None
    if (job.wants_whole(gpu) and job.spec.parent is None) or capacity.must_go_next(state, job, gpu):
        return None
    others = [
        other
        for other in capacity.neighbours(state, job, gpu)
        if job.spec.parent in (None, other.spec.parent) and _goes_before(state, other, job, gpu)
    ]
    if gpu.blocked and job.spec.parent is None:
        return Reason(Code.RUNNING_JOB_BLOCKED, gpu=gpu.reading.index), True
    if all(other.spec.service for other in others):
        return None
    ending = [other for other in others if _is_making_way(state, other, job, gpu)]
    others = [other for other in others if other not in ending]
    coming_bytes = sum(other.held.get(gpu.uuid, 0) for other in ending)
    estimate = estimates.vram(state, job, gpu)
    need = min(estimates.vram_to_start(estimate, gpu), capacity.ever(state, job, gpu))
    whole_need, need = need, need - capacity.in_common(state, job, gpu, others, estimates.likely_claim, need)
    available = capacity.now(state, gpu, others, estimates.likely_claim) + coming_bytes
    if need > max(available, 0):
        job.lacks[gpu.uuid] = min(need - available, gpu.total_bytes - 1)
        return reasons.no_room(state, gpu, estimate, need, available), True
    need = whole_need - capacity.in_common(state, job, gpu, others, estimates.growth_claim, whole_need)
    if need > max(capacity.now(state, gpu, others, estimates.growth_claim) + coming_bytes, 0):
        return Reason(Code.SIZES_UNKNOWN, gpu=gpu.reading.index), False
    return None


def _is_making_way(state: State, other: Job, job: Job, gpu: Gpu) -> bool:
    """PyTorch takes about as long to exit as to get going on a GPU, so a batch's jobs do both at once."""
    if job.spec.batch is None or other.spec.batch != job.spec.batch or other.entered_at is None:
        return False
    if state.now - other.entered_at > SHORT_JOB_SECONDS or other.wants_whole(gpu):
        return False
    holders = [process for process in state.members(other) if process.held(gpu.uuid)]
    if not holders or any(state.now - each.ending_since > ENDING_SECONDS for each in holders):
        return False
    return estimates.can_park(state, job, gpu)


def _successor(state: State, job: Job, gpu: Gpu) -> Job | None:
    """Whoever was given the whole GPU while this job was parked. Its new processes wait too."""
    if gpu.uuid not in job.gpus or job.held.get(gpu.uuid) or state.root(job).spec.alone:
        return None
    return next(
        (
            other
            for other in capacity.neighbours(state, job, gpu)
            if other.wants_whole(gpu) and state.root(other) is not state.root(job)
            if other.held.get(gpu.uuid) or other.spec.alone or other.since > job.since
        ),
        None,
    )


def _goes_before(state: State, other: Job, job: Job, gpu: Gpu) -> bool:
    if other.entered_at is not None or other.spec.declares_vram:
        return True
    return other.id < job.id and (other.at_gate or estimates.vram(state, other, gpu).basis == "exact")
