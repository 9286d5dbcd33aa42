"""What a job asks for, and what a run of it was measured to take. The field names are stored JSON keys."""

from __future__ import annotations

from dataclasses import dataclass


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
    is_interactive: bool = False  # a notebook's kernel or server: it waits only at its first use of the GPU
    max_wait: float | None = None
    idle_after: float | None = 300.0
    idle_after_is_given: bool = False  # by the user, so it holds for a service or a kernel too
    restartable: bool = False
    # `alone` and `allowed` as they were asked for, once a restart after a deadlock has changed them.
    before_restart: tuple[bool, tuple[str, ...]] | None = None
    retries: int = 0
    mps: bool = False  # its batch has --mps
    no_park: bool = False  # its memory is the driver's own, and never moves
    overflow_bytes: int = 0  # how much may live in host RAM, if it outgrows the GPU
    overflow_fraction: float = 0.0
    allow_duplicate: bool = False
    parent: int | None = None  # the job inside which it was started
    program_gpus: int = 0  # a script's job has no GPU itself; each of its programs gets this many
    is_confined: bool = False  # by --devices, so a script's programs may name no other GPU
    script: int | None = None  # the script's job, if this is one of its GPU programs
    batch: int | None = None
    line: str | None = None  # its text in the batch's file
    batch_jobs: int | None = None
    batch_gpus: int | None = None
    halt_after: int | None = None  # how many of its batch's jobs may fail before no more start
    grid: dict[str, str] | None = None  # its value of each name of --grid, with secrets hidden
    stage: int = 0  # how many `wait` lines are above it in its batch
    priority: int = 0
    urgent: bool = False  # it starts now, and others are parked for it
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
    """The peak memory of one run. If the run did not finish, the figures are only lower bounds."""

    vram_bytes: int
    ram_bytes: int
    complete: bool
    usual_bytes: int | None = None  # what it held for most of its time; None unless it could be parked
    lead_seconds: float = 0.0  # from its start to its first use of the GPU
    gpu_seconds: float = 0.0  # from that first use to its end
