"""Whose room a waiting call or a restore may take: that of the idle, and of those at work who rank lower.

An urgent job, and a process that wakes beside batch work, take it at once. Everyone else lets a holder finish
its stay. Those who rank lower get a turn once they have waited for some stays, except beside an urgent job.
"""

from __future__ import annotations

from collections.abc import Iterator

from elbowroom._core import turns
from elbowroom._core.pressure import caches, deadlock, overflow, parkability, restore, victims
from elbowroom._core.pressure.supply import Supply
from elbowroom._core.pressure.victims import Shares
from elbowroom._core.rank import Precedence, Tier
from elbowroom._core.state import Gpu, Process, State, Waiter
from elbowroom._model.readings import ParkReason

MOST_CLAIMANTS = 16  # on a GPU at a time, since each takes a search of its own
LEAST_AHEAD_SHARE, MOST_AHEAD_SHARE = 1 / 16, 1 / 4  # of the GPU, parked beyond a growing process's need


def claimants(state: State, gpu: Gpu, waiting: list[Waiter]) -> list[Waiter]:
    """Return the GPU's waiters that may have a claim, in order. The others get only idle holders' room."""
    here = [each for each in waiting if each.request.gpu == gpu.uuid and each.request.slot != restore.UNASKED]
    if not here:
        return []
    has_interactive = any(each.is_interactive and not each.is_fixture for each in gpu.holders)
    last = max((each.precedence for each in gpu.holders), default=Precedence())
    found = [
        waiter
        for waiter in here
        if has_interactive
        or turns.goes_first(process := waiter.process)
        or process.precedence < last
        or process.park_reason == ParkReason.DISPLACED
    ]
    found = [each for each in found if not deadlock.sole_user(state, each.process, gpu)]
    return sorted(found, key=_order)[:MOST_CLAIMANTS]


def _order(waiter: Waiter) -> tuple[bool, bool, Precedence, float]:
    """Return a sort key. One that has waited long goes ahead, or two others could alternate for ever."""
    process = waiter.process
    owed_seconds = process.turns.owed_seconds
    is_overdue = owed_seconds >= turns.WAITS_BESIDE_INTERACTIVE * turns.stay_seconds(process)
    return (
        process.precedence.tier != Tier.URGENT,
        process.turns.turn_among is None,
        Precedence(Tier.URGENT) if is_overdue else process.precedence,
        -owed_seconds,
    )


def shares(state: State, waiter: Waiter) -> Shares:
    """Return whom to park for the waiter now, which is nobody unless that would let it go on."""
    process, gpu = waiter.process, state.gpus[waiter.request.gpu]
    least, wanted = victims.shortfall(state, waiter)
    if least <= 0 or process.is_moving:
        return {}
    yielding = list(_yielding(state, gpu, waiter))
    freeable = victims.gains(state, gpu, yielding)
    if least > victims.most(state, gpu, freeable) and not _host_ram_makes_up(state, waiter, yielding):
        return {}
    chosen = _choose(state, gpu, freeable, wanted, _ahead_bytes(state, gpu, waiter))
    # Batch work can wait a moment for an idle holder's cache, which may let both stay.
    is_patient = process.precedence.tier == Tier.BATCH and not turns.goes_first(process)
    idle = (each for each in chosen if is_patient and parkability.is_idle(state, each))
    return chosen if all(caches.are_emptied(state, each) for each in idle) else {}


def to_overflow(state: State, gpu: Gpu, waiting: list[Waiter]) -> Waiter | None:
    """Return the first claimant that lacks only what those parked for it have left."""
    return next((each for each in claimants(state, gpu, waiting) if _needs_host_ram(state, each)), None)


def _needs_host_ram(state: State, waiter: Waiter) -> bool:
    """Return whether all that could move for a claimant has, and host RAM can stand in for what is left."""
    process, gpu = waiter.process, state.gpus[waiter.request.gpu]
    if not (turns.goes_first(process) or turns.recently_claimed_bytes(state, process)):
        return False
    if overflow.shortfall(state, waiter) <= 0 or any(each.is_moving or each.has_room for each in gpu.holders):
        return False
    yielding = list(_yielding(state, gpu, waiter))
    waiting = [each for each in gpu.holders if each.reading.requests and each is not process]
    return (
        not victims.gains(state, gpu, yielding + waiting)
        and _host_ram_makes_up(state, waiter, yielding)
        and not overflow.obstacle(state, waiter, overflow.shortfall(state, waiter))
        and not restore.must_pause(state, process)
    )


