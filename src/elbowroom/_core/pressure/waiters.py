"""Answers to processes that want memory: go, wait, or fail."""

from __future__ import annotations

from collections.abc import Iterator

from elbowroom._core import dependencies, reasons, wait_causes
from elbowroom._core.pressure import (
    caches,
    deadlock,
    fail_request,
    first_use,
    parkability,
    preemption,
    restore,
)
from elbowroom._core.pressure.deadlock import Waiter
from elbowroom._core.state import GIB, MIB, NEVER, Gpu, Process, State, Wait
from elbowroom._model.events import Action, Kind, Motive, Place, Request, Restore, Tell
from elbowroom._model.reasons import Code, Reason

SIZELESS_BYTES = GIB
SPARE_BYTES = 64 * MIB  # more than any rounding by the driver
STRIKES = 3
URGENT_SECONDS = 3.0  # the signal may be ending its neighbours too, and their room will do
RETRY_SECONDS = 2.0  # even if nothing seems to have changed
STOPPED_SECONDS = 1.0  # a waiter that is silent for this long has been stopped, and is passed over
TURN_SECONDS = 10.0  # room is kept for a call that was told to go for no longer


def resolve(state: State) -> tuple[list[Action], list[Waiter]]:
    """Also returns who still waits, oldest first."""
    for each in state.running.values():
        each.blocked, each.at_gate, each.reason, each.lacks = False, False, None, {}
        if each.id in state.stopped:
            each.reason = Reason(Code.STOPPED)
        each.waited_for, each.waits_for = each.waits_for, ""
    live = list(_live_requests(state))
    state.waits = {
        _key(*pair): state.waits.get(_key(*pair)) or Wait() for pair in live if pair[1].kind == Kind.FAILED
    }
    actions: list[Action] = [
        fail_request.answer(process, request, go=request.kind in (Kind.ASK, Kind.REPORT))
        for process, request in live
        if not request.answered and (request.kind == Kind.REPORT or request.gpu not in state.gpus)
    ]
    waiting: list[Waiter] = []
    for gpu in state.gpus.values():
        here = _wishes(state, gpu, live)
        free_bytes, unserved = _serve(state, gpu, here, actions)
        gpu.blocked = any(_closes_gpu(state, gpu, *pair) for pair in here) or bool(
            restore.in_transit(state, gpu)
        )
        _serve_askers(state, gpu, here, free_bytes, actions)
        waiting += unserved
    waiting.sort(key=_seniority)
    if (parks := preemption.break_deadlock(state, waiting)) is not None:
        state.deadlock = None
        actions += parks
    elif victim := deadlock.victim(state, waiting):
        waiting.remove(victim)
        fail_request.sacrifice(state, *victim, actions, reasons.local_deadlock(state, *victim))
    fail_request.mind_the_absent(state, actions)
    for process, request in waiting:
        if (job := state.running.get(process.reading.job)) and not deadlock.is_restarting(state, process):
            outlook = wait_causes.of_call(state, process, request)
            why = reasons.of_request(Code.WAITING, state, process, request)
            job.blocked, job.reason = True, reasons.with_outlook(why, outlook)
            kind = "blocked" if request.kind == Kind.FAILED or process.motive != Motive.IDLE else "returning"
            until = outlook or Reason(Code.UNTIL_ROOM)
            notice = Reason(Code.BLOCKED, **why.fields, job=reasons.title(job), outlook=until)
            actions += reasons.tell_once(state, job, kind, notice, outlook)
    return actions, waiting


def _seniority(waiter: Waiter) -> tuple[int, float]:
    return waiter[0].reading.job, waiter[1].since


def _wishes(state: State, gpu: Gpu, live: list[Waiter]) -> list[Waiter]:
    """Oldest job first. A parked process has one wish in all, and one that is on the move has none."""
    wishes = [
        (process, request)
        for process, request in live
        if request.gpu == gpu.uuid and request.kind in (Kind.ASK, Kind.FAILED)
        if process.reading.place == Place.RESIDENT
    ]
    for process in state.processes.values():
        if process.reading.place == Place.PARKED and gpu.uuid in parkability.gpus_of(process):
            own = [request for each, request in live if each is process]
            if wish := restore.wish(state, process, gpu, own):
                wishes.append((process, wish))
                continue
            process.fitted_at = NEVER
    return sorted(wishes, key=_seniority)


