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
    process: int | None = None  # the one whose waiting call it is about, so a kernel shows it in its cell


@dataclass(frozen=True)
class Answer:
    """Let a waiting call go ahead, or have it fail as out of memory."""

    process: int
    slot: int
    question: int
    go: bool
    may_overflow: bool = False  # what does not fit is mapped from host RAM
    falls_back: bool = False  # it does not go, but its process is to try its own remedies


@dataclass(frozen=True)
class Reclaim:
    """Have a process empty its caches."""

    process: int


@dataclass(frozen=True)
class Park:
    """Have a process swap out at least this much, or all that it can. It may be parked already."""

    process: int
    bytes: int


@dataclass(frozen=True)
class Restore:
    """Have a process swap everything in: `overflow_bytes` to mapped host RAM, and the rest to the GPU."""

    process: int
    overflow_bytes: int = 0


@dataclass(frozen=True)
class Promote:
    """Have a process move at most this much from mapped host RAM to the GPU."""

    process: int
    bytes: int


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
    | Promote
    | Restart
    | Learn
)
