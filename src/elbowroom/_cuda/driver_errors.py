"""Tells a machine with no GPU from one whose driver is broken, and names the cause."""

from __future__ import annotations

from pathlib import Path

CUDA_NO_DEVICE = 100
_NVML_NOT_LOADED, _NVML_NO_LIBRARY = 9, 12
_NVML = {
    3: "NVML does not report this GPU's memory, so it cannot be governed; run the job without Elbowroom",
    4: "this user may not open /dev/nvidia*; ask to be added to the group that owns those files",
    8: "its power cables are not properly attached; check them",
    _NVML_NOT_LOADED: "the driver's kernel module is not loaded; try `sudo modprobe nvidia`, or reinstall it",
    _NVML_NO_LIBRARY: "libnvidia-ml.so.1 is missing; install the driver, or give the container --gpus",
    15: "it has fallen off the bus; reboot the machine",
    16: "it needs a reset; reboot the machine",
    17: "the operating system blocks access to it; check the container's or the cgroup's device rules",
    18: "the driver's libraries and its kernel module have different versions; reboot to finish the upgrade",
}
_CUDA = {
    34: "libcuda.so.1 is the toolkit's stub; take the stubs folder out of LD_LIBRARY_PATH",
    CUDA_NO_DEVICE: "CUDA finds no device, although NVML does; check the permissions of /dev/nvidia*",
    802: "the system is not initialised; start nvidia-fabricmanager",
    803: "the driver's libraries and its kernel module have different versions; reboot to finish the upgrade",
    804: "this GPU has no forward compatibility; take the compat folder out of LD_LIBRARY_PATH",
    999: "CUDA reports an unknown error, as it does after a suspend; reload the nvidia_uvm module, or reboot",
}


def nvidia_on_the_bus(devices: Path = Path("/sys/bus/pci/devices")) -> bool | None:
    """None if the bus cannot be seen."""
    try:
        found = [((each / "vendor").read_text(), (each / "class").read_text()) for each in devices.iterdir()]
    except OSError:
        return None
    return (
        any(vendor.strip() == "0x10de" and kind.startswith("0x03") for vendor, kind in found)
        if found
        else None
    )


def of_nvml(code: int, on_the_bus: bool | None) -> str | None:
    """None if the error only means that there is no GPU. Clusters put the driver on CPU nodes too."""
    if (code == _NVML_NO_LIBRARY and not on_the_bus) or (code == _NVML_NOT_LOADED and on_the_bus is False):
        return None
    return _NVML.get(code, f"NVML fails with error {code}; see what `nvidia-smi` and `dmesg` say")


def of_cuda(code: int) -> str:
    return _CUDA.get(code, f"cuInit fails with error {code}; see what `nvidia-smi` and `dmesg` say")
