"""Keeps the accounts of taking turns: each process's precedence, how long it has waited, and its stay.

`pressure.claims` parks by these, and `fit` lets jobs start by them.
"""

from __future__ import annotations

import math

from elbowroom._core import tuning
from elbowroom._core.job import Job, RunningJob
from elbowroom._core.pressure import parkability
from elbowroom._core.rank import Precedence, Tier, precedence
from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.readings import ParkReason, RequestKind

STAY_TRIPS = 12  # a stay lasts this many times as long as a move out and back
FUTILE_TRIPS = 3  # a rest that is shorter gave others too little for the moves that it took
REPAYMENT = 2  # each second on the GPU makes up for this many of waiting

# For how many stays one waits before it gets one, beside a holder that does not rest.
WAITS_BESIDE_INTERACTIVE, WAITS_BESIDE_BATCH, WAITS_BESIDE_PRIORITY = 2, 6, 9


def update(state: State, elapsed: float) -> None:
    is_any_moving = any(each.is_moving for each in state.processes.values())
    for job in state.running.values():
        for process in state.members(job):
            if process.reading.job == job.id:
                _classify(state, job, process)
                _account(state, process, elapsed, is_any_moving=is_any_moving)
    for job in state.running.values():
        _sum_up(state, job)


def of_job(state: State, job: Job, *, waking: bool = False) -> Precedence:
    """Return the job's precedence. A nested job is as urgent as its ancestors, and adds to their priority."""
    specs = [job.spec, *(each.spec for each in state.ancestors(job.spec))]
    urgent, service = any(each.urgent for each in specs), any(each.service for each in specs)
    return precedence(sum(each.priority for each in specs), urgent=urgent, waking=waking or service)


def _classify(state: State, job: RunningJob, process: Process) -> None:
    is_service = state.is_service(process)
    process.is_interactive = is_service or process.reading.is_kernel
    process.is_fixture = is_service and parkability.has_lasting_obstacle(state, process)
    was_idle = process.park_reason == ParkReason.IDLE and not process.is_resident
    process.precedence = of_job(state, job, waking=process.is_interactive or was_idle)


def _account(state: State, process: Process, elapsed: float, *, is_any_moving: bool) -> None:
    turns = process.turns
    waits = [
        each.since
        for each in process.reading.requests
        if each.has_failed or each.kind in (RequestKind.RESTORE, RequestKind.URGENT)
    ]
    if waits:
        turns.owed_seconds += min(elapsed, state.now - min(waits))
    elif process.is_resident:
        turns.owed_seconds = max(0.0, turns.owed_seconds - REPAYMENT * elapsed)

    if (
        waits
        and process.is_away
        and process.park_reason == ParkReason.IDLE
        and turns.woke_at < process.moved_at
    ):
        is_futile = min(waits) - process.moved_at < FUTILE_TRIPS * _trip_seconds(process)
        turns.woke_at, turns.futile_rests = state.now, (turns.futile_rests + 1) * is_futile

    if turns.turn_among is None:
        return
    if is_any_moving and waits and turns.turn_from <= turns.claimed_at + tuning.MOST_STAY_SECONDS:
        turns.turn_from = state.now  # its turn begins once it has its room
    elif state.now - turns.turn_from >= stay_seconds(process):
        end_turn(process)


def end_turn(process: Process) -> None:
    if process.turns.turn_among is not None:
        process.turns.turn_among, process.turns.owed_seconds = None, 0.0


def _trip_seconds(process: Process) -> float:
    """Return how long it took to move out and back. A move that is still to come counts as the other."""
    turns = process.turns
    return turns.out_seconds + (turns.in_seconds or turns.out_seconds)


def stay_seconds(process: Process) -> float:
    """Return how long the process has to stay, for its latest moves to have cost under a tenth."""
    seconds = STAY_TRIPS * max(_trip_seconds(process), process.turns.rival_trip_seconds)
    return min(max(seconds, tuning.LEAST_STAY_SECONDS), tuning.MOST_STAY_SECONDS)


def has_stayed(state: State, process: Process) -> bool:
    since = max(process.seen_at, process.moved_at, process.turns.displaced_at)
    return state.now - since >= stay_seconds(process)


def has_rested(state: State, holder: Process, claimant: Precedence) -> bool:
    """Return whether the holder has been idle for long enough to be parked for one of this precedence.

    One that keeps waking as soon as it is parked has to rest for longer before batch work comes in.
    """
    if not parkability.is_idle(state, holder):
        return False
    if claimant.tier != Tier.BATCH or not holder.is_interactive or holder.turns.futile_rests < 2:
        return True
    seconds = tuning.INTERACTIVE_IDLE_SECONDS * (1 << min(holder.turns.futile_rests - 1, 3))
    return parkability.quiet_seconds(state, holder) >= seconds


