"""The outputs of the core's `step`, which the governor carries out. A `process` is a reading's key."""

from __future__ import annotations

from dataclasses import dataclass

from elbowroom._model.reasons import Reason
from elbowroom._model.spec import Footprint


@dataclass(frozen=True)
class Enqueued:
    """A job has joined the queue. Answer with a `HistoryLoaded` for it, before the next observation."""

    job: int


@dataclass(frozen=True)
class Start:
    job: int
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class GiveUp:
    """End a queued job as failed."""

    job: int
    reason: Reason


@dataclass(frozen=True)
class DependencyFailed:
    """Cancel a pending job, since a job or batch in its `after` did not succeed."""

    job: int
    awaited: int


@dataclass(frozen=True)
class Notify:
    job: int
    reason: Reason


@dataclass(frozen=True)
class Answer:
    """Let a waiting call go ahead, or have it fail as out of memory."""

    process: int
    slot: int
    question: int
    go: bool


@dataclass(frozen=True)
class Reclaim:
    """Have a process empty its caches."""

    process: int


@dataclass(frozen=True)
class Park:
    process: int


@dataclass(frozen=True)
class Restore:
    process: int


@dataclass(frozen=True)
class Restart:
    """Have a job's supervisor end it, so that it can run again."""

    job: int


@dataclass(frozen=True)
class Learn:
    """Store a run's footprint."""

    key: str
    footprint: Footprint


Action = (
    Enqueued
    | Start
    | GiveUp
    | DependencyFailed
    | Notify
    | Answer
    | Reclaim
    | Park
    | Restore
    | Restart
    | Learn
)
