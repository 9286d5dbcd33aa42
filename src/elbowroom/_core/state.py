"""The core's picture of the machine. Only `step` changes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from elbowroom._base.sizes import MIB
from elbowroom._core.job import NEVER, Job, QueuedJob, RunningJob
from elbowroom._core.queue.pending import PendingQueue
from elbowroom._core.rank import Precedence, Rank
from elbowroom._model.actions import Park, Promote, Restore
from elbowroom._model.readings import (
    Dependency,
    GpuReading,
    GpuUsage,
    HostReading,
    NvmlProcess,
    ParkReason,
    ProcessReading,
    Request,
    Residency,
)
from elbowroom._model.spec import Footprint, Spec

_UNUSED = GpuUsage(0, 0, contexts=0)


@dataclass
class Turns:
    """A process's account of taking turns."""

    out_seconds: float = 0.0  # that its latest park took, with any further ones before it came back
    in_seconds: float = 0.0  # that its latest restore took
    rival_trip_seconds: float = 0.0  # the sum of those, for the process that it last displaced
    owed_seconds: float = 0.0  # that it has waited, less what its time on the GPU has made up for
    turn_among: Precedence | None = None  # during a turn, it ranks first among those of this precedence
    turn_from: float = NEVER
    claimed_at: float = NEVER  # when another was last parked for it, or parked further
    claimed_bytes: int = 0  # since it last went without for a while
    displaced_at: float = NEVER  # when another last left the GPU for it
    lacked_at: float = NEVER  # when there was last too little room for its restore
    woke_at: float = NEVER
    futile_rests: int = 0  # parks for idleness in a row, after which it woke at once
    parked_for: set[int] = field(default_factory=set)  # jobs, since it was last resident
    is_announced: bool = True  # its user was told of its latest park


@dataclass(eq=False)
class Process:
    """A process of one of our jobs that uses a GPU."""

    reading: ProcessReading
    seen_at: float  # first
    has_shim: bool = True
    implicit: dict[str, int] = field(default_factory=dict)  # contexts, modules, padding; by GPU
    estimated: set[str] = field(default_factory=set)  # GPUs on which NVML gives no figure for it
    unmovable: dict[str, int] = field(default_factory=dict)  # what parking would leave, when last steady
    nvml_pid: int | None = None
    let_in_at: float = NEVER  # when it was last allowed to make a context
    worked_at: float = NEVER
    ending_since: float = NEVER
    reclaim_asked_at: float = NEVER
    may_regrow_until: float = NEVER
    before_reclaim: Mapping[str, GpuUsage] = field(default_factory=dict)

    # As a job's, but these are the pids of waiting processes in its own job.
    awaits: set[int] = field(default_factory=set)
    surely_awaits: set[int] = field(default_factory=set)

    precedence: Precedence = field(default_factory=Precedence)
    is_interactive: bool = False  # it is a service's, or a notebook kernel
    is_fixture: bool = False  # it is a service's, and cannot be parked
    turns: Turns = field(default_factory=Turns)

    park_reason: ParkReason = ParkReason.NONE
    order: Park | Restore | Promote | None = None  # until it is seen to have ended
    ordered_at: float = NEVER
    ram_due_bytes: int = 0  # the host RAM that its move, or its call, may have yet to take
    move_ram_bytes: int = 0  # the part of that which is for its move
    restored_at: float = NEVER  # when less of its GPU memory than before was last found in host RAM
    is_away: bool = False  # it has been parked, and is not back yet
    moved_at: float = NEVER  # when it was last parked or restored
    signalled_at: float = NEVER  # since when a signal's handler has waited for its restore
    has_room: bool = False  # for its restore
    yields_to: Process | None = None  # the waiter to which its restore leaves the room that it would fit in
    may_intrude: bool = False  # it may be restored beside a job that has the GPU to itself
    parks: int = 0
    refusals: int = 0  # parks or restores in a row that it did not obey
    refused_at: float = NEVER
    misses: int = 0  # restores in a row that found no room
    missed_at: float = NEVER
    host_misses: int = 0  # those of them that were in part to mapped host RAM

    announced_bytes: int = 0  # the overflow that its user was last told of
    promotion_room: tuple[float, int] | None = None  # since when there has been room, and the least of it
    promoted_at: float = NEVER
    vain_promotions: int = 0  # that moved nothing, or were soon undone
    has_spilled: bool = False  # under WSL, it was let allocate what did not fit

    @property
    def rank(self) -> Rank:
        among = self.turns.turn_among
        if among is None or self.precedence < among:
            return Rank(self.precedence, True, self.reading.job)
        return Rank(among, False, self.reading.job)

    @property
    def turn(self) -> tuple[Rank, bool, int]:
        """Its rank and then, within its job, those with a context by age."""
        return self.rank, not self.gpus, self.reading.key

    @property
    def gpus(self) -> list[str]:
        return [uuid for uuid, usage in self.reading.holdings.items() if usage.contexts or usage.bytes]

    @property
    def is_resident(self) -> bool:
        return self.reading.residency == Residency.RESIDENT

    @property
    def is_parked(self) -> bool:
        return self.reading.residency == Residency.PARKED

    @property
    def is_moving(self) -> bool:
        """Whether its memory is moving, or has been ordered to."""
        return self.order is not None or not (self.is_resident or self.is_parked)

    def usage(self, gpu: str) -> GpuUsage:
        return self.reading.holdings.get(gpu, _UNUSED)

    def is_guessed(self, gpu: str) -> bool:
        """Return whether its implicit memory may be another's: it was estimated, or matched by size."""
        return gpu in self.estimated or self.nvml_pid not in (None, self.reading.pid)

    def held(self, gpu: str) -> int:
        """Return what it has on the GPU. A parked process keeps its context, and all that was not moved."""
        return self.usage(gpu).resident_bytes + self.implicit.get(gpu, 0)

    def footprint(self, gpu: str) -> int:
        """Return what it would hold if none of its memory were in host RAM."""
        return self.usage(gpu).bytes + self.implicit.get(gpu, 0)


