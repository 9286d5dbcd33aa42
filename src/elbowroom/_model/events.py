"""What the core is told, and what it answers. Times are seconds on one monotonic clock."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from typing import Literal

from elbowroom._model.reasons import Reason

Outcome = Literal["finished", "failed", "cancelled", "lost"]
Mode = Literal["shared", "exclusive", "prohibited", "mig"]


@dataclass(frozen=True)
class Spec:
    """A job as it was asked for."""

    command: str
    name: str
    directory: str = ""
    label: str | None = None
    exact_key: str = ""
    family_key: str = ""
    fingerprint: str = ""
    vram_bytes: int = 0
    vram_fraction: float = 0.0
    ram_bytes: int = 0
    num_gpus: int = 1
    allowed: tuple[str, ...] = ()  # the UUIDs that it may be given
    alone: bool = False
    share: bool = False
    service: bool = False
    sizes_itself: bool = False  # by free memory, as vLLM does
    max_wait: float | None = None
    idle_after: float | None = 300.0
    restartable: bool = False
    allow_duplicate: bool = False
    parent: int | None = None  # the job inside which it was started
    batch: int | None = None
    line: str | None = None  # its text in the batch's file
    batch_jobs: int | None = None
    batch_gpus: int | None = None
    stage: int = 0  # how many `wait` lines stand above it
    priority: int = 0
    after: tuple[int, ...] = ()
    ticket: str | None = None  # names its stored environment, if it is detached
    timeout: float | None = None
    debug: bool = False
    sanitize: bool = False
    remote: bool = False  # it runs on a node of a cluster, and this is only its record
    rerun_of: int | None = None  # the id of the first job that this one repeats, if `rerun` queued it
    # `command` with its secrets hidden; "" if it has none, and None if its submitter did not say.
    shown_command: str | None = None
    keep_seconds: float | None = None  # its submitter's ELBOWROOM_KEEP

    @property
    def declares_vram(self) -> bool:
        return bool(self.vram_bytes or self.vram_fraction)


@dataclass(frozen=True)
class Footprint:
    """The peaks of one run. Those of a run that did not finish are only lower bounds."""

    vram_bytes: int
    ram_bytes: int
    complete: bool
    usual_bytes: int | None = None  # what it held for most of its time; None unless it could be parked
    lead_seconds: float = 0.0  # from its start to its first use of the GPU,
    gpu_seconds: float = 0.0  # and from then to its end


@dataclass(frozen=True)
class Listed:
    """A process on a GPU, as NVML lists it. In a container, its pid may mean nothing here."""

    pid: int
    bytes: int | None
    display: bool = False
    user: str | None = None
    mine: bool = False
    job: int | None = None  # the job whose tree it is in


@dataclass(frozen=True)
class GpuReading:
    uuid: str
    index: int
    name: str
    total_bytes: int
    used_bytes: int  # by processes; the driver's own reserve is neither used nor free
    free_bytes: int
    mode: Mode = "shared"
    listed: tuple[Listed, ...] = ()
    busy_percent: int = 0  # its utilisation; 0 where NVML gives none
    has_display: bool = False  # a display server has memory on it, whether or not that is listed


class Kind(IntEnum):
    ASK = 1  # may I grow?
    FAILED = 2  # the driver said no
    REPORT = 3  # I have a new context: measure me
    RETURN = 4  # I am parked, and have a call to make
    URGENT = 5  # the same, and a signal's handler waits for that call


class Place(IntEnum):
    RESIDENT = 0
    LEAVING = 1
    PARKED = 2
    RETURNING = 3
    STRANDED = 4  # its restore failed, which is for good


class Tie(IntFlag):
    """What rules out parking."""

    NONE = 0
    UNSUPPORTED = 1
    MANAGED = 2
    SHARED = 4
    NCCL = 8
    TOOL = 16
    REFUSED = 32
    CAPTURE = 64


class Motive(IntEnum):
    """Why a process is parked, or is to be."""

    NONE = 0
    IDLE = 1
    DEADLOCK = 2
    PATIENCE = 3  # it was blocked for long
    BY_HAND = 4
    SUMMONED = 5  # it is to come back, although no call waits


@dataclass(frozen=True)
class Request:
    slot: int
    question: int
    kind: Kind
    gpu: str
    bytes: int  # 0 if the call has no size
    since: float
    alive_at: float
    answered: bool = False  # and the thread is acting on the answer
    where: str = ""


@dataclass(frozen=True)
class Holding:
    """A process's explicit allocations on one GPU."""

    bytes: int
    peak_bytes: int
    contexts: int = 1
    reclaimed_bytes: int = 0
    reclaimed_down_to_bytes: int = 0
    implicit_bytes: int = 0  # as a governor last noted it


