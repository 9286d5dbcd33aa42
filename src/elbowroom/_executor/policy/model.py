"""The scheduler's state: tasks, the data that they use, and each device's budget."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from elbowroom._executor.policy.concurrency import Concurrency
from elbowroom._executor.policy.footprints import Footprint
from elbowroom._executor.policy.oom_policy import RetryLevel

NEVER = math.inf
_ROOMY_WORKERS = 4
# A task is "waiting" for earlier ones that use its data, and "staging" when it has its memory and data is
# being moved for it. Not an Enum: in Python 3.11, looking up its members would be a tenth of a task's cost.
Phase = Literal["waiting", "ready", "staging", "staged", "running", "done"]


class Mode(Enum):
    READ = auto()
    WRITE = auto()
    CREATE = auto()  # it makes the first version
    CONTRIBUTE = auto()  # it fills a reduction's buffer, which a failure merely leaves empty


class Failure(NamedTuple):
    name: str
    error: BaseException
    mode: Mode = Mode.WRITE  # in which the task used the data that it left invalid


class Answer(Enum):
    GO = auto()
    CLEAR = auto()  # go, once idle workers, idle handles and the program's own caches have left the device
    REFUSE = auto()


class HandleRecord:
    """What the scheduler knows of one handle."""

    def __init__(self, size_bytes: int, home: DeviceBudget | None = None, layout: Any = None) -> None:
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

    record: HandleRecord
    arrays: dict[DeviceBudget, Any] = field(default_factory=dict)
    stored: Any = None  # its copy off the device
    ready: Any = None  # an event, while `put` is still filling it
    lock: threading.Lock = field(default_factory=threading.Lock)  # held by the thread that copies it
    is_dead: bool = False
    is_corrupt: bool = False  # a reader has changed it after all


@dataclass(eq=False, slots=True)
class Use:
    record: HandleRecord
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
    budget: DeviceBudget | None = None  # where it has been admitted
    place: DeviceBudget | None = None  # where it has to go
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
    awaits_first_call: bool = False  # of its function, as a wrong guess at its size could not be put right
    is_mapped: bool = False  # it comes from `map`, whose caller may yet free earlier results
    is_urgent: bool = False  # a running task waits for it
    is_forced: bool = False  # it starts even if it does not fit, since its parent seems to wait for it
    is_skipped: bool = False  # it passes through the queue, and does not run
    cause: Failure | None = None

    retry_level: RetryLevel = RetryLevel.FIRST
    task_limit: int = 0  # the most tasks that may be admitted with it, itself included; 0 for any number
    concurrent_tasks: int = 0  # when it began, itself included
    start_count: int = 0
    awaits_caller: bool = False  # a worker has it, and may be waiting for its caller's stream
    is_executing: bool = False  # in its function, or waiting for its stream
    seconds: float = 0.0  # that its last attempt took
    was_called: bool = False  # in that attempt; Windows's clock is too coarse for `seconds` to tell
    awaits_room: tuple[Version, ...] = ()
    # The budget's count of releases when a failed allocation was last tried again, cleared for, or refused.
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


class Residency:
    """The versions that count against one device: from the decision to fetch each, until it is dropped."""

    def __init__(self) -> None:
        self.pins: dict[Version, int] = {}
        self.idle: dict[Version, None] = {}  # the longest unused first
        self.leaving: dict[Version, None] = {}  # they are being written back
        self.pinned_bytes = self.idle_bytes = self.leaving_bytes = 0

    @property
    def bytes(self) -> int:
        return self.pinned_bytes + self.idle_bytes + self.leaving_bytes

    def pin(self, version: Version) -> None:
        if version not in self.pins:
            self.forget(version)
            self.pinned_bytes += version.record.size_bytes
        self.pins[version] = self.pins.get(version, 0) + 1

    def unpin(self, version: Version) -> bool:
        """Remove one pin, and return whether it was the last. The version is then idle."""
        self.pins[version] -= 1
        if self.pins[version]:
            return False
        del self.pins[version]
        self.pinned_bytes -= version.record.size_bytes
        self.keep(version)
        return True

    def keep(self, version: Version) -> None:
        self.idle[version] = None
        self.idle_bytes += version.record.size_bytes

    def begin_write_back(self, version: Version) -> None:
        self.forget(version)
        self.leaving[version] = None
        self.leaving_bytes += version.record.size_bytes

    def forget(self, version: Version) -> None:
        if version in self.idle:
            del self.idle[version]
            self.idle_bytes -= version.record.size_bytes
        elif version in self.leaving:
            del self.leaving[version]
            self.leaving_bytes -= version.record.size_bytes

    def victims(self, wanted_bytes: int) -> list[Version]:
        """Choose versions to evict: the last needed, then those that need no copy, then the longest idle."""
        chosen = []
        for version in sorted(self.idle, key=lambda each: (-each.record.next_use, each.stored is None)):
            if wanted_bytes <= 0:
                break
            chosen.append(version)
            wanted_bytes -= version.record.size_bytes
        return chosen


class DeviceBudget:
    """One device's memory, queue and workers. `accounting` and `worker_budget` do the arithmetic."""

    def __init__(
        self, index: int, limit_bytes: int, most_workers: int, has_costly_workers: bool = False
    ) -> None:
        self.index, self.has_costly_workers = index, has_costly_workers
        self.limit_bytes = self.capacity_bytes = limit_bytes
        self.expected_bytes = 0  # the best estimate of the capacity, before the margin
        self.reserved_bytes = self.result_bytes = 0
        self.data = Residency()
        self.homed_bytes = 0  # of the handles whose tasks come here
        self.first_cached_bytes: int | None = None  # the program's own caches, which no budget covers

        self.ready: deque[Task] = deque()
        self.admitted: dict[Task, None] = {}
        self.staged: deque[Task] = deque()
        self.ahead = 0  # admitted, and not yet running
        self.task_limits: dict[Task, int] = {}

        self.waits: dict[Task, Wait] = {}
        self.releases = 0  # how often a task or a result has given memory back
        self.retried_at = -1  # `releases`, while a failed allocation is being tried again
        self.grew_at = 0.0  # when its largest task last grew
        self.active_at = 0.0  # when a task last began or ended, or its workers were last seen to use the CPU

        self.concurrency = Concurrency(most_workers)
        self.workers = self.busy = self.blocked = self.starts = 0
        self.worker_cost_bytes, self.is_cost_known = 0, False
        self.unspent_bytes = 0  # the part of their cost that the workers are seen not to have taken
        self.outside_pools_bytes = 0.0  # the libraries' own memory, with only the first worker
        self.outside_share = 1.0
        self.is_warming = False  # no other worker is added until it is seen what this one costs
        self.is_yielding = False  # another process is waiting for this GPU
        self.evictions = 0

    @property
    def worker_bytes(self) -> int:
        """What the workers cost. The first is not counted, since without it nothing would run at all."""
        return max(0, self.workers - 1) * self.worker_cost_bytes - self.unspent_bytes

    @property
    def is_tight(self) -> bool:
        return self.room_bytes < _ROOMY_WORKERS * self.worker_cost_bytes

    @property
    def awaits_a_caller(self) -> bool:
        """Whether a worker waits for a submitter's stream. A new one would too, and slow that thread."""
        return any(task.awaits_caller for task in self.admitted)

    @property
    def ceiling_bytes(self) -> int:
        """What a task could have once the others had ended."""
        return self.capacity_bytes - self.result_bytes - self.worker_bytes

    @property
    def room_bytes(self) -> int:
        """What a task could have now, if idle data left."""
        return self.ceiling_bytes - self.reserved_bytes - self.data.pinned_bytes

    def must_clear_for(self, task: Task) -> bool:
        """Return whether the task is to run alone while a worker is still busy, if only in a callback."""
        return task.task_limit == 1 and self.busy > self.blocked
