"""Decides which processes hold host RAM for their next park, which is then about twice as fast."""

from __future__ import annotations

from elbowroom._core import tuning
from elbowroom._core.pressure import parkability
from elbowroom._core.rank import Tier
from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.readings import ParkReason

PLENTY = 0.25  # of the host's RAM, which must be available beside the copies
PLENTY_TO_GROW = 0.3  # more, so that no copy is made only to be given back


def keepers(state: State) -> dict[Process, int]:
    """Return the processes that keep the spare host copy that they have, and the size to which each grows it.

    They have lately taken turns with one that is still there, or are about to.
    """
    host = state.host
    if host.available_bytes < host.total_bytes * PLENTY:
        return {}
    if any(job.waits_for == "ram" for job in state.queue.values()):
        return {}
    found: dict[Process, int] = {}
    budget = state.spare_ram_bytes - int(host.total_bytes * PLENTY_TO_GROW)
    is_calm = not any(each.is_moving for each in state.processes.values())
    for gpu in state.gpus.values():
        if len(gpu.holders) > 1 and any(map(_comes_back, gpu.holders)):
            found |= {each: 0 for each in gpu.holders if _has_just_moved(state, each)}
        for process, share in _next_parks(state, gpu).items():
            growth = share - process.reading.spare_copy_bytes
            grows = is_calm and 0 < growth <= budget
            budget -= growth * grows
            found[process] = share * grows
    return found


def _has_just_moved(state: State, process: Process) -> bool:
    return state.now - process.moved_at < tuning.KEEP_COPY_SECONDS


def _comes_back(process: Process) -> bool:
    """Return whether the process will want room again while its neighbours are still at work."""
    return (process.is_interactive and not process.is_fixture) or process.park_reason == ParkReason.DISPLACED


def _next_parks(state: State, gpu: Gpu) -> dict[Process, int]:
    """Return what would probably be parked if a service or a kernel that has lately given way woke now."""
    needs = [
        each.usage(gpu.uuid).swapped_bytes
        for each in gpu.holders
        if each.is_interactive and each.park_reason == ParkReason.IDLE and _has_just_moved(state, each)
    ]
    lack = max(needs, default=0) - max(0, gpu.free_bytes)
    holders = [each for each in gpu.holders if lack > 0 and _would_give_way(state, each)]
    shares = {}
    # Services and kernels first, since they are mostly idle. Then the last in rank.
    for process in sorted(holders, key=lambda each: (each.is_interactive, each.rank), reverse=True):
        if lack > 0:
            shares[process] = min(parkability.movable(process), lack + -lack % gpu.block_bytes)
            lack -= shares[process]
    return shares


def _would_give_way(state: State, process: Process) -> bool:
    return (
        process.is_resident
        and process.precedence.tier != Tier.URGENT
        and parkability.idle_after(state, process) is not None
        and not parkability.blocker(state, process)
    )
