"""Finds waits that can never end, and picks the one to fail."""

from __future__ import annotations

from collections.abc import Container, Iterable

from elbowroom._core import dependencies
from elbowroom._core.pressure import parkability
from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.events import Kind, Place, Request

GRACE_SECONDS = 2.0  # for caches to be emptied
KIN_SECONDS = 30.0
RESTART_SECONDS = 30.0  # a supervisor that has not ended its job by then is stopped

Waiter = tuple[Process, Request]


def releasable(state: State, waiter: Process, gpu: Gpu, stalled: Container[Process] = ()) -> int:
    """What other processes could give back to the waiter. A service gives only to its own."""
    holders = [
        other
        for other in state.processes.values()
        if other is not waiter
        and other not in stalled
        and (other.held(gpu.uuid) or gpu.uuid in other.estimated)
        and (other.reading.job == waiter.reading.job or not state.is_service(other))
        and not dependencies.holds_for_good(state, other, waiter)
    ]
    counted = sum(other.held(gpu.uuid) for other in holders)
    doubtful = 0
    if any(gpu.uuid in other.estimated or not other.reading.steady for other in holders):
        # Too low a figure would fail a call for good, so whatever we cannot place may be theirs.
        ours = sum(process.held(gpu.uuid) for process in state.processes.values())
        doubtful = gpu.reading.used_bytes - gpu.gone_bytes - ours - gpu.display_bytes
    if gpu.releasable_bytes > 0:  # if an outsider grew as a context was made, a part was put down to that
        guessed = (each for each in state.processes.values() if gpu.uuid in each.estimated)
        counted += sum(each.implicit.get(gpu.uuid, 0) for each in guessed if each not in holders)
    never = dependencies.foreign_bytes_awaiting(gpu, waiter.reading.job)
    return counted + max(gpu.releasable_bytes - never, doubtful - never, 0)


def _stalls(state: State, waiter: Waiter, other: Process) -> bool:
    """Whether `other` cannot go on while this call waits."""
    process, request = waiter
    if other is process or dependencies.surely_awaits(state, other, process):
        return True
    job = state.running.get(process.reading.job)
    if other.reading.job == process.reading.job and (
        (process.reading.linked and other.reading.linked) or (job is not None and len(job.gpus) > 1)
    ):
        return True
    # A parent or child that has done nothing for a long time is most likely waiting for the waiter.
    is_kin = other.reading.pid in process.reading.ancestors or process.reading.pid in other.reading.ancestors
    return is_kin and state.now - max(other.worked_at, request.since) > KIN_SECONDS


def stalled(state: State, waiters: list[Waiter], idle: Iterable[Process] = ()) -> set[Process]:
    """Those that will give nothing back while these calls wait."""
    found = {
        other for other in state.processes.values() for waiter in waiters if _stalls(state, waiter, other)
    }
    return {other for other in found.union(idle) if not other.is_moving and not is_restarting(state, other)}


def is_restarting(state: State, process: Process) -> bool:
    job = state.running.get(process.reading.job)
    return job is not None and state.now - job.restart_asked_at < RESTART_SECONDS


def stuck(state: State, waiters: list[Waiter], idle: Iterable[Process] = ()) -> list[Waiter]:
    """Those that would still wait after everything that can end had ended."""
    waiters = [waiter for waiter in waiters if not is_restarting(state, waiter[0])]
    while True:
        held_up = stalled(state, waiters, idle)
        left = []
        for process, request in waiters:
            gpu = state.gpus[request.gpu]
            to_come = releasable(state, process, gpu, held_up)
            if not to_come or request.bytes > gpu.reading.free_bytes + to_come:
                left.append((process, request))
        if len(left) == len(waiters):
            return left
        waiters = left


def victim(state: State, waiters: list[Waiter]) -> Waiter | None:
    # A parked process holds nothing, so its failure would help nobody.
    caught = [
        (process, request)
        for process, request in stuck(state, waiters)
        if request.kind == Kind.FAILED and process.reading.place == Place.RESIDENT
    ]
    picture = [(process.reading.key, request.since, process.held(request.gpu)) for process, request in caught]
    if not caught or state.deadlock is None or state.deadlock[0] != picture:
        state.deadlock = (picture, state.now) if caught else None
        return None
    # Another thread that is still at work may yet free something.
    at_work = any(state.now - process.worked_at < GRACE_SECONDS for process, _ in caught)
    if state.now - state.deadlock[1] < (KIN_SECONDS if at_work else GRACE_SECONDS):
        return None
    state.deadlock = None

    def rank(waiter: Waiter) -> tuple[bool, bool, int, float]:
        """The youngest, but not one whose failure would help nobody."""
        process, request = waiter
        rest = [other for other in caught if other[0] is not process]
        return (
            len(stuck(state, rest)) < len(rest),
            process.held(request.gpu) > 0,
            process.reading.job,
            process.seen_at,
        )

    # To fail one that could be parked would free no more than parking it does.
    tied = [each for each in caught if parkability.obstacle(state, each[0]) and each[0].held(each[1].gpu)]
    youngest_first = sorted(tied or caught, key=rank, reverse=True)
    oldest = min(process.reading.job for process, _ in caught)
    # The oldest job goes on, even if that takes several failures.
    younger = [waiter for waiter in youngest_first if waiter[0].reading.job != oldest and rank(waiter)[1]]
    return (younger or youngest_first)[0]
