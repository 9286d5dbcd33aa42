"""What a process needs to know to judge its own requests if the governor dies."""

from __future__ import annotations

from elbowroom._core.state import Gpu, Process, State


def ceiling(state: State, process: Process, gpu: Gpu) -> int:
    """The most that its explicit allocations could come to, once every other holder but displays had gone."""
    others = sum(other.held(gpu.uuid) for other in state.processes.values() if other is not process)
    return process.reading.holdings[gpu.uuid].bytes + gpu.reading.free_bytes + gpu.releasable_bytes + others