def _host_ram_makes_up(state: State, waiter: Waiter, yielding: list[Process]) -> bool:
    """Return whether the request lacks only what these cannot move, and host RAM can stand in for that."""
    gpu = state.gpus[waiter.request.gpu]
    movable_bytes = sum(each.usage(gpu.uuid).movable_bytes for each in yielding)
    return (
        restore.is_ordinary(waiter.request)
        and overflow.shortfall(state, waiter) <= sum(each.held(gpu.uuid) for each in yielding)
        and overflow.could_serve(state, Supply(state, gpu), waiter, freed_bytes=movable_bytes)
    )


def _yielding(state: State, gpu: Gpu, waiter: Waiter) -> Iterator[Process]:
    own = waiter.process
    for holder in gpu.holders:
        if holder is own or (holder.refusals and parkability.is_backing_off(state, holder)):
            continue
        if holder.is_parked:
            is_before = holder.reading.requests and holder.turn < own.turn
            if not holder.has_room and (not is_before or _may_displace(state, waiter, holder)):
                yield holder
        elif not parkability.obstacle(state, holder) and (
            turns.has_rested(state, holder, own.precedence) or _may_displace(state, waiter, holder)
        ):
            yield holder


def _may_displace(state: State, waiter: Waiter, holder: Process) -> bool:
    """Return whether the holder has to give way although it is not idle."""
    own = waiter.process
    ours, theirs = own.precedence, holder.precedence
    job = state.running.get(holder.reading.job)
    if job is None or state.root(job).spec.alone:
        return False
    if holder.reading.job == own.reading.job:
        is_in_step = holder.reading.linked and own.reading.linked
        if is_in_step or not (holder.is_interactive or own.is_interactive):
            return False
    was_in_vain = waiter.request.since <= own.turns.displaced_at < holder.moved_at
    if was_in_vain and holder.is_resident and not turns.has_stayed(state, holder):
        return False  # it is back and the waiter still waits, so at this rate neither would get on
    if (ours.tier == Tier.URGENT) != (theirs.tier == Tier.URGENT):
        return ours.tier == Tier.URGENT
    idle_after = parkability.idle_after(state, holder)
    if idle_after is None or (holder.is_interactive and state.now - waiter.request.since < idle_after):
        return False
    if holder.turns.turn_among is not None and holder.turns.turn_among <= ours:
        return False
    if ours.tier < theirs.tier:
        return True
    if holder.is_resident and not turns.has_stayed(state, holder):
        return False
    waits = _waits_for_a_turn(own, holder)
    return waits is not None and own.turns.owed_seconds >= waits * turns.stay_seconds(own)


def _waits_for_a_turn(own: Process, holder: Process) -> int | None:
    """Return for how many stays the process waits before it displaces the holder, or None for ever."""
    ours, theirs = own.precedence, holder.precedence
    if ours < theirs or (ours == theirs and ours.tier != Tier.BATCH):
        return 0
    if own.park_reason != ParkReason.DISPLACED and ours.tier == Tier.BATCH and not holder.is_interactive:
        return None  # the holder will end
    if theirs.negated_priority < ours.negated_priority:
        return turns.WAITS_BESIDE_PRIORITY
    return turns.WAITS_BESIDE_BATCH if ours == theirs else turns.WAITS_BESIDE_INTERACTIVE


def _ahead_bytes(state: State, gpu: Gpu, waiter: Waiter) -> int:
    """Return what to free beyond the request, since each further park costs the process a failed call."""
    process, request = waiter
    least, most = int(gpu.size_bytes * LEAST_AHEAD_SHARE), int(gpu.size_bytes * MOST_AHEAD_SHARE)
    if not request.has_failed:  # it will take back the cache that it gave up
        return min(process.usage(gpu.uuid).reclaimed_bytes, least)
    if state.is_service(process):  # it may be parking another, whose next request would pay for the excess
        most = least
    claimed_bytes = turns.recently_claimed_bytes(state, process)
    return min(max(2 * claimed_bytes, least), most) if claimed_bytes and request.bytes < least else 0


def _choose(state: State, gpu: Gpu, freeable: Shares, wanted_bytes: int, ahead_bytes: int) -> Shares:
    """Take from the parked, then from the idle, and then from the last in rank. Nobody stops for `ahead`."""
    groups: dict[tuple[bool, bool, Precedence], Shares] = {}
    for process, count in freeable.items():
        is_idle = process.is_parked or parkability.is_idle(state, process)
        key = process.is_parked, is_idle, Precedence() if is_idle else process.precedence
        groups.setdefault(key, {})[process] = count
    most_bytes = victims.most(state, gpu, freeable)
    chosen: Shares = {}
    for key in sorted(groups, reverse=True):
        chosen |= victims.choose(
            state, gpu, groups[key], min(wanted_bytes, most_bytes) - sum(chosen.values())
        )
    for process in chosen:
        more = min(ahead_bytes, freeable[process] - chosen[process], most_bytes - sum(chosen.values()))
        chosen[process] += more
        ahead_bytes -= more
    return chosen