def _closes_gpu(state: State, gpu: Gpu, process: Process, request: Request) -> bool:
    if request.kind in (Kind.ASK, Kind.FAILED):
        return request.kind == Kind.FAILED
    return process.fitted_at != NEVER or not restore.lets_others_pass(state, process, gpu, request)


def _live_requests(state: State) -> Iterator[Waiter]:
    for process in state.processes.values():
        for request in process.reading.requests:
            if state.now - request.alive_at < (TURN_SECONDS if request.answered else STOPPED_SECONDS):
                yield process, request


def _key(process: Process, request: Request) -> tuple[int, int, float]:
    return process.reading.key, request.slot, request.since


def _goes_first(state: State, gpu: Gpu, process: Process, request: Request) -> bool:
    """Whether a younger process stays parked for as long as this one waits."""
    if request.kind != Kind.FAILED and restore.lets_others_pass(state, process, gpu, request):
        return False
    return not restore.waits_for_outsiders(state, process, gpu, request)


def _was_parked_for(state: State, parked: Process, process: Process, request: Request, free: int) -> bool:
    """Such a call has one try at the room, or an older job could come back into it again and again."""
    if parked.motive != Motive.DEADLOCK or request.kind != Kind.FAILED or request.answered:
        return False
    tried_at = state.waits[_key(process, request)].tried_at
    return request.since <= parked.moved_at and tried_at < parked.moved_at and max(request.bytes, 1) <= free


def _serve_parked(
    state: State, gpu: Gpu, process: Process, wish: Request, free: int, actions: list[Action]
) -> int | None:
    """Returns the bytes that are held for it, or None if it has to wait for them."""
    if restore.fits(state, process, gpu, wish, free):
        if restore.is_safe_now(state, process, gpu):
            actions.append(Restore(process.reading.key))
            if job := state.running.get(process.reading.job):
                if process.motive == Motive.BY_HAND:  # a signal has woken it
                    preemption.summon(state, state.paused_by(job) or job)
                if not process.refusals:
                    notice = Reason(
                        Code.RESTORING, process=reasons.who(state, process), gpu=gpu.reading.index
                    )
                    actions.append(Tell(job.id, notice))
        return restore.need(state, process, gpu, wish)
    process.fitted_at = NEVER
    if wish.slot == restore.UNASKED:
        return None
    # It did fit once, so a display that is in its way has grown since, and may shrink again.
    others_bytes = deadlock.releasable(state, process, gpu) + gpu.permanent_bytes + gpu.display_bytes
    if wish.kind != Kind.URGENT:
        process.signalled_at = NEVER
    elif state.now - process.signalled_at > 2 * URGENT_SECONDS:
        process.signalled_at = state.now
    if wish.kind == Kind.URGENT and state.now - process.signalled_at >= URGENT_SECONDS:
        why = reasons.of_request(Code.INTERRUPTED, state, process, wish)
        fail_request.refuse(state, process, wish, why, actions)
    elif wish.bytes > gpu.reading.free_bytes + others_bytes or (
        gpu.reading.mode == "exclusive" and dependencies.bytes_awaiting(state, process, gpu)
    ):
        fail_request.refuse_hopeless(state, process, wish, others_bytes, actions)
    elif fail_request.is_overdue(state, process, wish):
        fail_request.time_out(state, process, wish, actions)
    else:
        return None
    return 0


