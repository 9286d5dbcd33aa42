"""Works out what a wait depends on, where Elbowroom cannot bring about its end."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from elbowroom._core import capacity, foreign_activity
from elbowroom._core.pressure import parkability, restore
from elbowroom._core.state import Gpu, Job, Process, State
from elbowroom._model.events import Kind, Request

IDLE_SECONDS = 30.0  # before a queued job is told that the one in its way is idle


class Code(Enum):
    STOPPED = auto()
    PARKED_BY_HAND = auto()  # with --alone, so it keeps the GPU
    UNPARKABLE = auto()
    NEVER_IDLE = auto()  # --idle-after never
    ALONE = auto()
    SAME_JOB = auto()  # one of the above, where the holder is a part of the waiter's own job
    FOREIGN = auto()
    UNLISTED = auto()
    MARGIN = auto()  # a parked process's footprint is free, but not the room that makes its restore safe


@dataclass(frozen=True)
class Holdup:
    code: Code
    job: Job | None = None  # the one in the way
    obstacle: str | None = None  # to parking it
    seconds: float | None = None  # after which idle unlisted memory is no longer waited for


def _of_job(state: State, job: Job, process: Process | None) -> Holdup | None:
    """Return why the job could keep its memory for ever, or None if it would be parked once idle."""
    if job.id in state.stopped:
        return Holdup(Code.STOPPED, job)
    if state.root(job).spec.alone:
        paused = state.paused_by(job)
        return Holdup(Code.PARKED_BY_HAND, paused) if paused else Holdup(Code.ALONE, job)
    if process and (obstacle := parkability.obstacle(state, process)):
        return Holdup(Code.UNPARKABLE, job, obstacle)
    return Holdup(Code.NEVER_IDLE, job) if process and job.spec.idle_after is None else None


def of_call(state: State, waiter: Process, request: Request) -> Holdup | None:
    """Return what a blocked call or a restore depends on. None if our other jobs are sure to make room."""
    gpu = state.gpus[request.gpu]
    if request.kind == Kind.FAILED:
        return _of_shortage(state, waiter, gpu, request.bytes or gpu.reading.free_bytes + 1)
    if sole_user := restore.sole_user(state, waiter, gpu):
        return _of_job(state, sole_user, None) or Holdup(Code.ALONE, sole_user)
    if gpu.reading.mode == "exclusive":
        return _of_shortage(state, waiter, gpu, gpu.size_bytes)
    if holdup := _of_shortage(state, waiter, gpu, request.bytes):
        return holdup
    if _of_shortage(state, waiter, gpu, restore.need(state, waiter, gpu, request)):
        return Holdup(Code.MARGIN)
    return None


def _of_shortage(state: State, waiter: Process, gpu: Gpu, need_bytes: int) -> Holdup | None:
    """Return the largest holder that may never give way, unless the others hold enough."""
    own, sure_bytes = state.running.get(waiter.reading.job), 0
    unsure: list[tuple[int, Holdup]] = []
    for process in state.processes.values():
        held, job = process.held(gpu.uuid), state.running.get(process.reading.job)
        if process is waiter or not held or (state.is_service(process) and not state.is_service(waiter)):
            continue
        if holdup := _of_job(state, job, process) if job else Holdup(Code.FOREIGN):
            is_own = job is own or (
                job and own and state.root(job) is state.root(own) and holdup.code == Code.ALONE
            )
            unsure.append((held, Holdup(Code.SAME_JOB) if is_own else holdup))
        else:
            sure_bytes += held
    if need_bytes <= gpu.reading.free_bytes + sure_bytes:
        return None
    if capacity.foreigners(gpu):
        unsure.append((gpu.foreign_bytes, Holdup(Code.FOREIGN)))
    if waiter.is_away and gpu.display_bytes:
        unsure.append((gpu.display_bytes, Holdup(Code.FOREIGN)))
    if gpu.hidden_bytes > gpu.noise_bytes and not gpu.has_only_ballast:
        seconds = None if waiter.is_away else foreign_activity.unlisted_patience(gpu)
        unsure.append((gpu.unlisted_bytes, Holdup(Code.UNLISTED, seconds=seconds)))
    return max(unsure, key=lambda each: each[0])[1] if unsure else None


def of_turn(state: State, job: Job) -> Holdup | None:
    """Return what keeps a job from its first use of a GPU, if on each GPU that is an idle job."""
    found = [
        _idle_neighbour(state, job, state.gpus[uuid], needs_it_empty=lacks >= state.gpus[uuid].total_bytes)
        for uuid, lacks in job.lacks.items()
    ]
    return found[0] if found and all(found) else None


def _idle_neighbour(state: State, job: Job, gpu: Gpu, *, needs_it_empty: bool) -> Holdup | None:
    for other in capacity.neighbours(state, job, gpu):
        holders = [each for each in state.members(other) if each.held(gpu.uuid)]
        if other.spec.service or not (holders or needs_it_empty):
            continue
        is_idle = state.now - max(other.worked_at, other.since) > IDLE_SECONDS and not other.is_computing
        for process in holders or (None,):
            holdup = _of_job(state, other, process)
            if holdup and (is_idle or holdup.code in (Code.STOPPED, Code.PARKED_BY_HAND)):
                return holdup
    return None
