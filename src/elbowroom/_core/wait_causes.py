"""Works out what a wait depends on, where Elbowroom cannot bring about its end."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from elbowroom._core import capacity, foreign_activity
from elbowroom._core.pressure import parkability, restore
from elbowroom._core.state import Card, Job, Process, State
from elbowroom._model.events import Kind, Request

IDLE_SECONDS = 30.0  # before a queued job is told that the one in its way is idle


class Code(Enum):
    STOPPED = auto()
    PARKED_BY_HAND = auto()  # with --alone, so it keeps the card
    UNPARKABLE = auto()
    NEVER_IDLE = auto()  # --idle-after never
    ALONE = auto()
    SAME_JOB = auto()  # one of the above, where the holder is a part of the waiter's own job
    FOREIGN = auto()
    UNLISTED = auto()
    MARGIN = auto()  # a parked process's footprint is free, but not the room that makes its restore safe


@dataclass(frozen=True)
class Holdup:
    code: Code
    job: Job | None = None  # the one in the way
    obstacle: str | None = None  # to parking it
    seconds: float | None = None  # after which idle unlisted memory is no longer waited for


def _of_job(state: State, job: Job, process: Process | None) -> Holdup | None:
    """Return why the job could keep its memory for ever, or None if it would be parked once idle."""
    if job.id in state.stopped:
        return Holdup(Code.STOPPED, job)
    if state.root(job).spec.alone:
        paused = state.paused_by(job)
        return Holdup(Code.PARKED_BY_HAND, paused) if paused else Holdup(Code.ALONE, job)
    if process and (obstacle := parkability.obstacle(state, process)):
        return Holdup(Code.UNPARKABLE, job, obstacle)
    return Holdup(Code.NEVER_IDLE, job) if process and job.spec.idle_after is None else None


def of_call(state: State, waiter: Process, request: Request) -> Holdup | None:
    """Return what a blocked call or a restore depends on. None if our other jobs are sure to make room."""
    card = state.cards[request.card]
    if request.kind == Kind.FAILED:
        return _of_shortage(state, waiter, card, request.bytes or card.reading.free_bytes + 1)
    if sole_user := restore.sole_user(state, waiter, card):
        return _of_job(state, sole_user, None) or Holdup(Code.ALONE, sole_user)
    if card.reading.mode == "exclusive":
        return _of_shortage(state, waiter, card, card.size_bytes)
    if holdup := _of_shortage(state, waiter, card, request.bytes):
        return holdup
    if _of_shortage(state, waiter, card, restore.need(state, waiter, card, request)):
        return Holdup(Code.MARGIN)
    return None


def _of_shortage(state: State, waiter: Process, card: Card, need_bytes: int) -> Holdup | None:
    """Return the largest holder that may never give way, unless the others hold enough."""
    own, sure_bytes = state.running.get(waiter.reading.job), 0
    unsure: list[tuple[int, Holdup]] = []
    for process in state.processes.values():
        held, job = process.held(card.uuid), state.running.get(process.reading.job)
        if process is waiter or not held or (state.is_service(process) and not state.is_service(waiter)):
            continue
        if holdup := _of_job(state, job, process) if job else Holdup(Code.FOREIGN):
            is_own = job is own or (
                job and own and state.root(job) is state.root(own) and holdup.code == Code.ALONE
            )
            unsure.append((held, Holdup(Code.SAME_JOB) if is_own else holdup))
        else:
            sure_bytes += held
    if need_bytes <= card.reading.free_bytes + sure_bytes:
        return None
    if capacity.foreigners(card):
        unsure.append((card.foreign_bytes, Holdup(Code.FOREIGN)))
    if waiter.is_away and card.display_bytes:
        unsure.append((card.display_bytes, Holdup(Code.FOREIGN)))
    if card.hidden_bytes > card.noise_bytes and not card.has_only_ballast:
        seconds = None if waiter.is_away else foreign_activity.unlisted_patience(card)
        unsure.append((card.unlisted_bytes, Holdup(Code.UNLISTED, seconds=seconds)))
    return max(unsure, key=lambda each: each[0])[1] if unsure else None


def of_turn(state: State, job: Job) -> Holdup | None:
    """Return what keeps a job from its first use of a card, if on each card that is an idle job."""
    found = [
        _idle_neighbour(state, job, state.cards[uuid], needs_it_empty=lacks >= state.cards[uuid].total_bytes)
        for uuid, lacks in job.lacks.items()
    ]
    return found[0] if found and all(found) else None


def _idle_neighbour(state: State, job: Job, card: Card, *, needs_it_empty: bool) -> Holdup | None:
    for other in capacity.neighbours(state, job, card):
        holders = [each for each in state.members(other) if each.held(card.uuid)]
        if other.spec.service or not (holders or needs_it_empty):
            continue
        is_idle = state.now - max(other.worked_at, other.since) > IDLE_SECONDS and not other.is_computing
        for process in holders or (None,):
            holdup = _of_job(state, other, process)
            if holdup and (is_idle or holdup.code in (Code.STOPPED, Code.PARKED_BY_HAND)):
                return holdup
    return None
