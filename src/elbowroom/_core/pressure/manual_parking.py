"""Marks processes for `elbowroom park` and `unpark`. `preemption` and `restore` then move them."""

from __future__ import annotations

from elbowroom._base.errors import UserError
from elbowroom._core import moves, reasons
from elbowroom._core.job import RunningJob
from elbowroom._core.pressure import parkability
from elbowroom._core.state import Process, State
from elbowroom._model.readings import ParkReason
from elbowroom._model.reasons import Code, Reason


def park(state: State, job: RunningJob) -> None:
    """Mark the job's processes to be parked, or raise a UserError if one of them cannot be."""
    members = state.members(job)
    holders = [process for process in members if process.is_parked or process.gpus]
    for process in members:
        process.refusals = 0
        if process.is_resident and (why := parkability.obstacle(state, process)):
            raise UserError(f"{reasons.title(job)} cannot be parked: {why}")
    if sum(map(parkability.movable, holders)) > state.spare_ram_bytes:
        raise UserError(f"{reasons.title(job)} cannot be parked: {Reason(Code.TOO_LITTLE_RAM)}")
    job.park_failure, job.is_paused = None, True
    for process in holders:
        process.park_reason = ParkReason.MANUAL


def unpark(state: State, job: RunningJob) -> None:
    """Mark the job's parked processes to be restored, and cancel any park that has not begun."""
    for each in state.running.values():
        each.is_paused &= job not in state.lineage(each)
    for process in state.members(job):
        is_staying = not (process.is_away or moves.is_parking(process))
        process.park_reason = ParkReason.NONE if is_staying else ParkReason.RESTORE_REQUESTED


def is_due(process: Process) -> bool:
    """Return whether the user has asked to park the process, and more of that is still to begin."""
    if process.park_reason != ParkReason.MANUAL or process.is_moving:
        return False
    return process.is_resident or (parkability.movable(process) > 0 and not process.refusals)


def cancel_impossible(state: State) -> None:
    """Undo `park` for each job with a process that has become unparkable since."""
    for process in filter(is_due, state.processes.values()):
        job, why = state.running.get(process.reading.job), parkability.obstacle(state, process)
        if not why and parkability.movable(process) > state.spare_ram_bytes:
            why = Reason(Code.TOO_LITTLE_RAM)
        if job and why:
            for each in state.lineage(job):
                each.park_failure, each.is_paused = why, False
            unpark(state, job)
