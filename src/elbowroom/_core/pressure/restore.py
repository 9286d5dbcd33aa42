"""When a parked process comes back.

A restore that runs out of memory loses the process's data for good. So it is ordered only once the room is
there with a margin, and everyone else on the GPU has been told to ask before growing.
"""

from __future__ import annotations

from dataclasses import replace

from elbowroom._core import capacity, dependencies, estimates, foreign_activity
from elbowroom._core.pressure import deadlock, parkability
from elbowroom._core.state import GIB, MIB, NEVER, Gpu, Job, Process, State
from elbowroom._model.events import Kind, Motive, Place, Request

PATIENCE_SECONDS = 60.0
LONGEST_REST_SECONDS = 3600.0
FORGOTTEN_SECONDS = 600.0  # a call that reaches the driver by a private route cannot knock
SETTLE_SECONDS = 2.0  # an allocation that began before the flag went up has ended by then
FOREIGN_CALM_SECONDS = 1.0
UNASKED = -1  # the slot of a wish that no thread waits on


def wish(state: State, process: Process, gpu: Gpu, requests: list[Request]) -> Request | None:
    """All that a parked process wants, as one request: its footprint, and the call that it was blocked in."""
    waiting = [request for request in requests if not request.answered and request.kind != Kind.REPORT]
    is_urgent = any(request.kind == Kind.URGENT for request in waiting)
    if process.motive == Motive.BY_HAND and not is_urgent:
        return None
    is_called = process.motive == Motive.SUMMONED or _is_forgotten(state, process, gpu)
    if not waiting and (not is_called or parkability.is_resting(state, process)):
        return None
    pending = [request.bytes or _margin(gpu) for request in waiting if request.kind == Kind.FAILED]
    first = min(waiting, key=lambda request: request.since, default=None)
    first = first or Request(UNASKED, 0, Kind.RETURN, gpu.uuid, 0, process.moved_at, state.now)
    footprint = parkability.footprint(process, gpu)
    # A call that seems never to fit is left to fail by itself, once the process is back.
    most = gpu.reading.free_bytes + deadlock.releasable(state, process, gpu)
    wanted = footprint if is_urgent else max(footprint, min(most, footprint + min(pending, default=0)))
    return replace(first, kind=Kind.URGENT if is_urgent else Kind.RETURN, bytes=wanted)


def _is_forgotten(state: State, process: Process, gpu: Gpu) -> bool:
    """The GPU has stood empty for a long time, so there is no reason left to keep it away."""
    return state.now - max(process.moved_at, gpu.needed_at) > FORGOTTEN_SECONDS


