"""Which jobs cannot go on until another does, because of a pipe between them or a wait for its end.

If the other waits for their memory or their GPU, that is a deadlock. The evidence that it takes grows with
the harm that a mistake would do: little to park a job or to start one beside it, and much to fail a call.
"""

from __future__ import annotations

from elbowroom._core.pressure import parkability
from elbowroom._core.state import Gpu, Job, Process, State
from elbowroom._model.events import Dependency

QUIET_SECONDS = 0.5
QUIET_CORES = 0.2
BLOCKED_SECONDS = 2.0  # seen asleep on the other job for this long, it may be parked or joined
RECLAIM_SECONDS = 5.0
LASTING_SECONDS = 30.0  # for this long, a call may be failed; or, if it is only connected, the above


def is_waiting(job: Job) -> bool:
    """Return whether Elbowroom is what holds it up."""
    return not job.running or job.blocked or job.at_gate


def is_quiet(state: State, job: Job) -> bool:
    """Return whether its own processes use neither the GPU nor the CPU. A nested job's do not count."""
    return job.cores < QUIET_CORES and all(
        state.now - process.worked_at >= QUIET_SECONDS
        for process in state.processes.values()
        if process.reading.job == job.id
    )


def quiet_siblings(state: State) -> list[Process]:
    """Return the processes that do nothing on the GPU while another of their own job waits for memory."""
    return [
        process
        for process in state.processes.values()
        if (job := state.running.get(process.reading.job)) and job.blocked and not process.reading.requests
        if state.now - process.worked_at >= QUIET_SECONDS
    ]


def quiet_foreign_pids(gpu: Gpu) -> list[int]:
    if gpu.outsiders_idle_seconds < QUIET_SECONDS:
        return []
    return [pid for pid, foreign in gpu.foreign.items() if foreign.listed.mine and not foreign.listed.display]


def update(state: State, seen: frozenset[Dependency]) -> None:
    """Note how long each dependency has held, and from that set every `awaits` field, and `partners`."""
    quiet_pids = {pid for gpu in state.gpus.values() for pid in quiet_foreign_pids(gpu)}
    quiet_pids |= {process.reading.pid for process in quiet_siblings(state)}
    quiet_jobs = {job.id for job in state.running.values() if seen and is_quiet(state, job)}
    state.dependencies = {
        each: state.dependencies.get(each, state.now)
        for each in seen
        if state.job(each.awaited) and (each.job in quiet_jobs or each.pid in quiet_pids)
    }
    ages = {each: state.now - since for each, since in state.dependencies.items()}
    likely = [
        each for each, age in ages.items() if age >= (BLOCKED_SECONDS if each.is_certain else LASTING_SECONDS)
    ]
    proven = [each for each, age in ages.items() if each.is_certain and age >= LASTING_SECONDS]
    for job in state.running.values():
        job.awaits, job.surely_awaits = _waiting_jobs(state, job, likely), _waiting_jobs(state, job, proven)
        for number in job.awaits:  # a nested job is let past its ancestors anyway
            if (other := state.job(number)) and job not in state.ancestors(other.spec):
                job.partners.add(other.id)
                other.partners.add(job.id)
    for process in state.processes.values():
        process.awaits, process.surely_awaits = _siblings(process, likely), _siblings(process, proven)
    for gpu in state.gpus.values():
        for pid, foreign in gpu.foreign.items():
            foreign.surely_awaits = {each.awaited for each in proven if each.pid == pid}


def _siblings(process: Process, edges: list[Dependency]) -> set[int]:
    return {each.awaited_pid for each in edges if each.pid == process.reading.pid and each.awaited_pid}


def _waiting_jobs(state: State, job: Job, edges: list[Dependency]) -> set[int]:
    """Return the waiting jobs that it depends on, directly or through other jobs."""
    reached = {job.id}
    while more := {each.awaited for each in edges if each.job in reached} - reached:
        reached |= more
    return {number for number in reached - {job.id} if (other := state.job(number)) and is_waiting(other)}


def is_held_up(state: State, job: Job) -> bool:
    """Return whether a running job may be waiting, in the end, for a job that has not been let on its GPU.

    A wait that parking can end is short. So is that of an awaited job, which is failed if need be.
    """
    if job.awaits or job.partners:
        return bool(job.awaits)
    requests = (request for process in state.members(job) for request in process.reading.requests)
    return any(state.now - request.since >= LASTING_SECONDS for request in requests)


def surely_awaits(state: State, holder: Process, waiter: Process) -> bool:
    """Return whether the holder cannot go on before the waiter does, and has had time to empty its caches."""
    job = state.running.get(holder.reading.job)
    if all(state.now - request.since < RECLAIM_SECONDS for request in waiter.reading.requests):
        return False
    return waiter.reading.pid in holder.surely_awaits or bool(job and waiter.reading.job in job.surely_awaits)


def foreign_bytes_awaiting(gpu: Gpu, job: int) -> int:
    """Return what is held by foreign processes that cannot go on before this job does."""
    return sum(foreign.bytes for foreign in gpu.foreign.values() if job in foreign.surely_awaits)


def holds_for_good(state: State, holder: Process, waiter: Process) -> bool:
    """Return whether the holder cannot go on before the waiter's job does, and cannot be parked either."""
    return surely_awaits(state, holder, waiter) and parkability.obstacle(state, holder) is not None


def bytes_awaiting(state: State, waiter: Process, gpu: Gpu) -> int:
    """Return the memory that the waiter can never have, since its holders wait for the waiter's job."""
    holders = (each for each in state.processes.values() if holds_for_good(state, each, waiter))
    return sum(each.held(gpu.uuid) for each in holders) + foreign_bytes_awaiting(gpu, waiter.reading.job)
