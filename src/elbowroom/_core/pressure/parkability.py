"""Whether a process can be parked, and what that would take."""

from __future__ import annotations

from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.events import Place, Tie

MOST_REFUSALS = 3
REFUSAL_SECONDS = 2.0  # before it is asked again; doubled each time
FORGIVEN_SECONDS = 300.0
RAM_RESERVE = 0.05

_TIES = {
    Tie.UNSUPPORTED: "parking needs driver 570 or later, on x86-64",
    Tie.MANAGED: "it uses managed memory",
    Tie.NCCL: "it uses NCCL",
    Tie.SHARED: "it shares GPU memory with another process",
    Tie.TOOL: "it runs under a profiler or a sanitizer",
    Tie.REFUSED: "the driver refused to checkpoint it",
    Tie.CAPTURE: "it is capturing a CUDA graph",
}


def gpus_of(process: Process) -> list[str]:
    return [uuid for uuid, holding in process.reading.holdings.items() if holding.contexts or holding.bytes]


def footprint(process: Process, gpu: Gpu) -> int:
    """What it holds, or will on its return. An estimate may be too high, but it did fit once."""
    explicit = process.reading.holdings[gpu.uuid].bytes
    return max(explicit, min(explicit + process.implicit.get(gpu.uuid, 0), gpu.size_bytes))


def tie(state: State, process: Process) -> str | None:
    """What rules parking out, however much host RAM there is."""
    job = state.running.get(process.reading.job)
    if not process.has_shim or job is None:
        return "it does not go through Elbowroom's driver shim"
    if state.is_service(process):
        return "it is a service"
    if len(job.gpus) > 1 or len(gpus_of(process)) > 1:
        return "it has several GPUs"
    if any(state.gpus[uuid].reading.mode == "mig" for uuid in gpus_of(process) if uuid in state.gpus):
        return "its GPU is split by MIG"
    return next((text for bit, text in _TIES.items() if process.reading.ties & bit), None)


def spare_ram(state: State) -> int:
    leaving = sum(
        process.held(uuid)
        for process in state.processes.values()
        if process.reading.place == Place.LEAVING
        for uuid in process.reading.holdings
    )
    return state.host.available_bytes - leaving - int(state.host.total_bytes * RAM_RESERVE)


def obstacle(state: State, process: Process) -> str | None:
    if why := tie(state, process):
        return why
    if process.reading.job in state.stopped and all(
        state.now - each.alive_at > 1 for each in process.reading.requests
    ):
        return "it is stopped; continue it first"
    if process.refusals >= MOST_REFUSALS and state.now - process.refused_at < FORGIVEN_SECONDS:
        return "it is stopped, or has a kernel that does not end"
    if sum(map(process.held, gpus_of(process))) > spare_ram(state):
        return "there is too little host RAM to take its data"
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
