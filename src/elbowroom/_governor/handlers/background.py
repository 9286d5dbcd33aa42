"""Answers a supervisor whose job's command has ended while its background processes go on."""

from __future__ import annotations

import time

from elbowroom._core.state import Job
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._model.events import Motive, Place
from elbowroom._protocol.wire import Message

_IN_BACKGROUND = "its command has ended, and its background processes have not"


def handle(jobs: Jobs, number: int, notice: str | None) -> Message:
    """Pass `notice` on to the job's batch, and return the fields of the supervisor's `GpuUse`."""
    jobs.look()
    if not (job := jobs.state.running.get(number)):
        return {}
    live = jobs.live[number]
    if notice:
        live.record.reason = _IN_BACKGROUND
        jobs.store.save(live.record)
        if live.batch:
            live.batch.send("tell", job=number, text=notice)
    return {
        "is_waiting": job.spec.service or _waits_for_gpu(jobs, job) or _waits_for_a_job(jobs, number),
        "idle_seconds": time.monotonic() - max(job.worked_at, job.grew_at, job.since),
        "has_used_gpu": job.peak_bytes > 0,
    }


def _waits_for_gpu(jobs: Jobs, job: Job) -> bool:
    """A process that was parked for being idle has a request as soon as it wants the GPU again."""
    return any(
        each.reading.requests or (each.reading.place != Place.RESIDENT and each.motive != Motive.IDLE)
        for each in jobs.state.members(job)
    )


def _waits_for_a_job(jobs: Jobs, number: int) -> bool:
    """Return whether one of its processes is an `elbowroom run`, `batch` or `wait` with a job under way."""
    specs = (live.record.spec for live in jobs.live.values())
    watchers = (peer for peers in jobs.watchers.values() for peer in peers)
    return any(spec.parent == number and not spec.service for spec in specs) or any(
        jobs.observer.trees.job_of(peer.pid) == number for peer in watchers
    )
