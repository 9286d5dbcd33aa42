"""Asks processes for the memory that they cache but do not use."""

from __future__ import annotations

from elbowroom._core.pressure.deadlock import Waiter
from elbowroom._core.state import BUSY_SECONDS, NEVER, Gpu, Process, State
from elbowroom._model.events import Action, Place, Reclaim

RECLAIM_SECONDS = 2.0
REGROW_SECONDS = 1.5


def kept_for_regrowth(state: State, process: Process, gpu: Gpu) -> int:
    """What a busy process gave up may be its working set. It has a moment in which to take that back.

    If a waiter took it, each would hold part of what the other needs.
    """
    holding, before = process.reading.holdings.get(gpu.uuid), process.before_reclaim.get(gpu.uuid)
    if not holding or not before or process.is_away or state.now > process.may_regrow_until:
        return 0
    if process.reading.reclaiming:
        return max(0, before.bytes - holding.bytes) if process.reading.steady else before.bytes
    regrown = holding.bytes - holding.reclaimed_down_to_bytes
    return 0 if regrown < 0 else max(0, holding.reclaimed_bytes - regrown)  # below 0, it is letting go


def ask(state: State, waiting: list[Waiter]) -> list[Action]:
    """Idle processes give up caches for anyone; busy ones only for a blocked call, and ever less often."""
    wanted = {uuid for job in (*state.running.values(), *state.queue.values()) for uuid in job.lacks}
    actions: list[Action] = []
    for process in state.processes.values():
        reading, quiet = process.reading, state.now - process.reclaim_asked_at
        if reading.reclaiming or reading.place != Place.RESIDENT or state.is_service(process):
            continue
        gpus = {uuid for uuid, holding in reading.holdings.items() if holding.bytes}
        began = [
            request.since for waiter, request in waiting if waiter is not process and request.gpu in gpus
        ]
        busy = state.now - process.worked_at < BUSY_SECONDS
        if not busy:
            due = (bool(began) or not wanted.isdisjoint(gpus)) and quiet >= RECLAIM_SECONDS
        else:
            due = any(quiet >= max(RECLAIM_SECONDS, process.reclaim_asked_at - since) for since in began)
        if due:
            process.reclaim_asked_at, process.before_reclaim = state.now, reading.holdings
            process.may_regrow_until = state.now + REGROW_SECONDS if busy else NEVER
            actions.append(Reclaim(reading.key))
    return actions
