"""The core's picture of the machine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from elbowroom._base.sizes import GIB as GIB
from elbowroom._base.sizes import MIB as MIB
from elbowroom._model.events import (
    Dependency,
    Footprint,
    GpuReading,
    Holding,
    HostReading,
    Listed,
    Motive,
    Place,
    ProcessReading,
    Spec,
)
from elbowroom._model.reasons import Code, Reason

NEVER = -math.inf

BUSY_SECONDS = 3.0  # GPU work this recent means that more is coming


@dataclass(eq=False)
class Job:
    id: int
    spec: Spec
    since: float  # when it was queued or, once running, started
    running: bool = False
    gpus: tuple[str, ...] = ()
    reason: Reason | None = None  # why it is queued or blocked
    blocked: bool = False
    waits_for: str = ""  # the kind of obstacle,
    waited_for: str = ""  # and what it was one step ago
    told_at: dict[str, float] = field(default_factory=dict)  # by kind
    failure: Reason | None = None  # why we failed one of its calls
    had_company: bool = False
    # By GPU, to start or enter; its total, for all of it.
    lacks: dict[str, int] = field(default_factory=dict)
    restart_asked_at: float = NEVER

    away: bool = False  # every process that has used a GPU is parked
    paused: bool = False  # by `park`: its new processes are held too
    was_parked: bool = False
    tied: bool = False  # it has had a process that could not be parked
    unparkable: Reason | None = None  # why `park` came to nothing

    # Waiting jobs without which it cannot go on: most likely, and surely enough to fail a call.
    awaits: set[int] = field(default_factory=set)
    surely_awaits: set[int] = field(default_factory=set)
    partners: set[int] = field(default_factory=set)  # jobs that it has ever awaited, or been awaited by

    overtaken: int = 0
    reserved: tuple[str, ...] = ()  # GPUs that are being cleared for it

    uses_gpu: bool = False  # it has asked for a context
    early: bool = False  # started before there was room, to be ready when there is
    at_gate: bool = False
    arrived_at: float | None = None  # when it first asked for a GPU
    entered_at: float | None = None  # when it was first let onto a GPU
    grew_at: float = NEVER
    grown_to_bytes: int = 0
    worked_at: float = NEVER
    allocated: bool = False  # more than a context
    held: dict[str, int] = field(default_factory=dict)  # by GPU; nested jobs count in their ancestors too
    peak_bytes: int = 0  # on any one GPU
    seconds_at: dict[int, float] = field(default_factory=dict)  # by how much it held, rounded up
    wanted_bytes: int = 0  # what it would have held, had we not failed a request

    ram_bytes: int = 0
    ram_peak_bytes: int = 0
    ram_grew_at: float = NEVER
    cores: float = 0.0

    @property
    def rank(self) -> tuple[int, int]:
        """The lowest goes first."""
        return -self.spec.priority, self.id

    @property
    def failure_code(self) -> str | None:  # TRANSITIONAL
        codes = {Code.BESIDE_UNLISTED: "unlisted", Code.HOLDER_WAITS: "dependency"}
        return codes.get(self.failure.code) if self.failure else None

    @property
    def has_lost_data(self) -> bool:
        return self.failure is not None and self.failure.code is Code.RESTORE_FAILED

    @property
    def is_computing(self) -> bool:
        return self.cores >= 0.5

    def wants_whole(self, gpu: Gpu) -> bool:
        # A rank that waits for memory would trip NCCL's timeout, so a job with several GPUs has them alone.
        return self.spec.alone or self.spec.num_gpus > 1 or gpu.reading.mode == "exclusive"

    @property
    def state(self) -> str:
        if not self.running:
            return "queued"
        return "parked" if self.away else "blocked" if self.blocked else "running"


@dataclass(eq=False)
class Process:
    """A process of one of our jobs that uses a GPU."""

    reading: ProcessReading
    seen_at: float
    has_shim: bool = True
    implicit: dict[str, int] = field(default_factory=dict)  # contexts, modules, padding; by GPU
    estimated: set[str] = field(default_factory=set)  # GPUs on which NVML gives no figure for it
    nvml_pid: int | None = None
    worked_at: float = NEVER
    ending_since: float = NEVER
    reclaim_asked_at: float = NEVER
    may_regrow_until: float = NEVER
    before_reclaim: Mapping[str, Holding] = field(default_factory=dict)

    # The pids of its own job's waiting processes without which it cannot go on; as for a job.
    awaits: set[int] = field(default_factory=set)
    surely_awaits: set[int] = field(default_factory=set)

    motive: Motive = Motive.NONE
    ordered: bool = False  # to park, since the last observation
    moved_at: float = NEVER
    signalled_at: float = NEVER  # since when a handler has waited for its return
    fitted_at: float = NEVER  # since when there has been room for its return
    parks: int = 0
    doubtful_bytes: int = 0  # what else it may have held as it left, where NVML gives no figure for it
    refusals: int = 0  # orders in a row that came to nothing
    refused_at: float = NEVER

    @property
    def is_away(self) -> bool:
        return self.reading.place in (Place.PARKED, Place.STRANDED)

    @property
    def is_moving(self) -> bool:
        return self.reading.place in (Place.LEAVING, Place.RETURNING)

    def held(self, gpu: str) -> int:
        if self.is_away:
            return 0
        holding = self.reading.holdings.get(gpu)
        return (holding.bytes if holding else 0) + self.implicit.get(gpu, 0)


@dataclass
class Foreign:
    listed: Listed
    seen_at: float
    peak_bytes: int = 0
    peak_at: float = NEVER
    grew_at: float = NEVER  # beyond its peak
    surely_awaits: set[int] = field(default_factory=set)  # jobs without which it cannot go on

    @property
    def bytes(self) -> int:
        return self.listed.bytes or 0


@dataclass
class Gpu:
    reading: GpuReading
    size_bytes: int = 0  # what processes can have in all
    gone_bytes: int = 0  # beyond a set capacity
    foreign: dict[int, Foreign] = field(default_factory=dict)
    leaving: set[int] = field(default_factory=set)  # NVML pids of our processes that have just ended
    unlisted_bytes: int = 0  # used, but by no process that we can see
    hidden_bytes: int = 0  # the part of that which is surely not ours
    permanent_bytes: int = 0  # the part of it that is taken for a display's, and is not waited for
    outsiders_idle_seconds: float = 0.0  # for how long foreign and unseen processes have done nothing,
    outsiders_idle_bytes: int = 0  # and what they held when that began
    sampled_at: float = NEVER
    departure_at: float = NEVER
    releasable_bytes: int = 0  # what foreign, unseen and dying processes could give back
    free_bytes: int = 0  # within a set capacity
    needed_at: float = NEVER  # when anyone last held any of it, or was queued
    blocked: bool = False  # an allocation or a return is waiting: nothing starts, and growing needs leave

    @property
    def uuid(self) -> str:
        return self.reading.uuid

    @property
    def total_bytes(self) -> int:
        return self.size_bytes if self.gone_bytes else self.reading.total_bytes

    @property
    def noise_bytes(self) -> int:
        """As much unlisted memory as the driver itself may use."""
        return (self.size_bytes + self.gone_bytes) // 64

    @property
    def foreign_bytes(self) -> int:
        """What listed foreign processes hold, apart from displays."""
        return sum(foreign.bytes for foreign in self.foreign.values() if not foreign.listed.display)

    @property
    def display_bytes(self) -> int:
        return sum(foreign.bytes for foreign in self.foreign.values() if foreign.listed.display)

    @property
    def has_only_ballast(self) -> bool:
        """All that foreign processes hold is beyond a set capacity."""
        return bool(self.gone_bytes) and not self.releasable_bytes


@dataclass
class Wait:
    """What we remember of one waiting call."""

    tried_at: float = NEVER
    lowest_free_bytes: int = 0  # since the last try
    strikes: int = 0  # tries that failed with room to spare


@dataclass
class State:
    capacity_bytes: int | None = None
    now: float = 0.0
    host: HostReading = field(default_factory=lambda: HostReading(0, 0, 1.0, 0.0))
    gpus: dict[str, Gpu] = field(default_factory=dict)
    queue: dict[int, Job] = field(default_factory=dict)
    running: dict[int, Job] = field(default_factory=dict)
    # Since the last observation, which may be long ago; each with how long it had waited before.
    arrivals: list[tuple[Job, float]] = field(default_factory=list)
    processes: dict[int, Process] = field(default_factory=dict)
    history: dict[str, tuple[Footprint, ...]] = field(default_factory=dict)
    waits: dict[tuple[int, int, float], Wait] = field(default_factory=dict)
    stopped: frozenset[int] = frozenset()
    deadlock: tuple[object, float] | None = None  # what it looked like, and since when
    # What long waiters ask for, by pid and GPU: ours, and those of other governors.
    shown_needs: Mapping[tuple[int, str], int] = field(default_factory=dict)
    foreign_needs: Mapping[tuple[int, str], int] = field(default_factory=dict)
    standoffs: dict[tuple[str, frozenset[int]], float] = field(default_factory=dict)  # since when
    dependencies: dict[Dependency, float] = field(default_factory=dict)  # since when

    def job(self, number: int) -> Job | None:
        return self.running.get(number) or self.queue.get(number)

    def ancestors(self, spec: Spec) -> Iterator[Job]:
        while spec.parent is not None and (parent := self.running.get(spec.parent)):
            yield parent
            spec = parent.spec

    def root(self, job: Job) -> Job:
        return [job, *self.ancestors(job.spec)][-1]

    def paused_by(self, job: Job) -> Job | None:
        return next((each for each in (job, *self.ancestors(job.spec)) if each.paused), None)

    def jobs_on(self, gpu: Gpu) -> list[Job]:
        """One that is parked gives up its place, unless it has the GPU alone."""
        return [
            job
            for job in self.running.values()
            if (gpu.uuid in job.gpus and (job.spec.alone or not job.away)) or job.held.get(gpu.uuid)
        ]

    def members(self, job: Job) -> list[Process]:
        """Those of nested jobs too."""
        return [
            process
            for process in self.processes.values()
            if (own := self.running.get(process.reading.job)) and job in (own, *self.ancestors(own.spec))
        ]

    def is_service(self, process: Process) -> bool:
        job = self.running.get(process.reading.job)
        return job is not None and any(each.spec.service for each in (job, *self.ancestors(job.spec)))
