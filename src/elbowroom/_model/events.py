"""The inputs of the core's `step`. Times are seconds on one monotonic clock."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from elbowroom._model.readings import Dependency, GpuReading, HostReading, ProcessReading
from elbowroom._model.spec import Footprint, Spec
from elbowroom._model.states import EndState

History = Mapping[str, tuple[Footprint, ...]]  # past runs by key, oldest first


@dataclass(frozen=True)
class Observed:
    now: float
    gpus: tuple[GpuReading, ...]
    processes: tuple[ProcessReading, ...]
    host: HostReading
    stopped: frozenset[int] = frozenset()  # jobs whose commands are stopped, as by Ctrl-Z
    foreign_needs: Mapping[tuple[int, str], int] = field(default_factory=dict)  # by pid and GPU
    dependencies: frozenset[Dependency] = frozenset()


@dataclass(frozen=True)
class Submitted:
    """A job enters the pending queue. The jobs of a batch come in the order of their stages."""

    now: float
    job: int
    spec: Spec
    awaited: Mapping[int, str] = field(default_factory=dict)  # "job" or "batch", for each live one in `after`


@dataclass(frozen=True)
class RefillAsked:
    """Pending jobs are to move into the queue, as far as their turn has come."""

    with_detached: bool = True  # false while their supervisors cannot be started


@dataclass(frozen=True)
class HistoryLoaded:
    history: History


@dataclass(frozen=True)
class Adopted:
    """A job is already running: an earlier governor started it, or it is a standalone process."""

    now: float
    job: int
    spec: Spec
    gpus: tuple[str, ...]
    peak_bytes: int = 0


@dataclass(frozen=True)
class LaunchFailed:
    """A detached job was started, but its supervisor could not run it. It is pending again."""

    now: float
    job: int


@dataclass(frozen=True)
class Restarted:
    """A job's attempt is over, and it is queued again for the same GPUs."""

    now: float
    job: int
    alone: bool = True  # after a `Restart`; false for a retry


@dataclass(frozen=True)
class Ended:
    """A job or a batch has ended, whether or not it had started."""

    now: float
    job: int
    outcome: EndState
    ram_bytes: int = 0  # the kernel's figure for its largest process, which no sample can miss
    watched: bool = True  # false if it ended with no governor to see its peak


@dataclass(frozen=True)
class ParkAsked:
    """The user ran `park`. `step` raises a UserError if the job cannot be parked."""

    job: int


@dataclass(frozen=True)
class UnparkAsked:
    job: int


@dataclass(frozen=True)
class CapacityOffered:
    """A command has this ELBOWROOM_CAPACITY. It is taken only while no job is queued or running."""

    capacity_bytes: int | None


@dataclass(frozen=True)
class GpusLent:
    """Ray has lent more GPUs, which a queued job may now be given too."""

    job: int
    gpus: Collection[str]


Event = (
    Observed
    | Submitted
    | RefillAsked
    | HistoryLoaded
    | Adopted
    | LaunchFailed
    | Restarted
    | Ended
    | ParkAsked
    | UnparkAsked
    | CapacityOffered
    | GpusLent
)
