"""What the governor reads from NVML, the shared pages and the host. Times are monotonic seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from elbowroom._model.shim_enums import OrderOutcome as OrderOutcome
from elbowroom._model.shim_enums import ParkBlocker as ParkBlocker
from elbowroom._model.shim_enums import RequestKind as RequestKind
from elbowroom._model.shim_enums import Residency as Residency

Mode = Literal["shared", "exclusive", "prohibited", "mig"]
# Whose memory a GPU has. Windows pages it out, under WSL; a Jetson or a DGX Spark has only the host's.
Memory = Literal["own", "paged", "host"]


class ParkReason(IntEnum):
    """Why a process is parked, or is to be. The shared page stores the value, for the next governor."""

    NONE = 0
    IDLE = 1
    DEADLOCK = 2
    LONG_WAIT = 3
    MANUAL = 4
    RESTORE_REQUESTED = 5  # it is to be restored, although no call waits
    DISPLACED = 6  # it was at work, and has given way to one that ranks before it or is owed a turn


@dataclass(frozen=True)
class NvmlProcess:
    """A process on a GPU, as NVML lists it. In a container, the pid may be another namespace's."""

    pid: int
    bytes: int | None
    display: bool = False
    user: str | None = None
    mine: bool = False  # it is this user's
    job: int | None = None  # the job whose process tree it is in


@dataclass(frozen=True)
class GpuReading:
    uuid: str
    index: int
    name: str
    total_bytes: int
    used_bytes: int  # by processes; the driver's own reserve is neither used nor free
    free_bytes: int
    mode: Mode = "shared"
    listed: tuple[NvmlProcess, ...] = ()
    busy_percent: int = 0  # its utilisation; 0 where NVML gives none
    has_display: bool = False  # a display server has memory on it, whether or not that is listed
    maps_host_ram: bool = False  # the driver can map host RAM in place of its memory
    memory: Memory = "own"

    @property
    def overcommits(self) -> bool:
        """Whether the driver may grant what does not fit, so that allocations are checked beforehand."""
        return self.memory != "own"


@dataclass(frozen=True)
class Request:
    """A thread's call that waits in the shim for the governor's answer."""

    slot: int  # in the shared page
    question: int  # a serial number, which the answer repeats
    kind: RequestKind
    gpu: str
    bytes: int  # 0 if the call has no size
    since: float
    alive_at: float  # the thread's latest heartbeat
    answered: bool = False  # the thread has its answer, and is acting on it
    where: str = ""  # the line of the program that made the call
    is_movable: bool = False  # what it allocates can itself be mapped from host RAM
    has_fallback: bool = False  # its process may be able to serve it from host RAM, or after its own threads

    @property
    def has_failed(self) -> bool:
        """Whether the driver has turned the call down for lack of memory."""
        return self.kind == RequestKind.FAILED


@dataclass(frozen=True)
class GpuUsage:
    """A process's explicit allocations on one GPU."""

    bytes: int  # wherever they are
    peak_bytes: int
    contexts: int = 1
    reclaimed_bytes: int = 0  # what it freed when it last emptied its caches
    reclaimed_down_to_bytes: int = 0  # what it held just after that
    movable_bytes: int = 0  # on the GPU, and able to leave it
    swapped_bytes: int = 0  # in host RAM, and unmapped
    overflow_bytes: int = 0  # in host RAM, and mapped
    overflow_cost: int = 0  # the estimated percentage of its time that goes to that
    own_overflow_limit: int = 0  # the overflow that the program itself has allowed

    @property
    def resident_bytes(self) -> int:
        return max(0, self.bytes - self.swapped_bytes - self.overflow_bytes)


@dataclass(frozen=True)
class ProcessReading:
    """One process's shared page."""

    key: int
    pid: int
    job: int
    holdings: Mapping[str, GpuUsage]
    requests: tuple[Request, ...] = ()
    alive: bool = True  # a dead process is read once more, for its peak
    steady: bool = True  # it allocated and freed nothing while NVML was read
    worked: bool = False  # it has used a GPU since the last reading
    worked_at: float | None = None  # if so, when that was last seen; None for the time of this reading
    blockers: ParkBlocker = ParkBlocker.NONE
    residency: Residency = Residency.RESIDENT  # an order that it may yet obey counts as begun
    order_outcome: OrderOutcome = OrderOutcome.DONE  # of the latest order; IGNORED if that has lapsed
    linked: bool = False  # it works in step with other processes, through shared GPU memory or NCCL
    park_reason: ParkReason = ParkReason.NONE  # as a governor last stored it
    reclaiming: bool = False  # it is emptying its caches
    is_ending: bool = False  # it is its job's command, and its interpreter is shutting down
    ancestors: frozenset[int] = frozenset()
    is_kernel: bool = False  # it is a notebook's kernel
    spare_copy_bytes: int = 0  # host RAM that holds no data, and that its next park would use


@dataclass(frozen=True)
class TreeUse:
    """What one job's process tree uses of the host."""

    ram_bytes: int
    cores: float


@dataclass(frozen=True)
class HostReading:
    """The host's RAM and CPU, within the cgroup's limits."""

    total_bytes: int
    available_bytes: int
    cores: float
    busy_cores: float
    trees: Mapping[int, TreeUse] = field(default_factory=dict)  # by job


@dataclass(frozen=True)
class Dependency:
    """A job or a single process has a pipe to the awaited job, or has started it."""

    job: int | None  # None for a single process: a foreign one, or one of the awaited job's own
    awaited: int
    is_certain: bool  # the kernel shows it asleep on that pipe, or waiting for that child
    pid: int | None = None  # of the single process
    awaited_pid: int | None = None  # if both are of one job