def note_claim(state: State, claimant: Process, victim: Process, share_bytes: int) -> None:
    """Record that the victim is being parked, or parked further, for the claimant."""
    turns = claimant.turns
    turns.claimed_bytes = recently_claimed_bytes(state, claimant) + share_bytes
    turns.claimed_at = state.now
    if victim.is_resident:
        turns.displaced_at, turns.rival_trip_seconds = state.now, _trip_seconds(victim)
    # Without a turn, the victim would rank first, and be restored into the room that it has just made.
    among = victim.rank.precedence
    is_forced = victim.is_resident and not has_rested(state, victim, claimant.precedence)
    if victim.is_resident:
        end_turn(victim)
    if among <= claimant.precedence and (is_forced or claimant.precedence.tier != Tier.BATCH):
        if turns.turn_among is None:
            turns.turn_from = state.now
        turns.turn_among = min(among, turns.turn_among or among)


def recently_claimed_bytes(state: State, process: Process) -> int:
    """Return what has been parked for the process since it last went without for a while."""
    turns = process.turns
    is_recent = process.moved_at < turns.claimed_at > state.now - tuning.GROWTH_PAUSE_SECONDS
    return turns.claimed_bytes if is_recent else 0


def goes_first(process: Process) -> bool:
    """Return whether someone is waiting for the process's answer, or it is having its turn."""
    return process.rank.precedence.tier != Tier.BATCH or process.turns.turn_among is not None


def are_taking_turns(gpu: Gpu, waiters: list[Process]) -> bool:
    """Return whether these wait only for their turns with a service or a kernel."""
    return (
        bool(waiters)
        and all(each.is_interactive or each.park_reason == ParkReason.DISPLACED for each in waiters)
        and any(each.is_interactive and not each.is_fixture for each in gpu.holders)
    )


def is_prompt(state: State, process: Process, since: float) -> bool:
    """Return whether a wait is still so short, and so likely to end, that it is not worth a notice."""
    takes_turns = goes_first(process) or process.park_reason == ParkReason.DISPLACED
    return takes_turns and state.now - since < tuning.PROMPT_SECONDS


def in_the_way(state: State) -> list[Process]:
    """Return the services and kernels whose room may be wanted as soon as they are idle."""
    return [
        process
        for gpu in state.gpus.values()
        if gpu.blocked or any(each.is_away and each.is_interactive for each in gpu.holders)
        for process in gpu.holders
        if process.is_interactive and process.is_resident and not parkability.blocker(state, process)
    ]


def next_rest_at(state: State) -> float:
    """Return when the next of those becomes idle, or infinity."""
    times = (
        state.now + seconds - parkability.quiet_seconds(state, each)
        for each in in_the_way(state)
        if (seconds := parkability.idle_after(state, each))
    )
    return min((each for each in times if each > state.now), default=math.inf)


def _sum_up(state: State, job: RunningJob) -> None:
    members = state.members(job)
    lineage = state.lineage(job)
    job.is_interactive = any(each.spec.service for each in lineage) or any(
        each.is_interactive for each in members
    )
    job.is_fixture = any(each.spec.service for each in lineage) and (
        job.spec.idle_after is None
        or job.spec.no_park
        or job.spec.num_gpus > 1
        or lineage[-1].spec.alone
        or any(each.is_fixture and (each.gpus or not each.has_shim) for each in members)
    )
    job.is_resting = (
        job.is_interactive
        and job.allocated
        and not job.is_fixture
        and all(each.is_parked or parkability.is_idle(state, each) for each in members)
    )
    takers = {number for each in members if not each.is_resident for number in _takers(state, each)}
    job.gives_way_to = tuple(sorted(takers - {job.id}))


def _takers(state: State, process: Process) -> set[int]:
    """Return the jobs for which it was parked or, if those are parked or gone, that have the room now."""
    if process.park_reason == ParkReason.MANUAL:
        return set()
    jobs = [state.running[number] for number in process.turns.parked_for if number in state.running]
    if takers := {job.id for job in jobs if not job.is_parked}:
        return takers
    if not (jobs or process.reading.requests):
        return set()
    gpus = (state.gpus[uuid] for uuid in process.gpus if uuid in state.gpus)
    holders = (
        state.running.get(each.reading.job) for gpu in gpus for each in gpu.holders if each.is_resident
    )
    return {job.id for job in holders if job and not job.is_parked}