def _margin(gpu: Gpu) -> int:
    return min(GIB, max(16 * MIB, gpu.size_bytes // 48))


def need(state: State, process: Process, gpu: Gpu, wanted: Request) -> int:
    """Others at work load code without asking, and that must not come out of its footprint."""
    others = [other for other in state.processes.values() if other is not process and other.held(gpu.uuid)]
    at_large = any(not any(each.kind == Kind.FAILED for each in other.reading.requests) for other in others)
    margin = _margin(gpu) if at_large or gpu.releasable_bytes > 0 else 0
    margin += process.doubtful_bytes + capacity.foreign_headroom(gpu)
    padded = max(wanted.bytes + process.doubtful_bytes, parkability.footprint(process, gpu) + margin)
    # A margin must not keep it from a GPU that has all that it ever will.
    mortal = sum(other.held(gpu.uuid) for other in others if not _may_stay(state, other, process))
    once_ours_end = gpu.reading.free_bytes + mortal
    if foreign_activity.are_idle(gpu):  # they are waited for only if it may not fit at all
        doubtful = 0 if _measures_processes(gpu) else process.doubtful_bytes
        padded = min(padded, max(once_ours_end, wanted.bytes + doubtful))
    return max(wanted.bytes, min(padded, once_ours_end + max(0, gpu.releasable_bytes)))


def _measures_processes(gpu: Gpu) -> bool:
    """Return whether NVML is seen to give sizes under pids that mean something here, so none was guessed."""
    listed = [foreign.listed for foreign in capacity.foreigners(gpu)]
    return bool(listed) and all(each.bytes is not None and each.user is not None for each in listed)


def _may_stay(state: State, holder: Process, parked: Process) -> bool:
    """Return whether the holder may never leave the GPU, so that no margin is worth waiting for it."""
    if state.is_service(holder) or dependencies.holds_for_good(state, holder, parked):
        return True
    is_idle = not holder.reading.requests and state.now - holder.worked_at > PATIENCE_SECONDS
    return is_idle and (
        parkability.idle_after(state, holder) is None or bool(parkability.obstacle(state, holder))
    )


def in_transit(state: State, gpu: Gpu) -> int:
    """The room that restores under way may have yet to take, with their margins."""
    return sum(
        process.held(gpu.uuid) + process.doubtful_bytes + _margin(gpu)
        for process in state.processes.values()
        if process.reading.place == Place.RETURNING and process.held(gpu.uuid)
    )


def is_shut_out(state: State, process: Process, gpu: Gpu) -> bool:
    """Whether somebody has the GPU in a way that rules out company."""
    if gpu.reading.mode == "exclusive" and any(other.held(gpu.uuid) for other in state.processes.values()):
        return True
    return sole_user(state, process, gpu) is not None


def sole_user(state: State, process: Process, gpu: Gpu) -> Job | None:
    """Return the other job that has the GPU to itself, if there is one."""
    if not (job := state.running.get(process.reading.job)):
        return None
    others = (other for other in capacity.neighbours(state, job, gpu) if other.wants_whole(gpu))
    return next((other for other in others if state.root(other) is not state.root(job)), None)


def _kept_for_others(state: State, process: Process, gpu: Gpu) -> int:
    """Room that those at work will soon take. To come back into it would only mean leaving again."""
    rest_seconds = min(LONGEST_REST_SECONDS, PATIENCE_SECONDS * 2 ** min(process.parks - 1, 8))
    job = state.running.get(process.reading.job)
    if job is None or state.now - process.moved_at > rest_seconds:
        return 0

    def to_come(other: Job) -> int:
        claim = estimates.firm_claim(state, other, gpu) if other.spec.declares_vram else 0
        if process.motive == Motive.DEADLOCK and estimates.is_busy(state, other):
            claim = max(claim, other.peak_bytes)
        return max(0, claim - other.held.get(gpu.uuid, 0))

    at_work = [
        other for other in capacity.neighbours(state, job, gpu) if not other.away and not other.waited_for
    ]
    return capacity.still_to_take(at_work, to_come)


def fits(state: State, process: Process, gpu: Gpu, wanted: Request, free_bytes: int) -> bool:
    if is_shut_out(state, process, gpu) or (gpu.reading.mode == "exclusive" and capacity.foreigners(gpu)):
        return False
    kept = 0 if wanted.kind == Kind.URGENT else _kept_for_others(state, process, gpu)
    return need(state, process, gpu, wanted) + kept <= free_bytes


def is_safe_now(state: State, process: Process, gpu: Gpu) -> bool:
    """For a process that fits. The flag goes up after this step, so the first answer is always no."""
    if process.fitted_at == NEVER or not gpu.blocked:
        process.fitted_at = state.now
        return False
    if any(state.now - foreign.grew_at < FOREIGN_CALM_SECONDS for foreign in capacity.foreigners(gpu)):
        return False
    unsettled = any(
        not other.reading.steady or any(request.answered for request in other.reading.requests)
        for other in state.processes.values()
        if other.reading.place == Place.RESIDENT and gpu.uuid in other.reading.holdings
    )
    return not unsettled or state.now - process.fitted_at >= SETTLE_SECONDS


def lets_others_pass(state: State, process: Process, gpu: Gpu, wanted: Request) -> bool:
    """One that has waited long is like a queued job: smaller ones may go first, but not without end."""
    job = state.running.get(process.reading.job)
    waited = state.now - max(process.moved_at, wanted.since)
    if job is None or (process.motive != Motive.PATIENCE and waited < PATIENCE_SECONDS):
        return False
    return job.overtaken < capacity.FREE_OVERTAKES or waits_for_outsiders(state, process, gpu, wanted)


def waits_for_outsiders(state: State, process: Process, gpu: Gpu, wanted: Request) -> bool:
    """Whether it would still lack room with all of our other jobs gone."""
    ours = sum(
        other.held(gpu.uuid)
        for other in state.processes.values()
        if other is not process and not state.is_service(other)
    )
    return wanted.bytes > gpu.reading.free_bytes + ours
