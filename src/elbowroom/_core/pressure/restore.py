"""Decides when a parked process is restored.

A restore that runs out of memory loses the process's data for good. So it is ordered only once the room is
there with a margin, and everyone else on the GPU has been told to ask before allocating.
"""

from __future__ import annotations

from dataclasses import replace

from elbowroom._base.sizes import GIB, MIB
from elbowroom._core import capacity, dependencies, estimates, foreign_activity, reasons, tuning
from elbowroom._core.job import NEVER, RunningJob
from elbowroom._core.pressure import answers, deadlock, manual_parking, parkability
from elbowroom._core.pressure.answers import Served
from elbowroom._core.rank import FREE_OVERTAKES
from elbowroom._core.state import Gpu, Process, State, Waiter
from elbowroom._model.actions import Action, Notify, Restore
from elbowroom._model.readings import ParkReason, Request, RequestKind, Residency
from elbowroom._model.reasons import Code, Reason

UNASKED = -1  # the slot of a restore request that no thread waits on


def request_of(state: State, process: Process, gpu: Gpu, requests: list[Request]) -> Request | None:
    """Return a parked process's need as one request: its footprint, plus the call that it was blocked in."""
    waiting = [request for request in requests if not request.answered and request.kind != RequestKind.REPORT]
    is_urgent = any(request.kind == RequestKind.URGENT for request in waiting)
    if process.park_reason == ParkReason.MANUAL and not is_urgent:
        return None
    is_unused = state.now - max(process.moved_at, gpu.needed_at) > tuning.UNASKED_RESTORE_SECONDS
    is_called = process.park_reason == ParkReason.RESTORE_REQUESTED or is_unused
    if not waiting and (not is_called or parkability.is_backing_off(state, process)):
        return None
    pending = [request.bytes or _margin(gpu) for request in waiting if request.has_failed]
    first = min(waiting, key=lambda request: request.since, default=None)
    first = first or Request(UNASKED, 0, RequestKind.RESTORE, gpu.uuid, 0, process.moved_at, state.now)
    footprint = parkability.footprint(process, gpu)
    # A call that seems never to fit is left to fail by itself, once the process is back.
    most = gpu.reading.free_bytes + deadlock.releasable(state, process, gpu)
    wanted = footprint if is_urgent else max(footprint, min(most, footprint + min(pending, default=0)))
    return replace(first, kind=RequestKind.URGENT if is_urgent else RequestKind.RESTORE, bytes=wanted)


def serve(state: State, gpu: Gpu, waiter: Waiter, free: int) -> Served | None:
    """Restore the process or fail its calls, or return None if it waits for memory."""
    process, request = waiter
    if fits(state, process, gpu, request, free):
        actions = []
        if process.fitted_at == NEVER or not gpu.blocked:
            process.fitted_at = state.now  # the others must first see that the GPU is blocked
        elif _has_settled(state, process, gpu):
            actions = _order(state, process, gpu)
        return Served(actions, need(state, process, gpu, request))
    process.fitted_at = NEVER
    return None if request.slot == UNASKED else _give_up(state, gpu, waiter)


def _order(state: State, process: Process, gpu: Gpu) -> list[Action]:
    actions: list[Action] = [Restore(process.reading.key)]
    if job := state.running.get(process.reading.job):
        if process.park_reason == ParkReason.MANUAL:  # a signal has woken it
            manual_parking.unpark(state, state.paused_by(job) or job)
        if not process.refusals:
            notice = Reason(Code.RESTORING, process=reasons.who(state, process), gpu=gpu.reading.index)
            actions.append(Notify(job.id, notice))
    return actions


