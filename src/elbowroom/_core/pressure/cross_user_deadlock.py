"""Deadlocks between the jobs of different governors.

Each governor shows the others what its long waiters ask for, so all of them find the same knot. Parking
unties most. If it has not, the highest pid in the knot gives way, which needs no agreement.
"""

from __future__ import annotations

from elbowroom._core import reasons
from elbowroom._core.pressure import deadlock, fail_request
from elbowroom._core.pressure.deadlock import Waiter
from elbowroom._core.state import Gpu, State
from elbowroom._model.events import Action, Kind, Place

SHOWN_SECONDS = 30.0
LASTING_SECONDS = 60.0  # by then, one that could be parked has been


def resolve(state: State, waiting: list[Waiter]) -> list[Action]:
    long = [
        (process, request)
        for process, request in waiting
        if request.kind == Kind.FAILED and process.reading.place == Place.RESIDENT
        if state.now - request.since >= SHOWN_SECONDS and not deadlock.is_restarting(state, process)
    ]
    state.shown_needs = {(process.reading.pid, request.gpu): request.bytes for process, request in long}
    actions: list[Action] = []
    before, state.standoffs = state.standoffs, {}
    for gpu in state.gpus.values() if state.foreign_needs else ():
        ours = {each[0].reading.pid: each for each in long if each[1].gpu == gpu.uuid}
        knot = _knot(state, gpu, ours) if ours else frozenset()
        if not knot - ours.keys() or max(knot) not in ours:
            continue
        since = state.standoffs[gpu.uuid, knot] = before.get((gpu.uuid, knot), state.now)
        if state.now - since >= LASTING_SECONDS:
            del state.standoffs[gpu.uuid, knot]
            victim = ours[max(knot)]
            fail_request.sacrifice(state, *victim, actions, reasons.cross_user_deadlock(state, *victim))
    return actions


def _knot(state: State, gpu: Gpu, ours: dict[int, Waiter]) -> frozenset[int]:
    """The pids of the holders that would still wait after everything that can end had ended."""
    waiters = {pid: (request.bytes, process.held(gpu.uuid)) for pid, (process, request) in ours.items()}
    for pid, foreign in gpu.foreign.items():
        if (pid, gpu.uuid) in state.foreign_needs:
            waiters[pid] = state.foreign_needs[pid, gpu.uuid], foreign.bytes
    processes = [process for process, _ in ours.values()]
    room = gpu.reading.free_bytes + deadlock.releasable(state, processes[0], gpu, processes)
    room -= sum(held for pid, (_, held) in waiters.items() if pid not in ours)
    for pid, (need, held) in sorted(waiters.items(), key=lambda item: item[1]):
        # A call with no size has failed with what is free now, so it needs more than that.
        if room >= need if need else room > gpu.reading.free_bytes:
            room += held
            del waiters[pid]
    return frozenset(pid for pid, (_, held) in waiters.items() if held)
