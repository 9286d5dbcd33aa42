"""The order in which queued jobs are tried: by rank, except that a batch's long jobs go first in it."""

from __future__ import annotations

from operator import attrgetter
from statistics import median

from elbowroom._core.job import QueuedJob
from elbowroom._core.queue.pending import WINDOW
from elbowroom._core.state import State

LONG_FACTOR = 1.5  # of the batch's median time; times that differ less do so because of their neighbours


def of_queue(state: State) -> list[QueuedJob]:
    """Return the queued jobs. A batch's jobs change places only with each other, within one priority."""
    queue = sorted(state.queue.values(), key=attrgetter("rank"))
    places: dict[object, list[int]] = {}
    for place, job in enumerate(queue):
        if job.spec.batch is not None and job.spec.batch_jobs != 1:  # one at a time, no order is faster
            places.setdefault((job.spec.batch, job.rank.precedence), []).append(place)
    for own in places.values():
        for place, job in zip(own, _long_first(state, [queue[place] for place in own]), strict=True):
            queue[place] = job
    return queue


def _long_first(state: State, jobs: list[QueuedJob]) -> list[QueuedJob]:
    """Move the long jobs forward, lest one run alone at the end. None passes more than a window of jobs."""
    seconds = {job: last for job in jobs if (last := _last_seconds(state, job))}
    limit = LONG_FACTOR * median(seconds.values() or [0])
    long = {job: each for job, each in seconds.items() if each > limit and job.id - jobs[0].id < WINDOW}
    return sorted(jobs, key=lambda job: -long.get(job, 0))


def _last_seconds(state: State, job: QueuedJob) -> float:
    """Return how long the same command took when it last finished on a GPU, or 0 if it never has."""
    runs = reversed(state.history.get(job.spec.exact_key, ()))
    return next((run.gpu_seconds for run in runs if run.complete), 0.0)
