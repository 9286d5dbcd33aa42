"""Whether a process can be parked, and what that would take."""

from __future__ import annotations

from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.events import Place, Tie
from elbowroom._model.reasons import Code, Reason

MOST_REFUSALS = 3
REFUSAL_SECONDS = 2.0  # before it is asked again; doubled each time
FORGIVEN_SECONDS = 300.0
RAM_RESERVE = 0.05

_TIES = {
    Tie.UNSUPPORTED: Code.OLD_DRIVER,
    Tie.MANAGED: Code.MANAGED_MEMORY,
    Tie.NCCL: Code.NCCL,
    Tie.SHARED: Code.SHARED_MEMORY,
    Tie.TOOL: Code.PROFILED,
    Tie.REFUSED: Code.CHECKPOINT_REFUSED,
    Tie.CAPTURE: Code.CAPTURING,
}


def gpus_of(process: Process) -> list[str]:
    return [uuid for uuid, holding in process.reading.holdings.items() if holding.contexts or holding.bytes]


def footprint(process: Process, gpu: Gpu) -> int:
    """What it holds, or will on its return. An estimate may be too high, but it did fit once."""
    explicit = process.reading.holdings[gpu.uuid].bytes
    return max(explicit, min(explicit + process.implicit.get(gpu.uuid, 0), gpu.size_bytes))


def tie(state: State, process: Process) -> Reason | None:
    """What rules parking out, however much host RAM there is."""
    job = state.running.get(process.reading.job)
    if not process.has_shim or job is None:
        return Reason(Code.NO_SHIM)
    if state.is_service(process):
        return Reason(Code.IS_SERVICE)
    if len(job.gpus) > 1 or len(gpus_of(process)) > 1:
        return Reason(Code.SEVERAL_GPUS)
    if any(state.gpus[uuid].reading.mode == "mig" for uuid in gpus_of(process) if uuid in state.gpus):
        return Reason(Code.MIG)
    return next((Reason(code) for bit, code in _TIES.items() if process.reading.ties & bit), None)


def spare_ram(state: State) -> int:
    leaving = sum(
        process.held(uuid)
        for process in state.processes.values()
        if process.reading.place == Place.LEAVING
        for uuid in process.reading.holdings
    )
    return state.host.available_bytes - leaving - int(state.host.total_bytes * RAM_RESERVE)


def obstacle(state: State, process: Process) -> Reason | None:
    if why := tie(state, process):
        return why
    if process.reading.job in state.stopped and all(
        state.now - each.alive_at > 1 for each in process.reading.requests
    ):
        return Reason(Code.IS_STOPPED)
    if process.refusals >= MOST_REFUSALS and state.now - process.refused_at < FORGIVEN_SECONDS:
        return Reason(Code.UNRESPONSIVE)
    if sum(map(process.held, gpus_of(process))) > spare_ram(state):
        return Reason(Code.TOO_LITTLE_RAM)
    return None


def is_resting(state: State, process: Process) -> bool:
    """An order has just come to nothing, perhaps because it is stopped. Another would only hold people up."""
    return state.now - process.refused_at < REFUSAL_SECONDS / 2 * (1 << min(process.refusals, 8))


def idle_after(state: State, process: Process) -> float | None:
    """Return how long it may do nothing and keep its room, or None for ever."""
    job = state.running.get(process.reading.job)
    return None if job is None or state.root(job).spec.alone else job.spec.idle_after


def is_idle(state: State, process: Process) -> bool:
    if (seconds := idle_after(state, process)) is None or process.reading.requests:
        return False
    since = max(process.worked_at, process.seen_at, process.moved_at)
    return state.now - since >= max(seconds, 0.5)