def _give_up(state: State, gpu: Gpu, waiter: Waiter) -> Served | None:
    """Fail the calls of a parked process that lacks room, if it cannot or may not wait any longer."""
    process, request = waiter
    if request.kind != RequestKind.URGENT:
        process.signalled_at = NEVER
    elif state.now - process.signalled_at > 2 * tuning.URGENT_SECONDS:
        process.signalled_at = state.now
    elif state.now - process.signalled_at >= tuning.URGENT_SECONDS:
        return Served(answers.refuse(state, waiter, reasons.of_request(Code.INTERRUPTED, state, *waiter)))
    # It did fit once, so a display that is in its way has grown since, and may shrink again.
    releasable = deadlock.releasable(state, process, gpu) + gpu.permanent_bytes + gpu.display_bytes
    if request.bytes > gpu.reading.free_bytes + releasable or (
        gpu.takes_one_process and dependencies.bytes_awaiting(state, process, gpu)
    ):
        return Served(answers.refuse_hopeless(state, waiter, releasable))
    return Served(answers.time_out(state, waiter)) if answers.is_overdue(state, waiter) else None


def must_yield(
    state: State, gpu: Gpu, waiter: Waiter, here: list[Waiter], ahead: list[Waiter], free: int
) -> bool:
    """Return whether the restore has to leave the free memory to others. `ahead` wait, and rank before it."""
    return waiter.request.kind != RequestKind.URGENT and (
        any(_keeps_its_turn(state, gpu, *each) for each in ahead)
        or any(_was_parked_for(state, waiter.process, each, free) for each in here)
    )


def _keeps_its_turn(state: State, gpu: Gpu, process: Process, request: Request) -> bool:
    """Return whether those later in rank stay parked for as long as this request waits."""
    if not request.has_failed and lets_others_pass(state, process, gpu, request):
        return False
    return not _waits_for_foreign(state, process, gpu, request)


def _was_parked_for(state: State, parked: Process, waiter: Waiter, free: int) -> bool:
    """Return whether the process was parked for this failed call, which has not had its try at the room yet.

    Without that try, a process earlier in rank could be restored into the room again and again.
    """
    request = waiter.request
    if parked.park_reason != ParkReason.DEADLOCK or not request.has_failed or request.answered:
        return False
    tried_at = state.retries[waiter.key].tried_at
    return request.since <= parked.moved_at and tried_at < parked.moved_at and max(request.bytes, 1) <= free


