"""Finds waits that can never end, and picks the one to fail."""

from __future__ import annotations

from collections.abc import Container, Iterable

from elbowroom._core import dependencies, tuning
from elbowroom._core.pressure import parkability
from elbowroom._core.rank import Rank
from elbowroom._core.state import Gpu, Process, State, Waiter


def releasable(state: State, waiter: Process, gpu: Gpu, stalled: Container[Process] = ()) -> int:
    """Return what could be freed for the waiter, by neither `stalled` nor another job's service."""
    holders = [
        other
        for other in state.processes.values()
        if other is not waiter
        and other not in stalled
        and (other.held(gpu.uuid) or gpu.uuid in other.estimated)
        and (other.reading.job == waiter.reading.job or not state.is_service(other))
        and not dependencies.holds_permanently(state, other, waiter)
    ]
    counted = sum(other.held(gpu.uuid) for other in holders)
    doubtful = 0
    if any(gpu.uuid in other.estimated or not other.reading.steady for other in holders):
        # Too low a figure would fail a call for good, so whatever we cannot place may be theirs.
        doubtful = gpu.reading.used_bytes - gpu.excess_bytes - state.held(gpu) - gpu.display_bytes
    if gpu.releasable_bytes > 0:  # foreign growth may have been mistaken for a new context of ours
        guessed = (each for each in state.processes.values() if gpu.uuid in each.estimated)
        counted += sum(each.implicit.get(gpu.uuid, 0) for each in guessed if each not in holders)
    never = dependencies.foreign_bytes_awaiting(gpu, waiter.reading.job)
    return counted + max(gpu.releasable_bytes - never, doubtful - never, 0)


def _stalls(state: State, waiter: Waiter, other: Process) -> bool:
    """Return whether `other` cannot go on while this call waits."""
    process, request = waiter
    if other is process or dependencies.surely_awaits(state, other, process):
        return True
    job = state.running.get(process.reading.job)
    if other.reading.job == process.reading.job and (
        (process.reading.linked and other.reading.linked) or (job is not None and len(job.gpus) > 1)
    ):
        return True
    # A parent or child that has done nothing for a long time is most likely waiting for the waiter.
    is_related = (
        other.reading.pid in process.reading.ancestors or process.reading.pid in other.reading.ancestors
    )
    return is_related and state.now - max(other.worked_at, request.since) > tuning.DEADLOCK_DOUBT_SECONDS


def stalled(state: State, waiters: list[Waiter], idle: Iterable[Process] = ()) -> set[Process]:
    """Return the processes that will free nothing while these calls wait."""
    found = {
        other for other in state.processes.values() for waiter in waiters if _stalls(state, waiter, other)
    }
    return {other for other in found.union(idle) if not other.is_moving and not is_restarting(state, other)}


def is_restarting(state: State, process: Process) -> bool:
    job = state.running.get(process.reading.job)
    return job is not None and state.now - job.restart_asked_at < tuning.RESTART_SECONDS


def stuck(state: State, waiters: list[Waiter], idle: Iterable[Process] = ()) -> list[Waiter]:
    """Return the waiters that would still wait after everything that can end had ended."""
    waiters = [waiter for waiter in waiters if not is_restarting(state, waiter.process)]
    while True:
        held_up = stalled(state, waiters, idle)
        left = []
        for process, request in waiters:
            gpu = state.gpus[request.gpu]
            to_come = releasable(state, process, gpu, held_up)
            if not to_come or request.bytes > gpu.reading.free_bytes + to_come:
                left.append(Waiter(process, request))
        if len(left) == len(waiters):
            return left
        waiters = left


def victim(state: State, waiters: list[Waiter]) -> Waiter | None:
    """Time the deadlock among the waiters, and return the call to fail once it has lasted long enough."""
    # A parked process holds nothing, so its failure would help nobody.
    caught = [each for each in stuck(state, waiters) if each.request.has_failed and each.process.is_resident]
    picture = [(process.reading.key, request.since, process.held(request.gpu)) for process, request in caught]
    if not caught or state.deadlock is None or state.deadlock[0] != picture:
        state.deadlock = (picture, state.now) if caught else None
        return None
    # Another thread that is still at work may yet free something.
    at_work = any(state.now - process.worked_at < tuning.DEADLOCK_FAIL_SECONDS for process, _ in caught)
    limit = tuning.DEADLOCK_DOUBT_SECONDS if at_work else tuning.DEADLOCK_FAIL_SECONDS
    if state.now - state.deadlock[1] < limit:
        return None
    state.deadlock = None
    return _choose_victim(state, caught)


def _choose_victim(state: State, caught: list[Waiter]) -> Waiter:
    """Return the last in rank among those whose failure would help another."""

    def holds_memory(waiter: Waiter) -> bool:
        return waiter.process.held(waiter.request.gpu) > 0

    def preference(waiter: Waiter) -> tuple[bool, bool, Rank, float]:
        rest = [other for other in caught if other.process is not waiter.process]
        frees_another = len(stuck(state, rest)) < len(rest)
        return frees_another, holds_memory(waiter), waiter.process.rank, waiter.process.seen_at

    # To fail one that could be parked would free no more than parking it does.
    unparkable = [each for each in caught if parkability.obstacle(state, each.process) and holds_memory(each)]
    choices = unparkable or caught
    # The first job in rank goes on, even if that takes several failures.
    first = min(each.process.rank for each in caught)
    later = [each for each in choices if each.process.rank != first and holds_memory(each)]
    return max(later or choices, key=preference)
