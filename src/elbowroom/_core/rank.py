"""Who goes first. One rank orders the queue, the waiting calls, and the victims of parking and deadlocks."""

from __future__ import annotations

from typing import NamedTuple

FREE_OVERTAKES = 3  # after this many, later jobs start only where they cannot delay the one overtaken
LOOKAHEAD = 16  # jobs of one batch that may be overtaken; the rest wait their turn


class Rank(NamedTuple):
    """The lowest starts or is served first. The highest is parked or failed first."""

    negated_priority: int
    job: int


def rank(job: int, priority: int = 0) -> Rank:
    """Return a job's rank: by priority, then by age. --priority counts only until the job has started."""
    return Rank(-priority, job)