def _margin(gpu: Gpu) -> int:
    return min(GIB, max(16 * MIB, gpu.size_bytes // 48))


def need(state: State, process: Process, gpu: Gpu, wanted: Request) -> int:
    """Return the free memory that the restore needs, with a margin for others' loading code unasked."""
    others = [other for other in state.holders(gpu) if other is not process]
    is_at_work = any(not any(each.has_failed for each in other.reading.requests) for other in others)
    margin = _margin(gpu) if is_at_work or gpu.releasable_bytes > 0 else 0
    margin += process.doubtful_bytes + capacity.foreign_headroom(gpu)
    padded = max(wanted.bytes + process.doubtful_bytes, parkability.footprint(process, gpu) + margin)
    # The margin shrinks to whatever room there can be, or the process would stay parked for ever.
    ending = sum(other.held(gpu.uuid) for other in others if not _may_stay(state, other, process))
    after_ours = gpu.reading.free_bytes + ending
    if foreign_activity.are_idle(gpu):  # they are waited for only if it may not fit at all
        doubtful = 0 if _measures_processes(gpu) else process.doubtful_bytes
        padded = min(padded, max(after_ours, wanted.bytes + doubtful))
    return max(wanted.bytes, min(padded, after_ours + max(0, gpu.releasable_bytes)))


def _measures_processes(gpu: Gpu) -> bool:
    """Return whether NVML is seen to give sizes under pids that mean something here, so none was guessed."""
    listed = [foreign.listed for foreign in gpu.competitors]
    return bool(listed) and all(each.bytes is not None and each.user is not None for each in listed)


def _may_stay(state: State, holder: Process, parked: Process) -> bool:
    """Return whether the holder may never leave the GPU, so that no margin is worth waiting for it."""
    if state.is_service(holder) or dependencies.holds_permanently(state, holder, parked):
        return True
    is_idle = not holder.reading.requests and state.now - holder.worked_at > tuning.RESTORE_WAIT_SECONDS
    return is_idle and (
        parkability.idle_after(state, holder) is None or bool(parkability.obstacle(state, holder))
    )


def in_transit(state: State, gpu: Gpu) -> int:
    """Return the room that restores under way may have yet to take, with their margins."""
    return sum(
        process.held(gpu.uuid) + process.doubtful_bytes + _margin(gpu)
        for process in state.holders(gpu)
        if process.reading.residency == Residency.RESTORING
    )


def is_shut_out(state: State, process: Process, gpu: Gpu) -> bool:
    """Return whether somebody else has the GPU exclusively."""
    return bool((gpu.takes_one_process and state.holders(gpu)) or sole_user(state, process, gpu))


def sole_user(state: State, process: Process, gpu: Gpu) -> RunningJob | None:
    """Return the other job that has the GPU to itself, if there is one."""
    job = state.running.get(process.reading.job)
    return next(capacity.sole_users(state, job, gpu), None) if job else None


def _kept_for_others(state: State, process: Process, gpu: Gpu) -> int:
    """Return the room that working jobs will soon take. A restore into it would only be parked again."""
    delay_seconds = min(
        tuning.MOST_RESTORE_DELAY_SECONDS, tuning.RESTORE_WAIT_SECONDS * 2 ** min(process.parks - 1, 8)
    )
    job = state.running.get(process.reading.job)
    if job is None or state.now - process.moved_at > delay_seconds:
        return 0

    def to_come(other: RunningJob) -> int:
        reservation = estimates.firm_reservation(state, other, gpu) if other.spec.declares_vram else 0
        if process.park_reason == ParkReason.DEADLOCK and estimates.is_busy(state, other):
            reservation = max(reservation, other.peak_bytes)
        return max(0, reservation - other.held.get(gpu.uuid, 0))

    at_work = [
        each for each in capacity.neighbours(state, job, gpu) if not (each.is_parked or each.waited_for)
    ]
    return capacity.still_to_take(at_work, to_come)


def fits(state: State, process: Process, gpu: Gpu, wanted: Request, free_bytes: int) -> bool:
    if is_shut_out(state, process, gpu) or (gpu.takes_one_process and gpu.competitors):
        return False
    kept = 0 if wanted.kind == RequestKind.URGENT else _kept_for_others(state, process, gpu)
    return need(state, process, gpu, wanted) + kept <= free_bytes


def _has_settled(state: State, process: Process, gpu: Gpu) -> bool:
    """Return whether nobody on the GPU seems to be in the middle of an allocation."""
    if any(state.now - foreign.grew_at < tuning.FOREIGN_CALM_SECONDS for foreign in gpu.competitors):
        return False
    unsettled = any(
        not other.reading.steady or any(request.answered for request in other.reading.requests)
        for other in state.processes.values()
        if other.is_resident and gpu.uuid in other.reading.holdings
    )
    return not unsettled or state.now - process.fitted_at >= tuning.BLOCK_SETTLED_SECONDS


def lets_others_pass(state: State, process: Process, gpu: Gpu, wanted: Request) -> bool:
    """Return whether others may overtake this restore: it has waited long, and been overtaken little."""
    job = state.running.get(process.reading.job)
    waited = state.now - max(process.moved_at, wanted.since)
    if job is None or (process.park_reason != ParkReason.LONG_WAIT and waited < tuning.RESTORE_WAIT_SECONDS):
        return False
    return job.overtaken < FREE_OVERTAKES or _waits_for_foreign(state, process, gpu, wanted)


def _waits_for_foreign(state: State, process: Process, gpu: Gpu, wanted: Request) -> bool:
    """Return whether the request would still lack room with all of our other jobs gone."""
    ending = (other for other in state.holders(gpu) if other is not process and not state.is_service(other))
    return wanted.bytes > gpu.reading.free_bytes + sum(other.held(gpu.uuid) for other in ending)
