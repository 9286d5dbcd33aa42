"""Builds the reasons whose fields are read from the state: who holds a GPU's memory, and who waits for it."""

from __future__ import annotations

from elbowroom._base.sizes import MIB
from elbowroom._core import dependencies
from elbowroom._core.estimates import Estimate
from elbowroom._core.job import Job, RunningJob
from elbowroom._core.pressure import parkability
from elbowroom._core.state import ForeignProcess, Gpu, Process, State
from elbowroom._model.readings import ParkReason, Request, Residency
from elbowroom._model.reasons import Code, Reason, job_title

NAMED_HOLDERS = 4


def title(job: Job) -> Reason:
    return job_title(job.id, job.spec.label, job.spec.name)


def who(state: State, process: Process) -> Reason:
    """Name the process by its job, and by its pid too if the job has several on the GPU."""
    job = state.running.get(process.reading.job)
    if job and len(state.members(job)) == 1:
        return title(job)
    return Reason(Code.PROCESS, pid=process.reading.pid, job=job and title(job))


def foreign_process(foreign: ForeignProcess) -> Reason:
    listed = foreign.listed
    if listed.display or listed.mine:
        return Reason(Code.DISPLAY_PROCESS if listed.display else Code.UNGOVERNED_PROCESS, pid=listed.pid)
    if listed.user:
        return Reason(Code.OTHER_USER_PROCESS, pid=listed.pid, user=listed.user)
    return Reason(Code.UNKNOWN_PROCESS, pid=listed.pid)


def notice(job: Job, event: Reason) -> Reason:
    return Reason(Code.NOTICE, job=title(job), event=event)


def with_outlook(why: Reason, outlook: Reason | None) -> Reason:
    return Reason(Code.WITH_OUTLOOK, why=why, outlook=outlook) if outlook else why


def _holders(state: State, gpu: Gpu, waiter: Process | None = None) -> list[Reason]:
    """Return who holds how much of the GPU, apart from the waiter, largest first."""
    shares: dict[Reason, int] = {}
    for process in state.processes.values():
        job = state.running.get(process.reading.job)
        if process is waiter:
            continue
        if job is None or (waiter and waiter.reading.job == job.id):
            name = Reason(Code.SAME_JOB_PROCESS if job else Code.LEFTOVER_PROCESS, pid=process.reading.pid)
        else:
            name = Reason(Code.STOPPED_JOB, job=title(job)) if job.id in state.stopped else title(job)
        shares[name] = shares.get(name, 0) + process.held(gpu.uuid)
    if not gpu.foreign_is_excess:
        shares.update((foreign_process(foreign), foreign.bytes) for foreign in gpu.foreign.values())
        if gpu.unlisted_bytes > gpu.noise_bytes:
            shares[Reason(Code.UNLISTED_MEMORY)] = gpu.unlisted_bytes
    largest = sorted((item for item in shares.items() if item[1]), key=lambda item: -item[1])
    parts = [Reason(Code.HOLDS, holder=name, held_bytes=held) for name, held in largest[:NAMED_HOLDERS]]
    if rest := largest[NAMED_HOLDERS:]:
        parts.append(Reason(Code.MORE_HOLD, count=len(rest), held_bytes=sum(held for _, held in rest)))
    return parts


def no_room(state: State, gpu: Gpu, estimate: Estimate, need: int, available: int) -> Reason:
    needs = {
        "declared": Reason(Code.DECLARED_SIZE, need_bytes=need),
        "exact": Reason(Code.LEARNED_SIZE, need_bytes=estimate.bytes),
        "family": Reason(Code.FAMILY_SIZE, need_bytes=estimate.bytes),
        "none": Reason(Code.UNKNOWN_SIZE, need_bytes=need),
    }[estimate.basis]
    holders = _holders(state, gpu)
    if (reserved := gpu.free_bytes - max(available, 0)) >= MIB:
        holders.append(Reason(Code.RESERVED, reserved_bytes=reserved))
    return Reason(Code.NO_ROOM, need=needs, gpu=gpu.reading.index, available_bytes=available, holders=holders)


