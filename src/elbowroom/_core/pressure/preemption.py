"""The one policy that parks processes.

A rule reads the state and returns a `Plan`, or None if it does not apply. `carry_out` alone gives the orders.
To add a rule, write such a function and list it in `RULES`, which run once it is known what queued jobs lack.
`victims` finds whom to park for a given need, `claims` who has to give way although it is at work, and
`relief` plans the parks that break a deadlock.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from elbowroom._core import estimates, moves, reasons, tuning, turns
from elbowroom._core.job import NEVER, RunningJob
from elbowroom._core.pressure import caches, claims, deadlock, manual_parking, parkability, victims
from elbowroom._core.pressure.victims import Shares
from elbowroom._core.rank import Precedence, Tier
from elbowroom._core.state import Gpu, Process, State, Waiter
from elbowroom._model.actions import Action, Notify, Park
from elbowroom._model.readings import ParkReason
from elbowroom._model.reasons import Code, Reason


class Plan(NamedTuple):
    shares: Shares
    park_reason: ParkReason  # decides when they are restored
    why: Reason  # for their users
    for_job: int | None = None
    claimant: Process | None = None  # if the room is taken by rank, or for a turn


Rule = Callable[[State, list[Waiter]], Plan | None]


def preempt(state: State, waiting: list[Waiter]) -> list[Action]:
    """Park the victims of each rule in turn. `waiting` are the blocked requests, in the order of rank."""
    return [action for rule in RULES if (plan := rule(state, waiting)) for action in carry_out(state, plan)]


def carry_out(state: State, plan: Plan) -> list[Action]:
    if any(each.refusals and parkability.is_backing_off(state, each) for each in plan.shares):
        return []
    if any(_is_taking_host_ram(state, each) for each in plan.shares):
        return []
    actions: list[Action] = []
    for process, share in plan.shares.items():
        blocks = (state.gpus[uuid].block_bytes for uuid in process.gpus if uuid in state.gpus)
        ram_bytes = min(parkability.movable(process), share + max(blocks, default=0))
        ram_bytes = max(0, ram_bytes - process.reading.spare_copy_bytes)
        if ram_bytes > state.spare_ram_bytes:  # the rounding of those before it has used up the budget
            continue
        job = state.running[process.reading.job]
        is_new = process.is_resident
        if is_new:
            process.park_reason, job.overtaken = _park_reason(state, process, plan), 0
        if plan.claimant:
            turns.note_claim(state, plan.claimant, process, share)
        if plan.for_job is not None:
            process.turns.parked_for.add(plan.for_job)
        actions.append(park := Park(process.reading.key, share))
        moves.order(state, process, park, ram_bytes)
        if is_new and not process.refusals:
            actions += _announce(state, job, process, plan)
    return actions


def _is_taking_host_ram(state: State, process: Process) -> bool:
    """Return whether its call was just granted host RAM. After a park it could take more than is booked."""
    return process.ram_due_bytes > process.move_ram_bytes and any(
        each.has_failed and state.now - each.alive_at < tuning.HEARTBEAT_SECONDS
        for each in process.reading.requests
    )


def _park_reason(state: State, process: Process, plan: Plan) -> ParkReason:
    is_for_room = plan.park_reason in (ParkReason.DEADLOCK, ParkReason.DISPLACED)
    has_rested = turns.has_rested(state, process, plan.claimant.precedence if plan.claimant else Precedence())
    return ParkReason.IDLE if is_for_room and has_rested else plan.park_reason


def _announce(state: State, job: RunningJob, process: Process, plan: Plan) -> list[Action]:
    """Tell the user of the park. Those that take turns are told only now and then."""
    why, is_idle = plan.why, process.park_reason == ParkReason.IDLE
    if plan.claimant and is_idle:
        why = Reason(Code.FOR_IDLENESS, **why.fields)
    process.turns.is_announced = True
    if process.park_reason == ParkReason.DISPLACED or (is_idle and process.is_interactive):
        topic = f"gives way:{why.code.name}"
        if state.now - job.notified_at.get(topic, NEVER) < tuning.NOTICE_REPEAT_SECONDS:
            process.turns.is_announced = False
            return []
        job.notified_at[topic] = state.now
    subject, moved_bytes = reasons.who(state, process), plan.shares[process]
    if plan.park_reason == ParkReason.MANUAL:  # the first of the job's processes speaks for all
        together = [each for each in plan.shares if each.reading.job == job.id]
        if process is not together[0]:
            process.turns.is_announced = False
            return []
        subject, moved_bytes = reasons.title(job), sum(plan.shares[each] for each in together)
    return [Notify(job.id, reasons.parking(job, process, subject, why, moved_bytes))]


def is_ready(state: State, gpu: Gpu, cache_holders: Iterable[Process]) -> bool:
    """Return whether no process is moving to or from the GPU, and these have emptied their caches."""
    is_moving = any(each.is_moving for each in gpu.holders)
    return not is_moving and all(caches.are_emptied(state, each) for each in cache_holders)


def manual_rule(state: State, waiting: list[Waiter]) -> Plan | None:
    """Park all that can move of the processes that the user asked for."""
    shares = {
        process: parkability.movable(process)
        for process in filter(manual_parking.is_due, state.processes.values())
        if not (parkability.obstacle(state, process) or parkability.is_backing_off(state, process))
    }
    return Plan(shares, ParkReason.MANUAL, Reason(Code.FOR_PARK_COMMAND)) if shares else None


def claim_rule(state: State, waiting: list[Waiter]) -> Plan | None:
    """Park the idle, and then those who rank lower, for the first waiter that has a claim to their room."""
    for gpu in state.gpus.values():
        for waiter in claims.claimants(state, gpu, waiting) if is_ready(state, gpu, []) else ():
            if shares := claims.shares(state, waiter):
                process = waiter.process
                code = Code.FOR_URGENT if process.precedence.tier == Tier.URGENT else Code.FOR_TURN
                why = Reason(code, waiter=reasons.who(state, process))
                return Plan(shares, ParkReason.DISPLACED, why, process.reading.job, process)
    return None


def idle_rule(state: State, waiting: list[Waiter]) -> Plan | None:
    """Take from idle and parked processes what a waiter needs, or overflow, or a queued or held job."""
    holders = dict.fromkeys(each for gpu in state.gpus.values() for each in gpu.holders)
    idle = [
        each
        for each in holders
        if each.is_parked
        or (turns.has_rested(state, each, Precedence()) and not parkability.obstacle(state, each))
    ]
    for gpu, shares, number, needy in _uses_of_idle(state, waiting, idle) if idle else ():
        if shares and is_ready(state, gpu, shares):
            return Plan(shares, ParkReason.IDLE, Reason(Code.FOR_IDLENESS, waiter=needy), number)
    return None


def _uses_of_idle(
    state: State, waiting: list[Waiter], idle: list[Process]
) -> Iterator[tuple[Gpu, Shares, int, Reason]]:
    idle = [each for each in idle if not each.has_room]
    for gpu in state.gpus.values():
        here = [each for each in waiting if each.request.gpu == gpu.uuid]
        freeable = victims.gains(state, gpu, idle)
        total = sum(freeable.values())
        for waiter in here:
            total -= freeable.pop(waiter.process, 0)  # it gives only to those that rank before it
            least, wanted = victims.shortfall(state, waiter) if total else (0, 0)
            is_enough = 0 < least <= parkability.affordable(state, gpu, total)
            if is_enough and not deadlock.sole_user(state, waiter.process, gpu):
                shares = victims.choose(state, gpu, freeable, wanted)
                yield gpu, shares, waiter.process.reading.job, reasons.who(state, waiter.process)
        for job in state.running.values() if freeable else ():
            lacking = job.overflow.get(gpu.uuid, 0) - gpu.reading.free_bytes
            if lacking > 0 and not job.is_waiting and estimates.is_busy(state, job):
                others = {
                    each: count for each, count in freeable.items() if not each.usage(gpu.uuid).overflow_bytes
                }
                yield gpu, victims.choose(state, gpu, others, lacking), job.id, reasons.title(job)
    for needy in state.jobs:
        for gpu in map(state.gpus.__getitem__, needy.lacks):
            yield gpu, victims.for_job(state, needy, gpu, idle), needy.id, reasons.title(needy)


def long_wait_rule(state: State, waiting: list[Waiter]) -> Plan | None:
    """Park the last process in rank that has waited long, and whose memory others could use."""
    for process, request in reversed(waiting):
        gpu = state.gpus[request.gpu]
        limit = tuning.LONG_WAIT_SECONDS + process.reading.pid * 7919 % tuning.LONG_WAIT_JITTER_SECONDS
        if state.now - max(request.since, process.moved_at) < limit:
            continue
        if (shares := victims.gains(state, gpu, [process])) and _is_in_the_way(state, gpu, process, waiting):
            return (
                Plan(shares, ParkReason.LONG_WAIT, Reason(Code.FOR_LONG_WAIT))
                if is_ready(state, gpu, [])
                else None
            )
    return None


def _is_in_the_way(state: State, gpu: Gpu, process: Process, waiting: list[Waiter]) -> bool:
    if any(not foreign.listed.mine for foreign in gpu.competitors):
        return True
    if any(uuid == gpu.uuid for _, uuid in state.foreign_needs):
        return True
    # What a parked process still holds, our own jobs take as they need it.
    return process.is_resident and (
        any(gpu.uuid in job.spec.allowed for job in state.queue.values())
        or any(job.is_held and gpu.uuid in job.gpus for job in state.running.values())
        or any(other is not process and theirs.gpu == gpu.uuid for other, theirs in waiting)
    )


RULES: list[Rule] = [manual_rule, claim_rule, idle_rule, long_wait_rule]
