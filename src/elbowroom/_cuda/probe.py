"""Asks the CUDA driver where it is, whether it works, how it numbers the GPUs, and which can map host RAM.

The question is put in a process of its own, because a faulty driver may hang or crash its caller,
and a working one would stay in the governor's memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import NamedTuple

from elbowroom._cuda import driver, virtual_memory
from elbowroom._cuda.driver_errors import Fault, of_cuda

_TIMEOUT_SECONDS = 45
_EXIT_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1
INITIALISE, MAP_HOST_RAM = "initialise", "map-host-ram"  # the steps that may follow loading the driver
_HANGS = Fault(f"cuInit has hung for {_TIMEOUT_SECONDS} s", "see `dmesg`, and reboot")
_CRASHES = Fault("libcuda.so.1 crashes when it is loaded", "reinstall the NVIDIA driver")
# It runs without `site`, which is slow, and may run code of the user's that loads the driver.
_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as probe; probe._main()"


class DriverInfo(NamedTuple):
    path: str = ""
    order: tuple[str, ...] = ()  # UUIDs, by CUDA's default numbering
    code: int = 0  # of cuInit
    fault: Fault | None = None  # also where `code` is not 0


class Probe:
    """A running probe. It writes a `DriverInfo`, and then the UUID of each GPU that can map host RAM.

    Mapping host RAM is known to crash some drivers that otherwise work, so it comes last.
    """

    def __init__(self, *steps: str, environ: dict[str, str] | None = None) -> None:
        root = __file__.rsplit("/", 3)[0]  # the folder that holds the package
        command = [sys.executable, "-I", "-S", "-B", "-c", _PROGRAM, root, *steps]
        self._output, self._deadline = b"", time.monotonic() + _TIMEOUT_SECONDS
        self._process: subprocess.Popen[bytes] | None = None
        self._has_hung = False
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environ)

    def info(self) -> DriverInfo:
        """Wait for what the driver says of itself, and return that."""
        while self._process and b"\n" not in self._output:
            self._read(self._deadline - time.monotonic())
        try:
            path, order, code, fault = json.loads(self._output.partition(b"\n")[0])
        except ValueError:
            return DriverInfo(fault=_HANGS if self._has_hung else _CRASHES)
        return DriverInfo(path, tuple(order), code, fault and Fault(*fault))

    def mapping_host_ram(self) -> list[str]:
        """Return the GPUs that have mapped host RAM so far, without waiting."""
        self._read(0)
        return self._output.decode(errors="replace").split("\n")[1:-1]

    def close(self) -> None:
        if process := self._process:
            self._process = None
            assert process.stdout
            process.stdout.close()
            process.kill()
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.returncode = -1  # it may be stuck in the kernel: do not wait for it

    def _read(self, wait_seconds: float) -> None:
        if not (pipe := self._process and self._process.stdout):
            return
        (readable := select.poll()).register(pipe, select.POLLIN)
        if not readable.poll(1000 * max(0.0, wait_seconds)):
            self._has_hung = time.monotonic() >= self._deadline
        elif data := os.read(pipe.fileno(), 1 << 16):
            self._output += data
        else:
            self.close()
        if self._has_hung:
            self.close()


def probe(*, initialise: bool = True, environ: dict[str, str] | None = None) -> DriverInfo:
    """Return what the driver says. Without `initialise` it is much quicker, and finds only the path."""
    if sys.platform == "win32":  # no shim needs the driver's name there
        return _ask(initialise)
    with contextlib.closing(Probe(*[INITIALISE] * initialise, environ=environ)) as running:
        return running.info()


def _ask(initialise: bool) -> DriverInfo:
    try:
        cuda = driver.load()
    except OSError as error:
        return DriverInfo(fault=Fault(str(error), "install the NVIDIA driver's compute libraries"))
    where = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    if sys.platform == "linux":
        ctypes.CDLL("libdl.so.2").dladdr(cuda.cuInit, where)
    code = (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))) if initialise else 0
    order = cuda.uuids() if initialise and not code else None
    path = (where[0] or b"").decode(errors="surrogateescape")
    return DriverInfo(path, tuple(order or ()), code, of_cuda(code) if code else None)


def _maps_host_ram(cuda: driver.Driver, ordinal: int) -> bool:
    """Return whether a block of host RAM can be mapped for that GPU. It needs no context."""
    try:
        properties = virtual_memory.in_host_ram(cuda, ordinal)
        size_bytes = virtual_memory.smallest_bytes(cuda, properties)
        with (
            virtual_memory.reserved(cuda, size_bytes) as address,
            virtual_memory.mapped(cuda, address, size_bytes, properties, ordinal),
        ):
            return True
    except (driver.DriverError, AttributeError):  # the second, for a driver without these functions
        return False


def _main() -> None:
    # It ends silently with whoever asked. A job's supervisor may inherit it, and ignores only this signal.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGPIPE))
    found = _ask(INITIALISE in sys.argv[2:])
    print(json.dumps(found), flush=True)
    if MAP_HOST_RAM in sys.argv[2:]:
        import resource  # Windows has none

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for ordinal, uuid in enumerate(found.order):
            if _maps_host_ram(driver.load(), ordinal):
                print(uuid, flush=True)
