"""Tasks, and the data that they use."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from elbowroom._executor.policy.oom_policy import Rung

if TYPE_CHECKING:
    from elbowroom._executor.policy.device_budget import Lane
    from elbowroom._executor.policy.footprints import Footprint

NEVER = math.inf
# A task is "waiting" for earlier ones that use its data, and "staging" when it has its memory and data is
# being moved for it. Not an Enum: in Python 3.11, looking up its members would be a tenth of a task's cost.
Phase = Literal["waiting", "ready", "staging", "staged", "running", "done"]


class Mode(Enum):
    READ = auto()
    WRITE = auto()
    CREATE = auto()  # it makes the first version
    CONTRIBUTE = auto()  # the same, of a reduction's scratch, which a failure merely leaves empty


class Failure(NamedTuple):
    name: str
    error: BaseException
    mode: Mode = Mode.WRITE  # in which the task used the data that it spoilt


class Answer(Enum):
    GO = auto()
    CLEAR = auto()  # go, once idle workers, idle handles and the program's own caches have left the device
    REFUSE = auto()


class Record:
    """What the scheduler knows of one handle."""

    def __init__(self, size_bytes: int, home: Lane | None = None, layout: Any = None) -> None:
        self.size_bytes, self.home, self.layout = size_bytes, home, layout
        self.version: Version | None = None
        self.failure: Failure | None = None
        self.omission: Failure | None = None  # of the first reducer whose part it lacks
        self.is_freed = False
        self.writer: Task | None = None
        self.readers: set[Task] = set()  # since the writer
        self.users: OrderedDict[Task, None] = OrderedDict()
        self.next_use: float = NEVER


@dataclass(eq=False, slots=True)
class Version:
    """A handle's contents at one time. They never change: a writer works on a copy, which becomes the next.

    So any copy of a version is clean, and whoever has a reference to one can read it without a lock.
    """

    record: Record
    arrays: dict[Lane, Any] = field(default_factory=dict)
    stored: Any = None  # its copy off the device
    ready: Any = None  # an event, while `put` is still filling it
    turn: Any = None  # a lock for those who move it
    is_dead: bool = False
    is_corrupt: bool = False  # a reader has changed it after all


@dataclass(eq=False, slots=True)
class Use:
    record: Record
    mode: Mode
    identity: Any = None
    pinned: Version | None = None
    array: Any = None  # the one that it writes
    view: Any = None  # what the task is given, while it runs


@dataclass(eq=False, repr=False, slots=True)
class Task:
    footprint: Footprint
    number: int = 0
    phase: Phase = "waiting"
    lane: Lane | None = None  # where it has been admitted
    place: Lane | None = None  # where it has to go
    uses: tuple[Use, ...] = ()
    before: Collection[Task] = ()
    after: tuple[Task, ...] | list[Task] = ()
    parent: Task | None = None
    awaited: Collection[Task] = ()

    declared_bytes: int | None = None
    floor_bytes: int = 0  # what a failed attempt was seen to use
    written_bytes: int = 0  # the arrays that it is given to write in
    reserved_bytes: int = 0
    allowed_bytes: int = 0  # the part of that which it may take without asking
    may_retry: bool = False
    is_merge: bool = False
    is_careful: bool = False  # it may grow unseen, and a wrong guess at its size could not be put right
    is_patient: bool = False  # a map's: its consumer may yet free earlier results
    is_urgent: bool = False  # a running task waits for it
    is_forced: bool = False
    is_void: bool = False  # it passes through the queue, and does not run
    cause: Failure | None = None

    rung: Rung = Rung.FIRST
    crowd_limit: int = 0  # the most tasks that may be admitted with it, itself included; 0 for any number
    crowd: int = 0  # how many there were when it began
    start_count: int = 0
    is_behind: bool = False  # a worker has it, and may be waiting for its caller's stream
    is_inside: bool = False  # its function, or the wait for its stream
    seconds: float = 0.0  # that its last attempt took
    awaits_room: tuple[Version, ...] = ()
    # The lane's count of releases when a failed allocation was last tried again, cleared for, or refused.
    tried_at: int = -1
    cleared_at: int = -1
    refused_at: int = -1


@dataclass(eq=False, slots=True)
class Wait:
    """An allocation of a running task that has failed, or that would take it beyond what it is allowed."""

    task: Task
    held_bytes: int
    size_bytes: int
    has_failed: bool
