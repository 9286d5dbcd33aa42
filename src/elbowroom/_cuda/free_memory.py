"""Reads each GPU's free memory through NVML, from inside somebody else's program.

NVML may load `libcuda.so.1` for itself, after which the shim could not take that name. So the reading can
be made in a process of its own, which runs this file with the standard library alone. `pynvml` would not
do here either: it has one library for the whole process, and the program may be using it.
"""

from __future__ import annotations

import ctypes
import json
import os
import struct
import subprocess
import sys
from collections.abc import Mapping
from ctypes import byref, c_uint, c_uint64, c_void_p
from typing import NamedTuple

LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_TIMEOUT_SECONDS = 45
_NOT_SUPPORTED, _NO_PERMISSION, _NO_LIBRARY, _UNKNOWN = 3, 4, 12, 999
_MOST_PROCESSES = 4096
_ENTRY_BYTES = {"_v3": 24, "_v2": 24, "": 16}  # of a process, by the suffix of the call that lists it
_NOT_AVAILABLE = (1 << 64) - 1


class Level(NamedTuple):
    uuid: str
    name: str
    free_bytes: int | None  # None if its memory is the host's
    own_bytes: int | None  # None if NVML does not list this process, as in many containers
    is_mig: bool


class Levels(NamedTuple):
    gpus: list[Level]  # in the order of the bus
    code: int = 0  # NVML's, if it failed


def read(library: str) -> Levels:
    try:
        nvml = ctypes.CDLL(library)
    except OSError:
        return Levels([], _NO_LIBRARY)
    count = c_uint()
    # Never shut down: that makes the next reading take tens of milliseconds instead of microseconds.
    if code := nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(byref(count)):
        return Levels([], code)
    # In a job, NVML's own name shows the GPU as it would be with other jobs gone.
    true_memory = getattr(nvml, "elbowroom_true_nvml_memory", nvml.nvmlDeviceGetMemoryInfo)
    gpus = []
    for index in range(count.value):
        handle, memory, mig = c_void_p(), (c_uint64 * 3)(), c_uint()
        uuid = ctypes.create_string_buffer(96)
        code = nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(handle))
        if code == _NO_PERMISSION and count.value > 1:  # another job's, in Slurm: CUDA skips it too
            continue
        if code := code or nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid)):
            return Levels([], code)
        if hasattr(nvml, "nvmlDeviceGetMigMode"):
            nvml.nvmlDeviceGetMigMode(handle, byref(mig), byref(c_uint()))
        if not mig.value and (code := true_memory(handle, memory)) not in (0, _NOT_SUPPORTED):
            return Levels([], code)
        own_bytes = running_processes(nvml, handle, "Compute")[1].get(os.getpid())
        free_bytes = None if code else memory[1]
        gpus.append(
            Level(
                uuid_text(uuid.value.decode()), name_of(nvml, handle), free_bytes, own_bytes, bool(mig.value)
            )
        )
    return Levels(gpus)


def read_elsewhere(library: str, environ: Mapping[str, str]) -> Levels:
    command = [sys.executable, "-I", "-S", __file__, library]
    try:
        output = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, env=environ, timeout=_TIMEOUT_SECONDS
        )
        gpus, code = json.loads(output)
    except (OSError, ValueError, subprocess.SubprocessError):
        return Levels([], _UNKNOWN)
    return Levels([Level(*gpu) for gpu in gpus], code)


def uuid_text(given: str) -> str:
    """Return a GPU's UUID as CUDA_VISIBLE_DEVICES takes it. A Jetson's NVML leaves out the prefix."""
    return "GPU-" + given.removeprefix("GPU-")


def name_of(nvml: ctypes.CDLL, handle: object) -> str:
    """Return a GPU's name. Driver 555 gives one that is no text, under WSL."""
    name = ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetName(handle, name, len(name))
    return name.value.decode() if name.value and name.value.isascii() else "NVIDIA GPU"


def running_processes(nvml: ctypes.CDLL, handle: object, kind: str) -> tuple[int, dict[int, int | None]]:
    """Return NVML's code, and the bytes by pid of the `Compute` or `Graphics` processes, on any driver."""
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    found = next((each for each in _ENTRY_BYTES if hasattr(nvml, name + each)), None)
    if found is None:
        return 0, {}
    entry_bytes = _ENTRY_BYTES[found]
    # Early releases of driver 535 have a longer entry under the same names. Only these exports tell them.
    if hasattr(nvml, "nvmlDeviceGetConfComputeMemSizeInfo"):
        entry_bytes += 0 if hasattr(nvml, "nvmlDeviceGetRunningProcessDetailList") else 8
    entries, count = ctypes.create_string_buffer(_MOST_PROCESSES * entry_bytes), c_uint(_MOST_PROCESSES)
    if code := getattr(nvml, name + found)(handle, byref(count), entries):
        return code, {}
    pairs = (struct.unpack_from("IQ", entries, index * entry_bytes) for index in range(count.value))
    return 0, {pid: None if held == _NOT_AVAILABLE else held for pid, held in pairs}


if __name__ == "__main__":
    print(json.dumps(read(sys.argv[1])))
