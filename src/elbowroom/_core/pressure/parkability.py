"""Whether a process can be parked, and what that would free."""

from __future__ import annotations

from collections.abc import Mapping

from elbowroom._core import tuning
from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.readings import ParkBlocker
from elbowroom._model.reasons import Code, Reason

MOST_REFUSALS = 3

_BLOCKERS = {
    ParkBlocker.OPTED_OUT: Code.OPTED_OUT,
    ParkBlocker.SEVERAL_GPUS: Code.SEES_SEVERAL_GPUS,
    ParkBlocker.UNSUPPORTED: Code.UNSUPPORTED,
    ParkBlocker.DIRECT_ACCESS: Code.DIRECT_ACCESS,
    ParkBlocker.TOOL: Code.PROFILED,
    ParkBlocker.REFUSED: Code.MOVE_REFUSED,
    ParkBlocker.CAPTURE: Code.CAPTURING,
}


def movable(process: Process) -> int:
    return sum(usage.movable_bytes for usage in process.reading.holdings.values())


def blocker(state: State, process: Process) -> Reason | None:
    """Return what rules out parking the process, however much host RAM there is."""
    job = state.running.get(process.reading.job)
    if not process.has_shim or job is None:
        return Reason(Code.NO_SHIM)
    if state.is_service(process) and idle_after(state, process) is None:
        return Reason(Code.IS_SERVICE)
    if len(job.gpus) > 1 or len(process.gpus) > 1:
        return Reason(Code.SEVERAL_GPUS)
    if any(state.gpus[uuid].reading.mode == "mig" for uuid in process.gpus if uuid in state.gpus):
        return Reason(Code.MIG)
    if job.spec.no_park:
        return Reason(Code.OPTED_OUT)
    return shim_blocker(process)


def shim_blocker(process: Process) -> Reason | None:
    """Return why the shim cannot move any of the process's memory."""
    if not process.reading.blockers:
        return None
    return next((Reason(code) for bit, code in _BLOCKERS.items() if process.reading.blockers & bit), None)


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
    blocks = (state.gpus[uuid].block_bytes for uuid in process.gpus if uuid in state.gpus)
    if min(movable(process), max(blocks, default=0)) > ram_budget(state, process):
        return Reason(Code.TOO_LITTLE_RAM)
    return None


def has_lasting_obstacle(state: State, process: Process) -> bool:
    """Return whether the process cannot be parked, and that will not pass by itself."""
    why = obstacle(state, process)
    if why and why.code is Code.TOO_LITTLE_RAM:  # a restore, a host copy or a booking may give some back
        return not any(
            each.is_moving or each.has_room or each.reading.spare_copy_bytes or each.ram_due_bytes
            for each in state.processes.values()
        )
    return why is not None and why.code not in (Code.CAPTURING, Code.IS_STOPPED, Code.UNRESPONSIVE)


def ram_budget(state: State, process: Process) -> int:
    """Return the host RAM that the process's data may take, with the host copy that it has kept."""
    return state.spare_ram_bytes + process.reading.spare_copy_bytes


def freeable(state: State, process: Process, gpu: Gpu) -> int:
    """Return what parking the process, or parking it further, could free now."""
    movable_bytes = process.usage(gpu.uuid).movable_bytes
    if not movable_bytes or obstacle(state, process):
        return 0
    return affordable(state, gpu, movable_bytes, process.reading.spare_copy_bytes)


def affordable_of(state: State, gpu: Gpu, shares: Mapping[Process, int]) -> int:
    """Return how much of these shares host RAM can take."""
    kept_bytes = sum(min(count, each.reading.spare_copy_bytes) for each, count in shares.items())
    return affordable(state, gpu, sum(shares.values()), kept_bytes)


def affordable(state: State, gpu: Gpu, freeable_bytes: int, kept_bytes: int = 0) -> int:
    """Return how much of that host RAM can take. Whole blocks move, so a part may take one block more."""
    spare = state.spare_ram_bytes + kept_bytes
    return freeable_bytes if freeable_bytes <= spare else max(0, spare - gpu.block_bytes)


def is_backing_off(state: State, process: Process) -> bool:
    """Return whether it has just ignored a park or restore, so that another would only delay others."""
    return state.now - process.refused_at < tuning.BACKOFF_SECONDS * (1 << min(process.refusals, 8))


def idle_after(state: State, process: Process) -> float | None:
    """Return how long the process may do nothing and keep its memory, or None for ever."""
    job = state.running.get(process.reading.job)
    if job is None or state.root(job).spec.alone or job.spec.idle_after is None:
        return None
    is_default = process.is_interactive and not job.spec.idle_after_is_given
    return tuning.INTERACTIVE_IDLE_SECONDS if is_default else job.spec.idle_after


def quiet_seconds(state: State, process: Process) -> float:
    return state.now - max(process.worked_at, process.seen_at, process.moved_at)


def is_idle(state: State, process: Process) -> bool:
    if (seconds := idle_after(state, process)) is None or process.reading.requests:
        return False
    return quiet_seconds(state, process) >= max(seconds, tuning.LEAST_IDLE_SECONDS)
