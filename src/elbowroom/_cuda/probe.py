"""Asks the CUDA driver where it is, whether it works, and how it numbers the GPUs.

The question is put in a process of its own, because a faulty driver may hang or crash its caller,
and a working one would stay in the governor's memory.
"""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
from typing import NamedTuple

from elbowroom._cuda import driver
from elbowroom._cuda.driver_errors import Fault, of_cuda

_TIMEOUT_SECONDS = 45
_HANGS = Fault(f"cuInit has hung for {_TIMEOUT_SECONDS} s", "see `dmesg`, and reboot")
_CRASHES = Fault("libcuda.so.1 crashes when it is loaded", "reinstall the NVIDIA driver")
# It runs without `site`, which is slow, and may run code of the user's that loads the driver.
_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as probe; probe._main()"


class DriverInfo(NamedTuple):
    path: str = ""
    order: tuple[str, ...] = ()  # UUIDs, by CUDA's default numbering
    code: int = 0  # of cuInit
    fault: Fault | None = None  # also where `code` is not 0


def probe(*, initialise: bool = True, environ: dict[str, str] | None = None) -> DriverInfo:
    """Return what the driver says. Without `initialise` it is much quicker, and finds only the path."""
    root = __file__.rsplit("/", 3)[0]  # the folder that holds the package
    command = [sys.executable, "-I", "-S", "-B", "-c", _PROGRAM, root, *["initialise"] * initialise]
    try:
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environ) as process:
            try:
                output = process.communicate(timeout=_TIMEOUT_SECONDS)[0]
            except subprocess.TimeoutExpired:
                process.kill()
                process.returncode = -1  # it may be stuck in the kernel: do not wait for it
                return DriverInfo(fault=_HANGS)
        path, order, code, fault = json.loads(output)
    except (OSError, ValueError):
        return DriverInfo(fault=_CRASHES)
    return DriverInfo(path, tuple(order), code, fault and Fault(*fault))


def _ask(initialise: bool) -> DriverInfo:
    try:
        cuda = driver.load()
    except OSError as error:
        return DriverInfo(fault=Fault(str(error), "install the NVIDIA driver's compute libraries"))
    where = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL("libdl.so.2").dladdr(cuda.cuInit, where)
    code = (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))) if initialise else 0
    order = cuda.uuids() if initialise and not code else None
    path = (where[0] or b"").decode(errors="surrogateescape")
    return DriverInfo(path, tuple(order or ()), code, of_cuda(code) if code else None)


def _main() -> None:
    print(json.dumps(_ask("initialise" in sys.argv[2:])))
