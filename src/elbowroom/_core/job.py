"""A job as the core sees it, with a type for each status."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from elbowroom._core.rank import Rank, rank
from elbowroom._model.reasons import Reason
from elbowroom._model.spec import Spec
from elbowroom._model.states import LiveState

NEVER = -math.inf

ObstacleKind = Literal[
    "gone", "limit", "user", "taken", "service", "blocked", "memory", "older", "ram", "cpu"
]
WaitKind = Literal[ObstacleKind, "first use", "restore", "unpark", "refused"]


@dataclass(frozen=True)
class Obstacle:
    """What keeps a queued job from starting."""

    kind: ObstacleKind | None  # None if the job was not tried against the machine at all
    reason: Reason
    lacks: Mapping[str, int] = field(default_factory=dict)  # bytes by GPU; its total, if it has to be empty
    is_permanent: bool = False


@dataclass(frozen=True)
class Active:
    """A running job waits for nothing from Elbowroom."""

    reason: Reason | None = None  # if it is stopped, or has a parked process


@dataclass(frozen=True)
class Held:
    """A running job may not make its first use of a GPU yet."""

    reason: Reason
    lacks: Mapping[str, int] = field(default_factory=dict)  # bytes by GPU
    is_brief: bool = False  # it waits only until the sizes of those before it are known


@dataclass(frozen=True)
class Blocked:
    """A running job has a failed call or a restore that waits for memory."""

    reason: Reason


@dataclass
class Workers:
    """What a job's own processes have shown of their size, by which its further ones get a context."""

    peak_bytes: int = 0  # of the largest
    grew_at: float = NEVER
    has_ended: bool = False  # one of them has
    turnover_at: float = NEVER  # when one last got a context, or ended


@dataclass(eq=False)
class BaseJob:
    """What a job has both in the queue and once it runs."""

    id: int
    spec: Spec
    since: float  # when it was queued or, once running, started
    overtaken: int = 0  # by how many jobs, while it was queued or parked
    partners: set[int] = field(default_factory=set)  # jobs that it has ever awaited, or been awaited by
    notified_at: dict[str, float] = field(default_factory=dict)  # by topic
    waits_for: WaitKind | None = None
    waited_for: WaitKind | None = None  # at the previous observation

    @property
    def rank(self) -> Rank:
        return rank(self.id, self.spec.priority, urgent=self.spec.urgent)


@dataclass(eq=False)
class QueuedJob(BaseJob):
    obstacle: Obstacle | None = None  # None until the next observation
    reserved_gpus: tuple[str, ...] = ()  # on which no job may start that would delay this one

    @property
    def state(self) -> LiveState:
        return "queued"

    @property
    def reason(self) -> Reason | None:
        return self.obstacle.reason if self.obstacle else None

    @property
    def lacks(self) -> Mapping[str, int]:
        return self.obstacle.lacks if self.obstacle else {}


@dataclass(eq=False)
class RunningJob(BaseJob):
    gpus: tuple[str, ...] = ()
    status: Active | Held | Blocked = Active()
    is_prestarted: bool = False  # it was started before there was room, to be ready when there is
    failure: Reason | None = None  # why we failed one of its calls
    restart_asked_at: float = NEVER
    all_shimmed_at: float = NEVER  # when none of its processes was last seen on a GPU without the shim
    is_told_of_bypass: bool = False

    is_parked: bool = False  # every process that has used a GPU is; it may be held or blocked as well
    is_paused: bool = False  # by `park`, which holds its new processes too
    has_moved: bool = False  # it has had host RAM for its GPU memory
    is_unparkable: bool = False  # it has had a process that could not be parked, or much that could not move
    park_failure: Reason | None = None  # why `park` came to nothing
    gives_way_to: tuple[int, ...] = ()  # the running jobs for which its memory has left the GPU
    is_interactive: bool = False  # it is a service, or has a notebook kernel
    is_resting: bool = False  # it is, and all of its processes are idle or parked
    is_fixture: bool = False  # it is a service that cannot be parked, so its memory never comes free

    awaits: set[int] = field(default_factory=set)  # waiting jobs without which it most likely cannot go on
    surely_awaits: set[int] = field(default_factory=set)  # those that are sure enough to fail a call for

    uses_gpu: bool = False  # it has asked for a context
    arrived_at: float | None = None  # when it first asked
    entered_at: float | None = None  # when it was first let onto a GPU
    grew_at: float = NEVER
    grown_to_bytes: int = 0
    steady_seconds: float = 0.0  # of GPU work since then, while it could be parked
    worked_at: float = NEVER
    allocated: bool = False  # more than a context
    held: dict[str, int] = field(default_factory=dict)  # by GPU; nested jobs count in their ancestors too
    occupies: set[str] = field(default_factory=set)  # GPUs on which it has more than parking leaves behind
    overflow: dict[str, int] = field(
        default_factory=dict
    )  # mapped from host RAM, by the GPU it stands in for
    swapped_bytes: int = 0  # in host RAM while it is parked; nested jobs count here too
    peak_bytes: int = 0  # on any one GPU, with what is swapped or has overflowed
    seconds_at: dict[int, float] = field(default_factory=dict)  # time spent at each size, rounded up
    wanted_bytes: int = 0  # what it would have held, had we not failed a request

    workers: Workers = field(default_factory=Workers)

    ram_bytes: int = 0  # without its GPU memory that is in host RAM
    ram_peak_bytes: int = 0
    ram_grew_at: float = NEVER
    cores: float = 0.0

    @property
    def reason(self) -> Reason | None:
        return self.status.reason

    @property
    def lacks(self) -> Mapping[str, int]:
        return self.status.lacks if isinstance(self.status, Held) else {}

    @property
    def state(self) -> LiveState:
        return "parked" if self.is_parked else "blocked" if self.is_blocked else "running"

    @property
    def is_waiting(self) -> bool:
        return not isinstance(self.status, Active)

    @property
    def is_held(self) -> bool:
        return isinstance(self.status, Held)

    @property
    def is_blocked(self) -> bool:
        """Whether it waits, and not just briefly for others' sizes to be known."""
        return not self.status.is_brief if isinstance(self.status, Held) else self.is_waiting

    @property
    def is_computing(self) -> bool:
        return self.cores >= 0.5

    @property
    def overflow_bytes(self) -> int:
        return sum(self.overflow.values())

    def mapped(self, gpu: str) -> int:
        """Return what it holds of the GPU, and would hold but for its overflow."""
        return self.held.get(gpu, 0) + self.overflow.get(gpu, 0)


Job = QueuedJob | RunningJob
