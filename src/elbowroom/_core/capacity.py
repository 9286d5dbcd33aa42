"""How much of a GPU a job could have: now, once our other jobs have ended, or ever."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from elbowroom._core import dependencies, estimates, foreign_activity
from elbowroom._core.pressure import parkability
from elbowroom._core.state import NEVER, Foreign, Gpu, Job, Process, State

Claim = Callable[[State, Job, Gpu], int]

FOREIGN_MARGIN = 0.05
FREE_OVERTAKES = 3  # after these, younger jobs start only where they cannot delay it


def neighbours(state: State, job: Job, gpu: Gpu) -> list[Job]:
    """Return our other jobs on the GPU, but not those that wait for this one: its ancestors and partners."""
    family = (job, *state.ancestors(job.spec))
    own = {each.id for each in family}
    partners = {number for each in family for number in each.partners}
    return [
        other
        for other in state.jobs_on(gpu)
        if other.id not in own and (other.id not in partners or _must_be_parked_first(state, other, gpu))
    ]


def _must_be_parked_first(state: State, partner: Job, gpu: Gpu) -> bool:
    """Return whether the partner has the one context of an exclusive-process GPU, and can be parked."""
    holders = [each for each in state.members(partner) if each.held(gpu.uuid)]
    is_taken = gpu.reading.mode == "exclusive" and bool(holders)
    return is_taken and not any(parkability.obstacle(state, each) for each in holders)


def must_go_next(state: State, job: Job, gpu: Gpu) -> bool:
    """Return whether nothing on the GPU can go on before this job does, so that no rule may keep it off."""
    if not job.partners:
        return False
    others = neighbours(state, job, gpu)
    if not any(each.awaits or each.id in job.partners for each in state.jobs_on(gpu)):
        return False
    if any(
        _is_about_to_move(each) and gpu.uuid in parkability.gpus_of(each) for each in state.processes.values()
    ):
        return False
    if gpu.reading.mode == "exclusive":
        return not others
    return all(
        other.awaits
        if other.wants_whole(gpu)
        else other.spec.service or dependencies.is_held_up(state, other)
        for other in others
    )


def _is_about_to_move(process: Process) -> bool:
    return process.is_moving or process.ordered or (process.is_away and process.fitted_at != NEVER)


def foreigners(gpu: Gpu) -> list[Foreign]:
    if gpu.has_only_ballast:
        return []
    return [foreign for foreign in gpu.foreign.values() if not foreign.listed.display]


def foreign_headroom(gpu: Gpu) -> int:
    to_peaks = sum(foreign.peak_bytes - foreign.bytes for foreign in foreigners(gpu))
    return to_peaks + int((to_peaks + gpu.releasable_bytes) * FOREIGN_MARGIN) if foreigners(gpu) else 0


def still_to_take(jobs: list[Job], of_one: Callable[[Job], int]) -> int:
    """A nested job's claim is part of its parent's, and is counted once."""
    numbers = {job.id for job in jobs}
    nested: dict[int | None, int] = {}
    for job in sorted(jobs, key=lambda job: -job.id):  # children before their parents
        parent = job.spec.parent if job.spec.parent in numbers else None
        nested[parent] = nested.get(parent, 0) + max(of_one(job), nested.get(job.id, 0))
    return nested.get(None, 0)


def _split_claims(state: State, gpu: Gpu, others: list[Job], claim: Claim) -> tuple[dict[Job, int], int]:
    """What each job keeps for itself, and the room for a passing peak, which they use in turn."""
    claims = {job: claim(state, job, gpu) for job in others}
    lasting = {job: estimates.lasting_part(state, job, gpu, claims[job]) for job in others}
    return lasting, max((claims[job] - lasting[job] for job in others), default=0)


def _headroom_beside(gpu: Gpu, others: list[Job]) -> int:
    """Idle foreign processes may never end, so their peaks hold a job up only until our other jobs have."""
    is_last_chance = foreign_activity.are_idle(gpu) and all(other.spec.service for other in others)
    return 0 if is_last_chance else foreign_headroom(gpu)


def now(state: State, gpu: Gpu, others: list[Job], claim: Claim) -> int:
    lasting, for_peaks = _split_claims(state, gpu, others, claim)
    to_come = still_to_take(others, lambda job: lasting[job] - job.held.get(gpu.uuid, 0))
    return gpu.free_bytes - _headroom_beside(gpu, others) - to_come - for_peaks


def in_common(state: State, job: Job, gpu: Gpu, others: list[Job], claim: Claim, need: int) -> int:
    """The part of a newcomer's need that the room kept for others' peaks will serve."""
    passing = need - estimates.lasting_part(state, job, gpu, need)
    return min(passing, _split_claims(state, gpu, others, claim)[1]) if passing else 0


def _held_by(gpu: Gpu, jobs: Iterable[Job]) -> int:
    chosen = {job.id: job for job in jobs}
    return sum(job.held.get(gpu.uuid, 0) for job in chosen.values() if job.spec.parent not in chosen)


def once_ours_end(state: State, job: Job, gpu: Gpu) -> int:
    mortal: list[Job] = []
    staying: list[Job] = []
    for other in neighbours(state, job, gpu):
        stays = any(each.spec.service for each in (other, *state.ancestors(other.spec)))
        (staying if stays and job.spec.parent is None else mortal).append(other)
    return now(state, gpu, staying, _declared_only) + _held_by(gpu, mortal)


def ever(state: State, job: Job, gpu: Gpu) -> int:
    """With only displays, services and those that wait for it left."""
    foreign = _headroom_beside(gpu, []) + gpu.releasable_bytes
    foreign -= dependencies.foreign_bytes_awaiting(gpu, job.id)
    return min(gpu.size_bytes, once_ours_end(state, job, gpu) + foreign)


def _declared_only(state: State, job: Job, gpu: Gpu) -> int:
    return max(job.held.get(gpu.uuid, 0), job.spec.vram_bytes, int(job.spec.vram_fraction * gpu.size_bytes))
