"""Which processes could be parked to make room, and which set of them costs least."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import combinations

from elbowroom._base.sizes import GIB
from elbowroom._core import capacity, estimates
from elbowroom._core.job import Job
from elbowroom._core.pressure import parkability, restore
from elbowroom._core.state import Gpu, Process, State, Waiter

MOVE_COST_BYTES = GIB  # the fixed cost of a move, as the data that would take as long
MOST_COMPARED = 10  # processes of which every subset is tried


def idle(state: State) -> list[Process]:
    """Return the parkable processes that have done nothing for their job's --idle-after."""
    return [
        process
        for process in state.processes.values()
        if parkability.is_idle(state, process) and not parkability.obstacle(state, process)
    ]


def dependent(state: State) -> list[Process]:
    """Return the parkable processes that wait for a waiting job or process, whatever their --idle-after."""
    return [
        process
        for process in state.processes.values()
        if (job := state.running.get(process.reading.job)) and (job.awaits or process.awaits)
        if not process.reading.requests and not parkability.obstacle(state, process)
    ]


def movable(state: State, gpu: Gpu, among: Iterable[Process]) -> dict[Process, int]:
    """Return those that can be parked from the GPU now, each with the bytes that this would free."""
    return {
        process: process.held(gpu.uuid)
        for process in among
        if process.is_resident and process.held(gpu.uuid) and not parkability.obstacle(state, process)
    }


def for_waiter(
    state: State, waiter: Waiter, among: Iterable[Process], coming_bytes: int = 0
) -> list[Process]:
    """Return whom to park so that a failed call or a restore fits, once `coming_bytes` more are free."""
    gpu = state.gpus[waiter.request.gpu]
    gains = movable(state, gpu, (other for other in among if other is not waiter.process))
    return _cheapest(state, gpu, gains, _shortfall(state, gpu, waiter, gains) - coming_bytes)


def for_job(state: State, job: Job, gpu: Gpu, among: Iterable[Process]) -> list[Process]:
    """Return whom to park so that a job can start, or make its first use of the GPU."""
    gains = movable(state, gpu, among)
    if job.lacks[gpu.uuid] >= gpu.total_bytes:
        return list(gains) if _would_empty(state, job, gpu, gains) else []
    for process, held in gains.items():
        owner = state.running[process.reading.job]
        if held == owner.held.get(gpu.uuid):  # a job that leaves altogether gives up its reservation too
            gains[process] = max(held, estimates.firm_reservation(state, owner, gpu))
    return _cheapest(state, gpu, gains, job.lacks[gpu.uuid])


def _cheapest(state: State, gpu: Gpu, gains: Mapping[Process, int], shortfall: int) -> list[Process]:
    """Return the set that frees `shortfall` with the least to move, or none. Of equals, the last in rank."""
    largest = sorted(gains, key=lambda each: (gains[each], each.rank, each.reading.key), reverse=True)
    few, rest = largest[:MOST_COMPARED], largest[MOST_COMPARED:]
    choices = [list(group) for count in range(1, len(few) + 1) for group in combinations(few, count)]
    choices += [few + rest[:count] for count in range(1, len(rest) + 1)]
    ram_bytes = parkability.spare_ram(state)

    def moved(group: list[Process]) -> int:
        return sum(process.held(gpu.uuid) for process in group)

    enough = (group for group in choices if sum(gains[each] for each in group) >= shortfall)
    return max(
        (group for group in enough if moved(group) <= ram_bytes),
        key=lambda group: (-moved(group) - len(group) * MOVE_COST_BYTES, min(each.rank for each in group)),
        default=[],
    )


def _shortfall(state: State, gpu: Gpu, waiter: Waiter, leaving: Collection[Process]) -> int:
    process, request = waiter
    if request.has_failed:
        return max(1, request.bytes - gpu.reading.free_bytes)
    if restore.is_shut_out(state, process, gpu):  # all of them have to go
        return state.held(gpu) or 1
    # A restore's margin guards against those that stay, so it need not be met if none does.
    all_go = all(other in leaving for other in state.holders(gpu))
    need = restore.need(state, process, gpu, request)
    most = sum(other.held(gpu.uuid) for other in leaving) + gpu.reading.free_bytes
    return max(1, (max(request.bytes, min(need, most)) if all_go else need) - gpu.reading.free_bytes)


def _would_empty(state: State, job: Job, gpu: Gpu, leaving: Collection[Process]) -> bool:
    """Return whether these fit in host RAM, and parking them would leave the GPU to the job alone."""
    return sum(process.held(gpu.uuid) for process in leaving) <= parkability.spare_ram(state) and all(
        (members := state.members(other))
        and all(each in leaving or not each.held(gpu.uuid) for each in members)
        for other in capacity.neighbours(state, job, gpu)
    )
