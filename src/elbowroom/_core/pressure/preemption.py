"""Whom to park: in a deadlock, for a job that needs an idle holder's room, after a long wait, or by hand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

from elbowroom._base.errors import UserError
from elbowroom._core import capacity, estimates, reasons
from elbowroom._core.pressure import deadlock, parkability, restore
from elbowroom._core.pressure.deadlock import Waiter
from elbowroom._core.state import GIB, Gpu, Job, Process, State
from elbowroom._model.events import Action, Kind, Motive, Park, Place, Request, Tell
from elbowroom._model.reasons import Code, Reason

GRACE_SECONDS = 0.2  # a deadlock must outlast this, since a waiter's other threads may be about to free
CACHE_SECONDS = 2.0  # the most that we wait for a cache, which is cheaper to give up than to move
LONG_WAIT_SECONDS = 45.0
JITTER_SECONDS = 30  # so that two users' governors do not both give way
MOVE_COST_BYTES = GIB  # a move takes about as long again as this much data does
MOST_COMPARED = 10


def cheapest(gains: Mapping[Process, int], shortfall: int, ram_bytes: int, gpu: Gpu) -> list[Process]:
    """The set that makes up the shortfall with the least to move; of equals, the youngest. Or none."""
    ranked = sorted(gains, key=lambda process: (-gains[process], -process.reading.job, -process.reading.key))
    few, rest = ranked[:MOST_COMPARED], ranked[MOST_COMPARED:]
    choices = [list(group) for count in range(1, len(few) + 1) for group in combinations(few, count)]
    choices += [few + rest[:count] for count in range(1, len(rest) + 1)]

    def moved(group: list[Process]) -> int:
        return sum(process.held(gpu.uuid) for process in group)

    return min(
        (
            group
            for group in choices
            if sum(map(gains.__getitem__, group)) >= shortfall and moved(group) <= ram_bytes
        ),
        key=lambda group: (moved(group) + len(group) * MOVE_COST_BYTES, -min(p.reading.job for p in group)),
        default=[],
    )


def _movable(state: State, gpu: Gpu, among: Iterable[Process]) -> dict[Process, int]:
    return {
        process: process.held(gpu.uuid)
        for process in among
        if process.reading.place == Place.RESIDENT
        and process.held(gpu.uuid)
        and not parkability.obstacle(state, process)
    }


def _is_in_motion(state: State, gpu: Gpu) -> bool:
    return any(
        process.held(gpu.uuid) and (process.is_moving or process.ordered)
        for process in state.processes.values()
    )


def _is_emptying_cache(state: State, process: Process) -> bool:
    return process.reading.reclaiming and state.now - process.reclaim_asked_at < CACHE_SECONDS


def _order(state: State, group: list[Process], motive: Motive, why: Reason) -> list[Action]:
    if any(parkability.is_resting(state, process) for process in group):
        return []
    actions: list[Action] = []
    for process in group:
        is_idle = motive == Motive.DEADLOCK and parkability.is_idle(state, process)
        process.motive, process.ordered = Motive.IDLE if is_idle else motive, True
        job = state.running[process.reading.job]
        job.overtaken = 0
        actions.append(Park(process.reading.key))
        if not process.refusals:
            actions.append(Tell(job.id, reasons.parking(state, job, process, why)))
    return actions


def _shortfall(state: State, process: Process, request: Request, leaving: Iterable[Process]) -> int:
    gpu = state.gpus[request.gpu]
    if request.kind == Kind.FAILED:
        return max(1, request.bytes - gpu.reading.free_bytes)
    if restore.is_shut_out(state, process, gpu):  # all of them have to go
        return sum(other.held(gpu.uuid) for other in state.processes.values()) or 1
    # The margin is for whoever stays.
    all_go = all(other in leaving for other in state.processes.values() if other.held(gpu.uuid))
    need = restore.need(state, process, gpu, request)
    most = sum(other.held(gpu.uuid) for other in leaving) + gpu.reading.free_bytes
    return max(1, (max(request.bytes, min(need, most)) if all_go else need) - gpu.reading.free_bytes)


def _group_for(state: State, waiter: Waiter, among: Iterable[Process], to_come: int = 0) -> list[Process]:
    process, request = waiter
    gpu = state.gpus[request.gpu]
    gains = _movable(state, gpu, (other for other in among if other is not process))
    return cheapest(
        gains, _shortfall(state, process, request, gains) - to_come, parkability.spare_ram(state), gpu
    )


def _idle(state: State) -> list[Process]:
    return [
        process
        for process in state.processes.values()
        if parkability.is_idle(state, process) and not parkability.obstacle(state, process)
    ]


def _awaiting(state: State) -> list[Process]:
    """Return those that could be parked and that wait for a waiter. Their options do not count."""
    return [
        process
        for process in state.processes.values()
        if (job := state.running.get(process.reading.job)) and (job.awaits or process.awaits)
        if not process.reading.requests and not parkability.obstacle(state, process)
    ]


def _has_given_cache(state: State, process: Process) -> bool:
    if not any(holding.bytes for holding in process.reading.holdings.values()):
        return True
    asked = max(process.worked_at, process.moved_at) <= process.reclaim_asked_at < state.now
    return asked and not _is_emptying_cache(state, process)


def break_deadlock(state: State, waiting: list[Waiter]) -> list[Action] | None:
    """Make room for the oldest job that room can be made for. None if parking is no answer."""
    idle = _idle(state) + _awaiting(state)
    stuck = deadlock.stuck(state, waiting, idle)
    stalled = deadlock.stalled(state, stuck, idle)
    for waiter in stuck:
        process, request = waiter
        gpu = state.gpus[request.gpu]
        if request.kind != Kind.FAILED and restore.fits(state, process, gpu, request, gpu.reading.free_bytes):
            continue  # it has the room, and lets an older one go first
        if not (group := _group_for(state, waiter, stalled)):
            if _group_for(state, waiter, stalled, deadlock.releasable(state, process, gpu, stalled)):
                return []  # it will be, once those that can still end have done so
            continue
        newest = max(other.since for _, other in stuck if other.gpu == request.gpu)
        # A thread that waits beneath PyTorch's allocator keeps its own helper from the cache.
        waiters = {each for each, _ in stuck}
        has_cache = any(
            not _has_given_cache(state, other) for other in stalled - waiters if other.held(gpu.uuid)
        )
        if state.now - newest < GRACE_SECONDS or has_cache or _is_in_motion(state, gpu):
            return []
        return _order(
            state, group, Motive.DEADLOCK, Reason(Code.FOR_WAITER, waiter=reasons.who(state, process))
        )
    return None


def _needy(state: State) -> Iterator[tuple[Job, Gpu, int]]:
    for job in (*state.running.values(), *state.queue.values()):
        for uuid, lacks_bytes in job.lacks.items():
            yield job, state.gpus[uuid], lacks_bytes


def _idle_gains(state: State, gpu: Gpu, idle: list[Process]) -> dict[Process, int]:
    """A job that leaves altogether also gives up the room that was kept for it."""
    gains = _movable(state, gpu, idle)
    for process, held in gains.items():
        job = state.running[process.reading.job]
        if held == job.held.get(gpu.uuid):
            gains[process] = max(held, estimates.firm_claim(state, job, gpu))
    return gains


def park_idle(state: State, waiting: list[Waiter]) -> list[Action]:
    # A GPU in exclusive-process mode takes one context, so the awaited job cannot even start beside them.
    exclusive = [uuid for uuid, gpu in state.gpus.items() if gpu.reading.mode == "exclusive"]
    if not (idle := _idle(state) + [each for each in _awaiting(state) if any(map(each.held, exclusive))]):
        return []

    def plans() -> Iterator[tuple[Gpu, list[Process], Reason]]:
        for waiter in waiting:
            process, request = waiter
            gpu = state.gpus[request.gpu]
            if request.kind == Kind.FAILED or not restore.fits(
                state, process, gpu, request, gpu.reading.free_bytes
            ):
                yield gpu, _group_for(state, waiter, idle), reasons.who(state, process)
        for job, gpu, lacks_bytes in _needy(state):
            gains = _idle_gains(state, gpu, idle)
            if lacks_bytes < gpu.total_bytes:
                yield (
                    gpu,
                    cheapest(gains, lacks_bytes, parkability.spare_ram(state), gpu),
                    reasons.title(job),
                )
            elif _would_empty(state, job, gpu, gains):
                yield gpu, list(gains), reasons.title(job)

    for gpu, group, beneficiary in plans():
        if group and not _is_in_motion(state, gpu) and all(_has_given_cache(state, each) for each in group):
            return _order(state, group, Motive.IDLE, Reason(Code.FOR_IDLENESS, waiter=beneficiary))
    return []


def _would_empty(state: State, job: Job, gpu: Gpu, leaving: Mapping[Process, int]) -> bool:
    return sum(process.held(gpu.uuid) for process in leaving) <= parkability.spare_ram(state) and all(
        (members := state.members(other))
        and all(each in leaving or not each.held(gpu.uuid) for each in members)
        for other in capacity.neighbours(state, job, gpu)
    )


def park_long_waiters(state: State, waiting: list[Waiter]) -> list[Action]:
    for process, request in reversed(waiting):
        gpu = state.gpus[request.gpu]
        limit = LONG_WAIT_SECONDS + process.reading.pid * 7919 % JITTER_SECONDS
        if request.kind != Kind.FAILED or state.now - max(request.since, process.moved_at) < limit:
            continue
        is_in_the_way = (
            any(not foreign.listed.mine for foreign in capacity.foreigners(gpu))
            or any(uuid == gpu.uuid for _, uuid in state.foreign_needs)
            or any(gpu.uuid in job.spec.allowed for job in state.queue.values())
            or any(job.at_gate and gpu.uuid in job.gpus for job in state.running.values())
            or any(other is not process and theirs.gpu == gpu.uuid for other, theirs in waiting)
        )
        if is_in_the_way and _movable(state, gpu, [process]) and not _is_in_motion(state, gpu):
            return _order(state, [process], Motive.PATIENCE, Reason(Code.FOR_LONG_WAIT))
    return []


def ask_by_hand(state: State, job: Job) -> None:
    members = [process for process in state.members(job) if process.is_away or parkability.gpus_of(process)]
    if not members and not any(not process.has_shim for process in state.members(job)):
        raise UserError(f"{reasons.title(job)} holds no GPU memory, so there is nothing to park")
    for process in state.members(job):
        process.refusals = 0
        if process.reading.place == Place.RESIDENT and (why := parkability.obstacle(state, process)):
            raise UserError(f"{reasons.title(job)} cannot be parked: {why}")
    if sum(job.held.values()) > parkability.spare_ram(state):
        raise UserError(f"{reasons.title(job)} cannot be parked: {Reason(Code.TOO_LITTLE_RAM)}")
    job.unparkable, job.paused = None, True
    for process in members:
        process.motive = Motive.BY_HAND


def summon(state: State, job: Job) -> None:
    for each in state.running.values():
        each.paused &= job not in (each, *state.ancestors(each.spec))
    for process in state.members(job):
        is_staying = process.reading.place == Place.RESIDENT and not process.ordered
        process.motive = Motive.NONE if is_staying else Motive.SUMMONED


def park_by_hand(state: State) -> list[Action]:
    for process in state.processes.values():
        if process.motive != Motive.BY_HAND or process.reading.place != Place.RESIDENT or process.ordered:
            continue
        if not (why := parkability.obstacle(state, process)):
            if actions := _order(state, [process], Motive.BY_HAND, Reason(Code.FOR_PARK_COMMAND)):
                return actions  # one at a time, so that each is counted against host RAM
        elif job := state.running.get(process.reading.job):
            for each in (job, *state.ancestors(job.spec)):
                each.unparkable, each.paused = why, False
            summon(state, job)
    return []