def _serve(state: State, gpu: Gpu, here: list[Waiter], actions: list[Action]) -> tuple[int, list[Waiter]]:
    """Oldest job first. Returns the bytes that are promised to nobody, and who still waits."""
    really_free = gpu.reading.free_bytes
    free = max(0, really_free - restore.in_transit(state, gpu))
    for _, request in here:
        if request.answered and (request.kind == Kind.FAILED or request.bytes <= free):
            free -= min(free, request.bytes or SIZELESS_BYTES)
    unserved: list[Waiter] = []
    is_clearing = any(
        each.reading.place == Place.LEAVING and each.held(gpu.uuid) for each in state.processes.values()
    )
    for process, request in here:
        if request.kind in (Kind.RETURN, Kind.URGENT):
            yields = request.kind == Kind.RETURN and (
                any(_goes_first(state, gpu, *each) for each in unserved)
                or any(_was_parked_for(state, process, *each, free) for each in here)
            )
            held = _serve_parked(state, gpu, process, request, 0 if yields else free, actions)
            free -= held or 0
            unserved += [(process, request)] * (held is None)
            continue
        if request.kind != Kind.FAILED or request.answered:
            continue
        others_bytes = deadlock.releasable(state, process, gpu)
        is_hopeless = request.bytes > really_free + others_bytes
        if is_clearing and unserved and not (is_hopeless or fail_request.is_overdue(state, process, request)):
            unserved.append((process, request))  # the room that is being made is for an older one
            continue
        kept = sum(
            caches.kept_for_regrowth(state, other, gpu)
            for other in state.processes.values()
            if other is not process
        )
        ample = free - kept >= (request.bytes + SPARE_BYTES if request.bytes else SIZELESS_BYTES)
        wait = state.waits[_key(process, request)]
        wait.lowest_free_bytes = min(wait.lowest_free_bytes, really_free)
        wait.strikes = wait.strikes if ample else 0
        # A try on the off chance would look like progress, and so hide a deadlock for ever.
        is_due = wait.tried_at == NEVER or (state.now - wait.tried_at >= RETRY_SECONDS and not state.deadlock)
        worth_trying = ample or is_due or really_free > wait.lowest_free_bytes
        if wait.strikes >= STRIKES:  # it is not a lack of room: a limit of the process's own, perhaps
            why = reasons.of_request(Code.REFUSED_WITH_ROOM, state, process, request, free_bytes=really_free)
            fail_request.refuse(state, process, request, why if others_bytes else None, actions)
        elif worth_trying and free - kept >= max(request.bytes, 1):
            wait.tried_at, wait.lowest_free_bytes = state.now, really_free
            wait.strikes += ample
            free -= min(free, request.bytes or SIZELESS_BYTES)
            actions.append(fail_request.answer(process, request, go=True))
        elif is_hopeless or (not others_bytes and free == really_free):
            fail_request.refuse_hopeless(state, process, request, others_bytes, actions)
        elif fail_request.is_overdue(state, process, request):
            fail_request.time_out(state, process, request, actions)
        elif request.bytes > really_free or not request.bytes or kept or free == really_free:
            unserved.append((process, request))
    return free, unserved


def _serve_askers(state: State, gpu: Gpu, here: list[Waiter], free: int, actions: list[Action]) -> None:
    """A holder may grow, unless that would take bytes that a waiter is being served with."""
    serving = gpu.blocked and free < gpu.reading.free_bytes
    for process, request in here:
        if request.kind != Kind.ASK or request.answered:
            continue
        job = state.running.get(process.reading.job)
        if (
            job
            and not fail_request.is_overdue(state, process, request)
            and (held := first_use.hold(state, job, gpu))
        ):
            job.at_gate, (job.reason, job.blocked) = True, held
            if job.blocked and not job.early:
                outlook = wait_causes.of_turn(state, job)
                job.reason = reasons.with_outlook(held[0], outlook)
                notice = Reason(Code.HELD_AT_FIRST_USE, job=reasons.title(job), why=job.reason)
                actions += reasons.tell_once(state, job, "gate", notice, outlook)
        elif not serving or (request.bytes or SIZELESS_BYTES) <= free:
            free -= min(free, request.bytes)
            actions.append(fail_request.answer(process, request, go=True))
            if job and job.entered_at is None:
                job.entered_at = state.now
