"""What the probes found."""

from __future__ import annotations

from dataclasses import dataclass, field

from elbowroom._cuda.driver_errors import Fault
from elbowroom._cuda.probe import DriverInfo
from elbowroom._enable.health import Health
from elbowroom._model.readings import GpuReading

Version = tuple[int, int]  # of CUDA, or a compute capability


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """A probe that hung or crashed says how in `fault`, and keeps what it had found by then."""

    fault: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class GpuFacts:
    """One GPU's health. What NVML does not report is None."""

    reading: GpuReading
    capability: Version | None = None
    has_ecc: bool | None = None
    corrected_errors: int | None = None  # since the driver was loaded, as is the next
    uncorrected_errors: int | None = None
    repair_is_pending: bool = False
    repair_has_failed: bool = False
    celsius: int | None = None
    clock_mhz: int | None = None
    top_clock_mhz: int | None = None
    throttles: int | None = None  # NVML's bits
    power_limit_milliwatts: int | None = None
    default_power_limit_milliwatts: int | None = None


@dataclass(frozen=True)
class NvmlFacts(ProbeResult):
    driver: str | None = None
    cuda: Version | None = None  # the newest that the driver runs
    gpus: tuple[GpuFacts, ...] = ()
    error: Fault | None = None  # with none and no GPUs, there is no GPU


@dataclass(frozen=True)
class Opener:
    """A process with a GPU's device file open."""

    pid: int
    name: str


@dataclass(frozen=True)
class Logind:
    kills: bool
    only: tuple[str, ...] = ()
    exempt: tuple[str, ...] = ()


@dataclass(frozen=True)
class HostFacts(ProbeResult):
    is_wsl: bool = False
    is_container: bool = False
    has_nouveau: bool = False
    kernel_driver: str | None = None
    shm_bytes: tuple[int, int] | None = None  # total and free; None if there is none to write in
    user: str = ""
    cgroup: str = ""
    lingers: bool = False
    openers: tuple[Opener, ...] = ()
    logind: Logind | None = None
    toolkit: Version | None = None  # of the nvcc on PATH


@dataclass(frozen=True)
class FrameworkFacts(ProbeResult):
    name: str
    python: str
    version: str = ""
    has_cuda: bool | None = None
    cuda: tuple[int, ...] | None = None  # the minor version is not always known
    architectures: tuple[str, ...] = ()  # such as sm_90 and compute_90; none if it compiles as it goes
    devices: int | None = None
    conflict: str | None = None  # among its own packages
    error: str | None = None


@dataclass(frozen=True)
class DeviceTest(ProbeResult):
    """Steps taken on a GPU, in order, until one failed."""

    checked: dict[str, int] = field(default_factory=dict)  # bytes, for each step that came to its end
    wrong: dict[str, int] = field(default_factory=dict)  # of those, how many were wrong
    step: str | None = None  # the last that was begun
    error: str | None = None
    code: int | None = None  # the driver's
    function: str | None = None  # of the driver, which returned that code


@dataclass(frozen=True)
class Facts:
    nvml: NvmlFacts
    driver: DriverInfo
    host: HostFacts
    frameworks: tuple[FrameworkFacts, ...] = ()
    device_tests: dict[int, DeviceTest] = field(default_factory=dict)  # without the shim, by the GPU's index
    shim: DeviceTest = field(default_factory=DeviceTest)
    shim_setup_error: str | None = None
    is_simulated: bool = False
    is_testing: bool = False
    can_govern: bool = True  # only Linux has the governor and the shim
    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    slurm_job: str | None = None
    enable: Health = field(default_factory=Health)

    @property
    def usable_gpus(self) -> list[GpuFacts]:
        """The GPUs that CUDA shows to a program started from here."""
        return [gpu for gpu in self.nvml.gpus if gpu.reading.uuid in self.driver.order]
