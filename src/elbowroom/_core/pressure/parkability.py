"""Whether a process can be parked, and what that would take."""

from __future__ import annotations

from elbowroom._core import tuning
from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.readings import ParkBlocker, Residency
from elbowroom._model.reasons import Code, Reason

MOST_REFUSALS = 3
RAM_RESERVE = 0.05

_BLOCKERS = {
    ParkBlocker.UNSUPPORTED: Code.OLD_DRIVER,
    ParkBlocker.MANAGED: Code.MANAGED_MEMORY,
    ParkBlocker.NCCL: Code.NCCL,
    ParkBlocker.SHARED: Code.SHARED_MEMORY,
    ParkBlocker.TOOL: Code.PROFILED,
    ParkBlocker.REFUSED: Code.CHECKPOINT_REFUSED,
    ParkBlocker.CAPTURE: Code.CAPTURING,
}


def gpus_of(process: Process) -> list[str]:
    return [uuid for uuid, holding in process.reading.holdings.items() if holding.contexts or holding.bytes]


def footprint(process: Process, gpu: Gpu) -> int:
    """Return what the process holds, or will once restored. An estimate is capped, since it did fit once."""
    explicit = process.reading.holdings[gpu.uuid].bytes
    return max(explicit, min(explicit + process.implicit.get(gpu.uuid, 0), gpu.size_bytes))


def blocker(state: State, process: Process) -> Reason | None:
    """Return what rules out parking the process, however much host RAM there is."""
    job = state.running.get(process.reading.job)
    if not process.has_shim or job is None:
        return Reason(Code.NO_SHIM)
    if state.is_service(process):
        return Reason(Code.IS_SERVICE)
    if len(job.gpus) > 1 or len(gpus_of(process)) > 1:
        return Reason(Code.SEVERAL_GPUS)
    if any(state.gpus[uuid].reading.mode == "mig" for uuid in gpus_of(process) if uuid in state.gpus):
        return Reason(Code.MIG)
    return next((Reason(code) for bit, code in _BLOCKERS.items() if process.reading.blockers & bit), None)


def spare_ram(state: State) -> int:
    """Return the host RAM that parked data may take, less what parks under way will need."""
    leaving = sum(
        process.held(uuid)
        for process in state.processes.values()
        if process.reading.residency == Residency.PARKING
        for uuid in process.reading.holdings
    )
    return state.host.available_bytes - leaving - int(state.host.total_bytes * RAM_RESERVE)


def obstacle(state: State, process: Process) -> Reason | None:
    """Return why the process cannot be parked now, or None if it can."""
    if why := blocker(state, process):
        return why
    if process.reading.job in state.stopped and all(
        state.now - each.alive_at > tuning.HEARTBEAT_SECONDS for each in process.reading.requests
    ):
        return Reason(Code.IS_STOPPED)
    if process.refusals >= MOST_REFUSALS and state.now - process.refused_at < tuning.UNRESPONSIVE_SECONDS:
        return Reason(Code.UNRESPONSIVE)
    if sum(map(process.held, gpus_of(process))) > spare_ram(state):
        return Reason(Code.TOO_LITTLE_RAM)
    return None


def is_backing_off(state: State, process: Process) -> bool:
    """Return whether it has just ignored a park or restore, so that another would only delay others."""
    return state.now - process.refused_at < tuning.BACKOFF_SECONDS * (1 << min(process.refusals, 8))


def idle_after(state: State, process: Process) -> float | None:
    """Return how long the process may do nothing and keep its memory, or None for ever."""
    job = state.running.get(process.reading.job)
    return None if job is None or state.root(job).spec.alone else job.spec.idle_after


def is_idle(state: State, process: Process) -> bool:
    if (seconds := idle_after(state, process)) is None or process.reading.requests:
        return False
    since = max(process.worked_at, process.seen_at, process.moved_at)
    return state.now - since >= max(seconds, tuning.LEAST_IDLE_SECONDS)
