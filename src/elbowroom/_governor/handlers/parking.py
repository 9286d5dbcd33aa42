"""The governor's side of `park`, `unpark`, and the restores that come before a `shutdown`."""

from __future__ import annotations

from elbowroom._base.errors import UserError
from elbowroom._core import reasons
from elbowroom._core.state import NEVER, Job, State
from elbowroom._core.step import step
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._model.events import Motive, ParkAsked, Place, UnparkAsked
from elbowroom._protocol.wire import Message


def handle(jobs: Jobs, kind: str, number: int) -> Message:
    jobs.look()
    if kind == "whereabouts" and number not in jobs.state.running and (record := jobs.store.get(number)):
        # Only a lost restore, or a deadlock, sends a running job back to the queue.
        is_lost = record.state == "queued" or reasons.STRANDED.rstrip(".") in (record.reason or "")
        gone = {"parked": False, "in_motion": False, "unparkable": "it has ended", "stranded": is_lost}
        return {"title": f"job {number}", "reason": record.reason, **gone}
    job = _running(jobs, number)
    was_away = job.paused or any(
        process.reading.place != Place.RESIDENT for process in jobs.state.members(job)
    )
    had_lost_data = job.failure == reasons.STRANDED
    if kind != "whereabouts":
        step(jobs.state, ParkAsked(number) if kind == "park" else UnparkAsked(number))
        jobs.look()
    return _whereabouts(jobs.state, job) | {"was_away": was_away, "had_lost_data": had_lost_data}


def summon_all(jobs: Jobs) -> Message:
    jobs.look()
    paused = [reasons.title(job) for job in jobs.state.running.values() if job.paused]
    for number in jobs.state.running:
        step(jobs.state, UnparkAsked(number))
    jobs.look()
    return {"paused": paused, "jobs": [_whereabouts(jobs.state, job) for job in jobs.state.running.values()]}


def _running(jobs: Jobs, number: int) -> Job:
    if job := jobs.state.running.get(number):
        return job
    record = jobs.store.get(number)
    if record is None:
        raise UserError(f"there is no job {number}; `elbowroom status` lists them")
    if record.kind == "batch":
        raise UserError(f"{number} is a batch; name one of its jobs, which `elbowroom status` lists")
    if record.spec.remote and record.ended_at is None:
        raise UserError(
            f"job {number} belongs to a cluster; park it on its node, by the id that it has there"
        )
    raise UserError(f"job {number} is not running (its state is {record.state})")


def _whereabouts(state: State, job: Job) -> Message:
    members = state.members(job)
    parked = [process for process in members if process.reading.place == Place.PARKED]
    has_lost_data = job.failure == reasons.STRANDED
    has_died_of_it = has_lost_data and not members  # the job itself ends later
    return {
        "title": reasons.title(job),
        "reason": job.reason,
        "unparkable": job.unparkable,
        "parked": bool(parked) or job.paused,
        "stranded": has_died_of_it or any(process.reading.place == Place.STRANDED for process in members),
        "has_lost_data": has_lost_data,
        "in_motion": any(
            process.is_moving
            or (process in parked and process.fitted_at != NEVER)
            or (process.reading.place == Place.RESIDENT and process.motive == Motive.BY_HAND)
            for process in members
        ),
    }
