"""The one policy that parks processes.

A rule reads the state and returns a `Plan`, or None if it does not apply. `preempt` alone carries plans out.
To add a rule, write such a function and list it in `AFTER_ADMISSION`, where it knows what queued jobs lack.
`victims` finds whom to park for a given need.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from elbowroom._core import reasons, tuning
from elbowroom._core.pressure import caches, deadlock, manual_parking, parkability, restore, victims
from elbowroom._core.state import Gpu, Process, State, Waiter
from elbowroom._model.actions import Action, Notify, Park
from elbowroom._model.readings import ParkReason
from elbowroom._model.reasons import Code, Reason


class Plan(NamedTuple):
    victims: list[Process]  # empty if the rule applies, but the moment has not come
    park_reason: ParkReason  # decides when they are restored
    why: Reason  # for their users


Rule = Callable[[State, list[Waiter]], Plan | None]


def preempt(state: State, waiting: list[Waiter], rules: list[Rule]) -> list[Action]:
    """Park the victims of each rule in turn. `waiting` are the blocked requests, in the order of rank."""
    actions: list[Action] = []
    for rule in rules:
        plan = rule(state, waiting)
        if not plan or any(parkability.is_backing_off(state, each) for each in plan.victims):
            continue
        for process in plan.victims:
            is_idle = plan.park_reason == ParkReason.DEADLOCK and parkability.is_idle(state, process)
            process.park_reason, process.ordered = ParkReason.IDLE if is_idle else plan.park_reason, True
            job = state.running[process.reading.job]
            job.overtaken = 0
            actions.append(Park(process.reading.key))
            if not process.refusals:
                actions.append(Notify(job.id, reasons.parking(state, job, process, plan.why)))
    return actions


def deadlock_rule(state: State, waiting: list[Waiter]) -> Plan | None:
    """In a deadlock, make room for the first waiter that parking can help. If none, a call has to fail."""
    if not waiting:
        return None
    inactive = victims.idle(state) + victims.dependent(state)
    stuck = deadlock.stuck(state, waiting, inactive)
    stalled = deadlock.stalled(state, stuck, inactive)
    for waiter in filter(lambda each: _lacks_room(state, each), stuck):
        gpu = state.gpus[waiter.request.gpu]
        group = victims.for_waiter(state, waiter, stalled)
        coming_bytes = deadlock.releasable(state, waiter.process, gpu, stalled)
        # Parking may be enough only once the processes that can still end have done so.
        if not (group or victims.for_waiter(state, waiter, stalled, coming_bytes)):
            continue
        newest = max(other.since for _, other in stuck if other.gpu == gpu.uuid)
        # A thread that waits inside PyTorch's allocator holds its lock, so a waiter keeps its cache.
        cache_holders = [each for each in stalled - {each for each, _ in stuck} if each.held(gpu.uuid)]
        is_ready = state.now - newest >= tuning.DEADLOCK_PARK_SECONDS and _is_ready(state, gpu, cache_holders)
        why = Reason(Code.FOR_WAITER, waiter=reasons.who(state, waiter.process))
        return Plan(group if is_ready else [], ParkReason.DEADLOCK, why)
    return None


def manual_rule(state: State, waiting: list[Waiter]) -> Plan | None:
    """Park what the user asked for, one process at a time, so that each is counted against host RAM."""
    for process in filter(manual_parking.is_due, state.processes.values()):
        if not (parkability.obstacle(state, process) or parkability.is_backing_off(state, process)):
            return Plan([process], ParkReason.MANUAL, Reason(Code.FOR_PARK_COMMAND))
    return None


def idle_rule(state: State, waiting: list[Waiter]) -> Plan | None:
    """Park idle processes whose memory a waiter needs, or a job that is queued or held."""
    # A GPU in exclusive-process mode takes one context, so an awaited job cannot start beside its holder.
    exclusive = [uuid for uuid, gpu in state.gpus.items() if gpu.takes_one_process]
    idle = victims.idle(state) + [each for each in victims.dependent(state) if any(map(each.held, exclusive))]

    def choices() -> Iterator[tuple[Gpu, list[Process], Reason]]:
        for waiter in filter(lambda each: _lacks_room(state, each), waiting):
            group = victims.for_waiter(state, waiter, idle)
            yield state.gpus[waiter.request.gpu], group, reasons.who(state, waiter.process)
        for job in state.jobs:
            for gpu in map(state.gpus.__getitem__, job.lacks):
                yield gpu, victims.for_job(state, job, gpu, idle), reasons.title(job)

    for gpu, group, needy in choices() if idle else ():
        if group and _is_ready(state, gpu, group):
            return Plan(group, ParkReason.IDLE, Reason(Code.FOR_IDLENESS, waiter=needy))
    return None


def long_wait_rule(state: State, waiting: list[Waiter]) -> Plan | None:
    """Park the last process in rank whose call has waited long, and whose memory others could use."""
    for process, request in reversed(waiting):
        gpu = state.gpus[request.gpu]
        limit = tuning.LONG_WAIT_SECONDS + process.reading.pid * 7919 % tuning.LONG_WAIT_JITTER_SECONDS
        if not request.has_failed or state.now - max(request.since, process.moved_at) < limit:
            continue
        is_in_the_way = (
            any(not foreign.listed.mine for foreign in gpu.competitors)
            or any(uuid == gpu.uuid for _, uuid in state.foreign_needs)
            or any(gpu.uuid in job.spec.allowed for job in state.queue.values())
            or any(job.is_held and gpu.uuid in job.gpus for job in state.running.values())
            or any(other is not process and theirs.gpu == gpu.uuid for other, theirs in waiting)
        )
        if is_in_the_way and victims.movable(state, gpu, [process]) and _is_ready(state, gpu, []):
            return Plan([process], ParkReason.LONG_WAIT, Reason(Code.FOR_LONG_WAIT))
    return None


BEFORE_ADMISSION: list[Rule] = [deadlock_rule]  # so that no job starts in the room that it makes
AFTER_ADMISSION: list[Rule] = [manual_rule, idle_rule, long_wait_rule]


def _lacks_room(state: State, waiter: Waiter) -> bool:
    """Return False for a restore that has its room, and only yields to a waiter that ranks before it."""
    process, request = waiter
    gpu = state.gpus[request.gpu]
    return request.has_failed or not restore.fits(state, process, gpu, request, gpu.reading.free_bytes)


def _is_ready(state: State, gpu: Gpu, cache_holders: list[Process]) -> bool:
    """Return whether no process is moving to or from the GPU, and these have emptied their caches."""
    is_moving = (each.is_moving or each.ordered for each in state.holders(gpu))
    return not any(is_moving) and all(caches.are_emptied(state, each) for each in cache_holders)
