"""Serves the requests on each GPU in the order of rank, and sets each running job's status."""

from __future__ import annotations

from elbowroom._core import notices, reasons, tuning, wait_causes
from elbowroom._core.job import NEVER, Active, Blocked
from elbowroom._core.pressure import answers, deadlock, first_use, parkability, preemption, restore, retry
from elbowroom._core.rank import Rank
from elbowroom._core.state import Gpu, Retries, State, Waiter
from elbowroom._model.actions import Action
from elbowroom._model.readings import ParkReason, RequestKind, Residency
from elbowroom._model.reasons import Code, Reason


def resolve(state: State) -> tuple[list[Action], list[Waiter]]:
    """Return the actions, and the failed calls and restores that still wait, in the order of rank."""
    blocked = {job.id: job.status for job in state.running.values() if isinstance(job.status, Blocked)}
    for job in state.running.values():
        job.status = Active(Reason(Code.STOPPED) if job.id in state.stopped else None)
        job.waited_for, job.waits_for = job.waits_for, None
    live = _live_requests(state)
    failed = (each for each in live if each.request.has_failed)
    state.retries = {each.key: state.retries.get(each.key) or Retries() for each in failed}
    actions: list[Action] = [
        answers.answer(process, request, go=request.kind in (RequestKind.ASK, RequestKind.REPORT))
        for process, request in live
        if not request.answered and (request.kind == RequestKind.REPORT or request.gpu not in state.gpus)
    ]
    waiting: list[Waiter] = []
    for gpu in state.gpus.values():
        here = _requests_on(state, gpu, live)
        free_bytes, unserved = _serve(state, gpu, here, actions)
        gpu.blocked = any(_blocks(state, gpu, each) for each in here) or bool(restore.in_transit(state, gpu))
        actions += first_use.serve(state, gpu, here, free_bytes)
        waiting += unserved
    waiting.sort(key=_order)
    if preemption.deadlock_rule(state, waiting):
        state.deadlock = None
    elif victim := deadlock.victim(state, waiting):
        waiting.remove(victim)
        actions += answers.fail_victim(state, victim, reasons.local_deadlock(state, *victim))
    actions += _report_parked(state)
    # A restore may fit only because of a proven dependency, which lapses as soon as the job is not blocked.
    for process in state.processes.values():
        if process.is_parked and process.fitted_at != NEVER and process.reading.job in blocked:
            state.running[process.reading.job].status = blocked[process.reading.job]
    for waiter in waiting:
        actions += _report_blocked(state, waiter)
    return actions, waiting


def _order(waiter: Waiter) -> tuple[Rank, float]:
    return waiter.process.rank, waiter.request.since


def _live_requests(state: State) -> list[Waiter]:
    """Return the requests whose threads show signs of life. A stopped process is passed over."""
    return [
        Waiter(process, request)
        for process in state.processes.values()
        for request in process.reading.requests
        if state.now - request.alive_at
        < (tuning.ANSWERED_SECONDS if request.answered else tuning.HEARTBEAT_SECONDS)
    ]


def _requests_on(state: State, gpu: Gpu, live: list[Waiter]) -> list[Waiter]:
    """Return the GPU's requests in order. A parked process has at most one, and a moving one has none."""
    here = [
        each
        for each in live
        if each.request.gpu == gpu.uuid and each.request.kind in (RequestKind.ASK, RequestKind.FAILED)
        if each.process.is_resident
    ]
    for process in state.processes.values():
        if process.reading.residency == Residency.PARKED and gpu.uuid in parkability.gpus_of(process):
            own = [each.request for each in live if each.process is process]
            if request := restore.request_of(state, process, gpu, own):
                here.append(Waiter(process, request))
            else:
                process.fitted_at = NEVER
    return sorted(here, key=_order)


def _serve(state: State, gpu: Gpu, here: list[Waiter], actions: list[Action]) -> tuple[int, list[Waiter]]:
    """Give the free memory to failed calls and restores in turn. Return what is left, and who still waits."""
    free = max(0, gpu.reading.free_bytes - restore.in_transit(state, gpu))
    for _, request in here:
        if request.answered and (request.has_failed or request.bytes <= free):
            free -= min(free, answers.size_of(request))
    unserved: list[Waiter] = []
    is_clearing = any(each.reading.residency == Residency.PARKING for each in state.holders(gpu))
    for waiter in here:
        if waiter.request.kind in (RequestKind.RESTORE, RequestKind.URGENT):
            yields = restore.must_yield(state, gpu, waiter, here, unserved, free)
            served = restore.serve(state, gpu, waiter, 0 if yields else free)
        elif waiter.request.has_failed and not waiter.request.answered:
            # The room that a park is making is for a call that ranks before this one.
            served = retry.serve(state, gpu, waiter, free, must_yield=is_clearing and bool(unserved))
        else:
            continue
        if served is None:
            unserved.append(waiter)
        else:
            actions += served.actions
            free -= served.promised_bytes
    return free, unserved


def _blocks(state: State, gpu: Gpu, waiter: Waiter) -> bool:
    """Return whether, because of this request, no job may start on the GPU and allocations must ask first."""
    process, request = waiter
    if request.kind in (RequestKind.ASK, RequestKind.FAILED):
        return request.has_failed
    return process.fitted_at != NEVER or not restore.lets_others_pass(state, process, gpu, request)


def _report_parked(state: State) -> list[Action]:
    """Name each parked process in its job's status, and restart a job whose restore has failed."""
    actions: list[Action] = []
    for process in state.processes.values():
        if process.is_resident or not (job := state.running.get(process.reading.job)):
            continue
        residency = reasons.residency(state, job, process)
        if job.reason is None:
            job.status = Active(residency)
        elif job.reason.code is Code.STOPPED:
            job.status = Active(Reason(Code.SEVERAL, reasons=[residency, job.reason]))
        if process.reading.residency == Residency.RESTORE_FAILED and not job.has_lost_data:
            job.failure = Reason(Code.RESTORE_FAILED)
            actions += answers.restart(state, job, Reason(Code.RESTORE_RESTART, failure=job.failure))
    return actions


def _report_blocked(state: State, waiter: Waiter) -> list[Action]:
    process, request = waiter
    if not (job := state.running.get(process.reading.job)) or deadlock.is_restarting(state, process):
        return []
    outlook = wait_causes.of_call(state, process, request)
    why = reasons.of_request(Code.WAITING, state, process, request)
    job.status = Blocked(reasons.with_outlook(why, outlook))
    is_waking = not request.has_failed and process.park_reason == ParkReason.IDLE
    until = outlook or Reason(Code.UNTIL_ROOM)
    notice = Reason(Code.BLOCKED, **why.fields, job=reasons.title(job), outlook=until)
    return notices.record_wait(state, job, "restore" if is_waking else "blocked", notice, outlook)