class Waiter(NamedTuple):
    process: Process
    request: Request

    @property
    def key(self) -> tuple[int, int, float]:
        """What identifies the call from one observation to the next."""
        return self.process.reading.key, self.request.slot, self.request.since


@dataclass
class ForeignProcess:
    """A process on a GPU that belongs to none of our jobs."""

    listed: NvmlProcess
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
    excess_bytes: int = 0  # the memory above ELBOWROOM_CAPACITY, which foreign processes are taken to fill
    free_bytes: int = 0  # within that capacity
    holders: list[Process] = field(default_factory=list)  # ours, with those whose size NVML does not give
    held_bytes: int = 0  # by them
    foreign: dict[int, ForeignProcess] = field(default_factory=dict)
    leaving: set[int] = field(default_factory=set)  # NVML pids of our processes that have just ended
    unlisted_bytes: int = 0  # used, but by no process that we can see
    hidden_bytes: int = 0  # the part of that which is surely not ours
    permanent_bytes: int = 0  # the part of it that is taken for a display's, and is not waited for
    foreign_idle_seconds: float = 0.0  # for how long foreign and unlisted processes have done nothing
    foreign_idle_bytes: int = 0  # what they held when that began
    sampled_at: float = NEVER
    departure_at: float = NEVER  # when a process last ended
    releasable_bytes: int = 0  # what foreign, unlisted and dying processes could give back
    needed_at: float = NEVER  # when anyone last held any of it, or was queued
    jobs_seen_at: dict[int, float] = field(default_factory=dict)  # ours whose memory may be on it
    left_at: float = NEVER  # when a process of ours was last seen ending
    # As these were when none of our memory was coming or going:
    calm_nameless_bytes: int = 0  # of listed foreign processes whose pids mean nothing here
    calm_unlisted_bytes: int | None = None
    promised_bytes: int = 0  # of the free memory, to calls and restores that have yet to take it
    blocked: bool = False  # a call or a restore is waiting: no job starts, and each allocation must ask first
    first_waiter: Rank | None = None  # of those
    is_taking_turns: bool = False  # they only wait for turns with a service or a kernel, which may never end
    uuid: str = field(init=False)

    def __post_init__(self) -> None:
        self.uuid = self.reading.uuid

    @property
    def total_bytes(self) -> int:
        return self.size_bytes if self.excess_bytes else self.reading.total_bytes

    @property
    def is_steady(self) -> bool:
        """Whether NVML's figures and the shims' are of one moment."""
        return all(each.reading.steady for each in self.holders)

    @property
    def noise_bytes(self) -> int:
        """As much unlisted memory as the driver itself may use."""
        return (self.size_bytes + self.excess_bytes) // 64

    @property
    def block_bytes(self) -> int:
        """The largest piece in which the shim moves memory."""
        return min(512 * MIB, self.reading.total_bytes // 32)

    @property
    def foreign_bytes(self) -> int:
        """What listed foreign processes hold, apart from displays."""
        return sum(foreign.bytes for foreign in self.foreign.values() if not foreign.listed.display)

    @property
    def display_bytes(self) -> int:
        return sum(foreign.bytes for foreign in self.foreign.values() if foreign.listed.display)

    @property
    def foreign_is_excess(self) -> bool:
        """Whether all that foreign processes hold lies above ELBOWROOM_CAPACITY."""
        return bool(self.excess_bytes) and not self.releasable_bytes

    @property
    def competitors(self) -> list[ForeignProcess]:
        """The foreign processes, apart from displays and those that only fill the excess memory."""
        return [each for each in self.foreign.values() if not (each.listed.display or self.foreign_is_excess)]

    @property
    def has_hidden_user(self) -> bool:
        return self.hidden_bytes > self.noise_bytes

    @property
    def takes_one_process(self) -> bool:
        return self.reading.mode == "exclusive"

    def is_exclusive_to(self, job: Job) -> bool:
        """Return whether the job, if it is on this GPU, must have all of it."""
        # Waiting for memory would trip NCCL's timeout, so a job with several GPUs has them alone.
        return job.spec.alone or job.spec.num_gpus > 1 or self.takes_one_process

    def is_vacated_by(self, job: RunningJob) -> bool:
        """Return whether the job is parked, has left only what cannot move, and has no claim to the GPU."""
        return job.is_parked and self.uuid not in job.occupies and not self.is_exclusive_to(job)


@dataclass
class Retries:
    """The retries so far of one failed call."""

    tried_at: float = NEVER
    lowest_free_bytes: int = 0  # since the last try
    with_room: int = 0  # tries in a row that failed with room to spare
    free_at_try_bytes: int | None = None  # while a try is under way
    too_little_bytes: int = 0  # the most free memory with which a try has failed
    overflow_at_try_bytes: int | None = None  # its process's, when it was last told to use host RAM
    vain_overflows: int = 0  # such tries after which no more had overflowed
    was_left_to_driver: bool = False  # which overcommits, and so might have granted it without room


@dataclass
class State:
    capacity_bytes: int | None = None
    now: float = 0.0  # of the latest observation
    host: HostReading = field(default_factory=lambda: HostReading(0, 0, 1.0, 0.0))
    gpus: dict[str, Gpu] = field(default_factory=dict)
    pending: PendingQueue = field(default_factory=PendingQueue)
    queue: dict[int, QueuedJob] = field(default_factory=dict)
    running: dict[int, RunningJob] = field(default_factory=dict)
    processes: dict[int, Process] = field(default_factory=dict)
    by_job: dict[int, list[Process]] = field(default_factory=dict)  # see `members`
    spare_ram_bytes: int = 0  # the host RAM that GPU memory may still take
    history: dict[str, tuple[Footprint, ...]] = field(default_factory=dict)
    retries: dict[tuple[int, int, float], Retries] = field(default_factory=dict)  # by `Waiter.key`
    stopped: frozenset[int] = frozenset()
    deadlock: tuple[object, float] | None = None  # its calls and what they hold, and since when
    # What calls that have waited long ask for, by pid and GPU: ours, and those of other governors.
    shown_needs: Mapping[tuple[int, str], int] = field(default_factory=dict)
    foreign_needs: Mapping[tuple[int, str], int] = field(default_factory=dict)
    cross_user_deadlocks: dict[tuple[str, frozenset[int]], float] = field(default_factory=dict)  # since when
    dependencies: dict[Dependency, float] = field(default_factory=dict)  # since when

    @property
    def jobs(self) -> list[Job]:
        """The running jobs, and then the queued ones."""
        return [*self.running.values(), *self.queue.values()]

    def job(self, number: int) -> Job | None:
        return self.running.get(number) or self.queue.get(number)

    def ancestors(self, spec: Spec) -> list[RunningJob]:
        """Return the jobs inside which this one was started, innermost first."""
        parent = None if spec.parent is None else self.running.get(spec.parent)
        return self.lineage(parent) if parent else []

    def lineage(self, job: RunningJob) -> list[RunningJob]:
        """Return the job and its ancestors."""
        return [job] if job.spec.parent is None else [job, *self.ancestors(job.spec)]

    def root(self, job: RunningJob) -> RunningJob:
        return job if job.spec.parent is None else self.lineage(job)[-1]

    def paused_by(self, job: RunningJob) -> RunningJob | None:
        return next((each for each in self.lineage(job) if each.is_paused), None)

    def jobs_on(self, gpu: Gpu) -> list[RunningJob]:
        """Return the jobs that hold some of the GPU, or were given it and are not parked or have --alone."""
        return [
            job
            for job in self.running.values()
            if (gpu.uuid in job.gpus and (job.spec.alone or not job.is_parked))
            or gpu.uuid in job.held
            or any(gpu.uuid in each.gpus for each in self.members(job))  # NVML may not size its context
        ]

    def members(self, job: RunningJob) -> list[Process]:
        """Return the job's processes, with those of the jobs nested in it."""
        return self.by_job.get(job.id, [])

    def is_service(self, process: Process) -> bool:
        job = self.running.get(process.reading.job)
        return job is not None and any(each.spec.service for each in self.lineage(job))
