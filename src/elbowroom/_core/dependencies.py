"""Which jobs cannot go on until another does, because of a pipe between them or a wait for its end.

If the other waits for their memory or their GPU, that is a deadlock. A likely dependency is enough to park a
job or to start one beside it, since a mistake costs little there. Failing a call takes a proven one.
"""

from __future__ import annotations

from elbowroom._core import tuning
from elbowroom._core.job import Job, QueuedJob, RunningJob
from elbowroom._core.pressure import parkability
from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.readings import Dependency

QUIET_CORES = 0.2


def is_waiting(job: Job) -> bool:
    """Return whether the job waits for Elbowroom: it is queued, held or blocked."""
    return isinstance(job, QueuedJob) or job.is_waiting


def is_quiet(state: State, job: RunningJob) -> bool:
    """Return whether its own processes use neither the GPU nor the CPU. A nested job's do not count."""
    return job.cores < QUIET_CORES and all(
        state.now - process.worked_at >= tuning.QUIET_SECONDS
        for process in state.members(job)
        if process.reading.job == job.id
    )


def quiet_siblings(state: State) -> list[Process]:
    """Return the processes that do nothing on the GPU while another of their own job waits for memory.

    It still waits during a retry, or the dependency would never grow old enough to count.
    """
    failing = {
        process.reading.job
        for process in state.processes.values()
        if any(request.has_failed for request in process.reading.requests)
    }
    return [
        process
        for process in state.processes.values()
        if (job := state.running.get(process.reading.job)) and (job.is_blocked or job.id in failing)
        if not process.reading.requests and state.now - process.worked_at >= tuning.QUIET_SECONDS
    ]


def quiet_foreign_pids(gpu: Gpu) -> list[int]:
    if gpu.foreign_idle_seconds < tuning.QUIET_SECONDS:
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
    lasting = [each for each, age in ages.items() if age >= tuning.PROVEN_DEPENDENCY_SECONDS]
    proven = [each for each in lasting if each.is_certain]
    asleep = [each for each in ages if each.is_certain and ages[each] >= tuning.LIKELY_DEPENDENCY_SECONDS]
    likely = lasting + asleep
    for job in state.running.values():
        job.awaits, job.surely_awaits = _waiting_jobs(state, job, likely), _waiting_jobs(state, job, proven)
        for number in job.awaits:  # a nested job is let past its ancestors anyway
            if (other := state.job(number)) and job not in state.ancestors(other.spec):
                job.partners.add(other.id)
                other.partners.add(job.id)
    likely_pids, proven_pids = _awaited_pids(likely), _awaited_pids(proven)
    for process in state.processes.values():
        process.awaits = likely_pids.get(process.reading.pid, set())
        process.surely_awaits = proven_pids.get(process.reading.pid, set())
    for gpu in state.gpus.values():
        for pid, foreign in gpu.foreign.items():
            foreign.surely_awaits = {each.awaited for each in proven if each.pid == pid}


def _awaited_pids(edges: list[Dependency]) -> dict[int, set[int]]:
    """Return, by pid, the processes of its own job that each process depends on."""
    found: dict[int, set[int]] = {}
    for each in edges:
        if each.pid and each.awaited_pid:
            found.setdefault(each.pid, set()).add(each.awaited_pid)
    return found


def _waiting_jobs(state: State, job: RunningJob, edges: list[Dependency]) -> set[int]:
    """Return the waiting jobs that it depends on, directly or through other jobs."""
    reached = {job.id}
    while more := {each.awaited for each in edges if each.job in reached} - reached:
        reached |= more
    return {number for number in reached - {job.id} if (other := state.job(number)) and is_waiting(other)}


def is_held_up(state: State, job: RunningJob) -> bool:
    """Return whether a running job may be waiting, in the end, for a job that has not been let on its GPU.

    Only a long wait counts: parking would have ended any other. That of an awaited job has to outlast the
    time after which its call would have failed.
    """
    seconds = tuning.PROVEN_DEPENDENCY_SECONDS * (2 if job.partners else 1)
    requests = (request for process in state.members(job) for request in process.reading.requests)
    return bool(job.awaits) or any(state.now - request.since >= seconds for request in requests)


def is_dependent(state: State, process: Process) -> bool:
    """Return whether the process most likely cannot go on before a waiting job or process does."""
    job = state.running.get(process.reading.job)
    return bool(process.awaits or (job and job.awaits))


def surely_awaits(state: State, holder: Process, waiter: Process) -> bool:
    """Return whether the holder cannot go on before the waiter does, and has had time to empty its caches."""
    job = state.running.get(holder.reading.job)
    if all(state.now - request.since < tuning.DEPENDENT_CACHE_SECONDS for request in waiter.reading.requests):
        return False
    return waiter.reading.pid in holder.surely_awaits or bool(job and waiter.reading.job in job.surely_awaits)


def foreign_bytes_awaiting(gpu: Gpu, job: int) -> int:
    """Return what is held by foreign processes that cannot go on before this job does."""
    return sum(foreign.bytes for foreign in gpu.foreign.values() if job in foreign.surely_awaits)


def kept_from(state: State, holder: Process, waiter: Process, gpu: Gpu) -> int:
    """Return what parking cannot free of a holder that cannot go on before the waiter does, or else 0."""
    if holder is waiter or holder.is_moving or not surely_awaits(state, holder, waiter):
        return 0
    return holder.held(gpu.uuid) - parkability.freeable(state, holder, gpu)