def cleared_for(what: Reason, other: Job, job: Job) -> Reason:
    code = Code.CLEARED_FOR_PRIORITY if other.spec.priority > job.spec.priority else Code.CLEARED_FOR_OLDER
    return Reason(code, what=what, job=title(other))


def of_request(code: Code, state: State, process: Process, request: Request, **fields: object) -> Reason:
    """Return a reason with the fields `request`, what is asked for, and `holders`, who has that memory."""
    gpu, is_call = state.gpus[request.gpu], request.has_failed
    wanted = Reason(
        Code.ALLOCATION if request.bytes else Code.SIZELESS_CALL,
        wanted_bytes=request.bytes,
        gpu=gpu.reading.index,
        where=request.where if is_call else None,
    )
    nobody = Reason(Code.ENDING_HOLDER if is_call else Code.RESERVED_FOR_ANOTHER)
    return Reason(
        code,
        request=wanted if is_call else Reason(Code.RESTORE, request=wanted),
        holders=_holders(state, gpu, process) or [nobody],
        **fields,
    )


def holder_waits(state: State, process: Process, request: Request) -> Reason:
    gpu = state.gpus[request.gpu]
    waiters = [
        Reason(Code.WAITS_FOR_IT, process=who(state, other), obstacle=parkability.obstacle(state, other))
        for other in state.holders(gpu)
        if dependencies.holds_permanently(state, other, process)
    ]
    waiters += [
        Reason(Code.WAITS_FOR_IT, process=foreign_process(foreign))
        for foreign in gpu.foreign.values()
        if process.reading.job in foreign.surely_awaits
    ]
    return of_request(Code.HOLDER_WAITS, state, process, request, waiters=waiters[:NAMED_HOLDERS])


def local_deadlock(state: State, process: Process, request: Request) -> Reason:
    obstacles = [
        Reason(Code.UNPARKABLE, process=who(state, other), obstacle=obstacle)
        for other in state.processes.values()
        if other.held(request.gpu) and (obstacle := parkability.obstacle(state, other))
    ]
    named, held = obstacles[:NAMED_HOLDERS] or [Reason(Code.PARKING_TOO_LITTLE)], process.held(request.gpu)
    return of_request(Code.LOCAL_DEADLOCK, state, process, request, held_bytes=held, obstacles=named)


def cross_user_deadlock(state: State, process: Process, request: Request) -> Reason:
    obstacle = parkability.obstacle(state, process) or Reason(Code.TOO_LITTLE_RAM)
    held = process.held(request.gpu)
    return of_request(Code.CROSS_USER_DEADLOCK, state, process, request, held_bytes=held, obstacle=obstacle)


def parking(state: State, job: RunningJob, process: Process, why: Reason) -> Reason:
    outlooks = {ParkReason.MANUAL: Code.BACK_ON_UNPARK, ParkReason.IDLE: Code.BACK_ON_NEXT_CALL}
    outlook = Reason(outlooks.get(process.park_reason, Code.BACK_ON_ROOM), id=job.id)
    held = sum(map(process.held, parkability.gpus_of(process)))
    return Reason(Code.PARKING, process=who(state, process), why=why, held_bytes=held, outlook=outlook)


def residency(state: State, job: RunningJob, process: Process) -> Reason:
    """Return where the data of a process is, for one that is not on its GPU."""
    is_manual = process.park_reason == ParkReason.MANUAL
    code = {
        Residency.PARKING: Code.MOVING_OUT,
        Residency.PARKED: Code.PARKED_UNTIL_UNPARK if is_manual else Code.PARKED_UNTIL_CALL,
        Residency.RESTORING: Code.MOVING_IN,
        Residency.RESTORE_FAILED: Code.RESTORE_FAILED,
    }[process.reading.residency]
    is_whole_job = len(state.members(job)) == 1 or (job.is_parked and job.is_paused)
    return Reason(code, id=job.id, pid=None if is_whole_job else process.reading.pid)