@dataclass(frozen=True)
class ProcessReading:
    key: int
    pid: int
    job: int
    holdings: Mapping[str, Holding]
    requests: tuple[Request, ...] = ()
    alive: bool = True  # a dead one is read once more, for its peak
    steady: bool = True  # it allocated and freed nothing while NVML was read
    worked: bool = False
    ties: Tie = Tie.NONE
    place: Place = Place.RESIDENT  # an order that it may yet obey counts as begun
    motive: Motive = Motive.NONE  # as a governor last noted it
    reclaiming: bool = False
    is_ending: bool = False  # it is its job's command, and its interpreter is shutting down
    ancestors: frozenset[int] = frozenset()

    @property
    def linked(self) -> bool:
        return bool(self.ties & (Tie.SHARED | Tie.NCCL))


@dataclass(frozen=True)
class TreeUse:
    ram_bytes: int
    cores: float


@dataclass(frozen=True)
class HostReading:
    """Within the cgroup's limits."""

    total_bytes: int
    available_bytes: int
    cores: float
    busy_cores: float
    trees: Mapping[int, TreeUse] = field(default_factory=dict)


@dataclass(frozen=True)
class Dependency:
    """A job or a single process has a pipe to the awaited job, or has started it."""

    job: int | None  # None for a single process: a foreign one, or one of the awaited job's own
    awaited: int
    is_certain: bool  # the kernel shows it asleep on that pipe, or waiting for that child
    pid: int | None = None  # of the single process
    awaited_pid: int | None = None  # if both are of one job


@dataclass(frozen=True)
class Observed:
    now: float
    gpus: tuple[GpuReading, ...]
    processes: tuple[ProcessReading, ...]
    host: HostReading
    stopped: frozenset[int] = frozenset()  # jobs whose commands are, as by Ctrl-Z
    foreign_needs: Mapping[tuple[int, str], int] = field(default_factory=dict)  # by pid and GPU
    dependencies: frozenset[Dependency] = frozenset()


@dataclass(frozen=True)
class Submitted:
    job: int
    spec: Spec
    history: Mapping[str, tuple[Footprint, ...]] = field(default_factory=dict)  # by key, oldest first
    waited_seconds: float = 0.0  # in the lineup


@dataclass(frozen=True)
class Adopted:
    """A job that an earlier governor started."""

    job: int
    spec: Spec
    gpus: tuple[str, ...]
    peak_bytes: int = 0
    history: Mapping[str, tuple[Footprint, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Ended:
    job: int
    outcome: Outcome
    ram_bytes: int = 0  # the kernel's figure for its largest process, which no sample can miss
    watched: bool = True  # false if it ended with no governor to see its peak


@dataclass(frozen=True)
class ParkAsked:
    """It raises a UserError if the job cannot be parked."""

    job: int


@dataclass(frozen=True)
class UnparkAsked:
    job: int


Event = Observed | Submitted | Adopted | Ended | ParkAsked | UnparkAsked


@dataclass(frozen=True)
class Start:
    job: int
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class GiveUp:
    """End a queued job."""

    job: int
    reason: Reason


@dataclass(frozen=True)
class Tell:
    job: int
    reason: Reason


@dataclass(frozen=True)
class Answer:
    process: int
    slot: int
    question: int
    go: bool


@dataclass(frozen=True)
class Reclaim:
    process: int


@dataclass(frozen=True)
class Park:
    process: int


@dataclass(frozen=True)
class Restore:
    process: int


@dataclass(frozen=True)
class Restart:
    """Have its supervisor end the job, and queue it again to run alone."""

    job: int


@dataclass(frozen=True)
class Learn:
    key: str
    footprint: Footprint


Action = Start | GiveUp | Tell | Answer | Reclaim | Park | Restore | Restart | Learn
