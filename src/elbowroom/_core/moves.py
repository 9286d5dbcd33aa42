"""Follows each park, restore and promotion from its order to its outcome, and budgets their host RAM."""

from __future__ import annotations

from elbowroom._core import tuning
from elbowroom._core.state import Process, State
from elbowroom._model.actions import Park, Promote, Restore
from elbowroom._model.readings import OrderOutcome, ParkReason, ProcessReading, Residency

RAM_RESERVE = 0.05


def order(state: State, process: Process, action: Park | Restore | Promote, ram_bytes: int = 0) -> None:
    """Record an order that is being given, and the host RAM that it will take."""
    process.order, process.ordered_at, process.move_ram_bytes = action, state.now, ram_bytes
    book_ram(state, process, ram_bytes)


def book_ram(state: State, process: Process, ram_bytes: int) -> None:
    process.ram_due_bytes += ram_bytes
    state.spare_ram_bytes = max(0, state.spare_ram_bytes - ram_bytes)


def is_ram_booked(state: State) -> bool:
    """Return whether the spare host RAM is only an estimate, which is no ground for failing a call."""
    return any(each.ram_due_bytes for each in state.processes.values())


def spare_ram(state: State) -> int:
    """Return the host RAM that GPU memory may still take, once the moves under way have had theirs."""
    due = sum(process.ram_due_bytes for process in state.processes.values() if process.reading.alive)
    return max(0, state.host.available_bytes - due - int(state.host.total_bytes * RAM_RESERVE))


def is_parking(process: Process) -> bool:
    return isinstance(process.order, Park) or process.reading.residency == Residency.PARKING


def is_restoring(process: Process) -> bool:
    return isinstance(process.order, Restore) or process.reading.residency == Residency.RESTORING


def track(state: State, process: Process, reading: ProcessReading) -> None:
    """Take the process's new reading, and record any move that has ended since the last."""
    was_parking, was_restoring, before = is_parking(process), is_restoring(process), process.reading
    process.reading = reading
    if _in_host_ram(reading) < _in_host_ram(before):
        process.restored_at = state.now
    if not (process.is_resident or process.is_parked):
        process.is_away |= reading.residency == Residency.RESTORING
        if process.seen_at == state.now:  # an earlier governor ordered it, so its size is unknown
            process.ram_due_bytes = sum(each.movable_bytes for each in reading.holdings.values())
            process.move_ram_bytes = process.ram_due_bytes
        return
    if isinstance(process.order, Promote):
        process.promoted_at = state.now
        process.vain_promotions += reading.order_outcome != OrderOutcome.DONE
    if process.order and reading.order_outcome == OrderOutcome.DONE:
        _time_move(state, process)
    if process.is_parked:
        _track_parked(state, process, was_parking=was_parking, was_restoring=was_restoring)
    else:
        _track_resident(state, process, was_parking=was_parking)
    # What a call was granted may still be due, but nothing is for a move that has ended.
    process.ram_due_bytes, process.move_ram_bytes = max(0, process.ram_due_bytes - process.move_ram_bytes), 0
    process.order, process.is_away = None, process.is_parked
    if process.is_parked or not any(each.answered and each.has_failed for each in reading.requests):
        process.ram_due_bytes = 0


def _time_move(state: State, process: Process) -> None:
    turns, seconds = process.turns, state.now - process.ordered_at
    if isinstance(process.order, Park):
        turns.out_seconds = seconds + turns.out_seconds * process.is_away
    elif isinstance(process.order, Restore):
        turns.in_seconds = seconds


def _in_host_ram(reading: ProcessReading) -> int:
    moved_bytes = sum(usage.swapped_bytes + usage.overflow_bytes for usage in reading.holdings.values())
    return moved_bytes + reading.spare_copy_bytes


def _refuse(state: State, process: Process) -> None:
    process.refused_at, process.refusals = state.now, process.refusals + 1


def _track_parked(state: State, process: Process, *, was_parking: bool, was_restoring: bool) -> None:
    outcome = process.reading.order_outcome
    if was_restoring and outcome == OrderOutcome.NO_ROOM:
        is_in_a_row = state.now - process.missed_at < 2 * tuning.MISSED_SECONDS
        process.missed_at, process.misses, process.refusals = state.now, process.misses * is_in_a_row + 1, 0
        process.host_misses += isinstance(process.order, Restore) and process.order.overflow_bytes > 0
    elif was_restoring or (was_parking and outcome != OrderOutcome.DONE):
        _refuse(state, process)
    elif was_parking:
        process.refusals = 0
    if not process.is_away and process.seen_at < state.now:
        process.moved_at, process.parks = state.now, process.parks + 1


def _track_resident(state: State, process: Process, *, was_parking: bool) -> None:
    if process.is_away:
        process.moved_at = process.worked_at = state.now
        process.refusals = process.misses = process.host_misses = 0
        process.has_room = process.may_intrude = False
    elif was_parking:
        _refuse(state, process)
    elif process.refusals and any(each.since > process.refused_at for each in process.reading.requests):
        process.refusals = 0  # it has been continued
    if process.park_reason != ParkReason.MANUAL:
        process.park_reason = ParkReason.NONE
    process.turns.parked_for.clear()
