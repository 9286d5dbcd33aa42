"""Tells a machine with no GPU from one whose driver is broken, and names the cause."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from elbowroom._cuda.error_codes import CudaError


class Fault(NamedTuple):
    """Why a GPU cannot be used, and what to do about it."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}"


_SEE_LOGS = "see what `nvidia-smi` and `dmesg` say"
_MISMATCH = Fault(
    "the driver's libraries and its kernel module have different versions", "reboot to finish the upgrade"
)
_NVML_NOT_LOADED, _NVML_NO_LIBRARY = 9, 12
_NVML = {
    3: Fault(
        "NVML does not report this GPU's memory, so it cannot be governed", "run the job without Elbowroom"
    ),
    4: Fault("this user may not open /dev/nvidia*", "ask to be added to the group that owns those files"),
    8: Fault("its power cables are not properly attached", "check them"),
    _NVML_NOT_LOADED: Fault(
        "the driver's kernel module is not loaded", "try `sudo modprobe nvidia`, or reinstall it"
    ),
    _NVML_NO_LIBRARY: Fault(
        "libnvidia-ml.so.1 is missing", "install the driver, or give the container --gpus"
    ),
    15: Fault("it has fallen off the bus", "reboot the machine"),
    16: Fault("it needs a reset", "reboot the machine"),
    17: Fault(
        "the operating system blocks access to it", "check the container's or the cgroup's device rules"
    ),
    18: _MISMATCH,
}
_CUDA: dict[int, Fault] = {
    CudaError.STUB_LIBRARY: Fault(
        "libcuda.so.1 is the toolkit's stub", "take the stubs folder out of LD_LIBRARY_PATH"
    ),
    CudaError.NO_DEVICE: Fault(
        "CUDA finds no device, although NVML does", "check the permissions of /dev/nvidia*"
    ),
    CudaError.SYSTEM_NOT_READY: Fault("the system is not initialised", "start nvidia-fabricmanager"),
    CudaError.SYSTEM_DRIVER_MISMATCH: _MISMATCH,
    CudaError.COMPAT_NOT_SUPPORTED_ON_DEVICE: Fault(
        "this GPU has no forward compatibility", "take the compat folder out of LD_LIBRARY_PATH"
    ),
    CudaError.UNKNOWN: Fault(
        "CUDA reports an unknown error, as it does after a suspend", "reload the nvidia_uvm module, or reboot"
    ),
}


def nvidia_on_the_bus(devices: Path = Path("/sys/bus/pci/devices")) -> bool | None:
    """Return whether an NVIDIA GPU is on the PCI bus, or None if the bus cannot be seen."""
    try:
        found = [((each / "vendor").read_text(), (each / "class").read_text()) for each in devices.iterdir()]
    except OSError:
        return None
    has_gpu = any(vendor.strip() == "0x10de" and kind.startswith("0x03") for vendor, kind in found)
    return has_gpu if found else None


def of_nvml(code: int, on_the_bus: bool | None) -> Fault | None:
    """Return the fault, or None if there is merely no GPU: clusters put the driver on CPU nodes too."""
    if (code == _NVML_NO_LIBRARY and not on_the_bus) or (code == _NVML_NOT_LOADED and on_the_bus is False):
        return None
    return _NVML.get(code, Fault(f"NVML fails with error {code}", _SEE_LOGS))


def of_cuda(code: int) -> Fault:
    return _CUDA.get(code, Fault(f"cuInit fails with error {code}", _SEE_LOGS))
