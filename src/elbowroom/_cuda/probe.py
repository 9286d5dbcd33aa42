"""Asks the CUDA driver where it is, whether it works, and how it numbers the GPUs.

The question is put in a process of its own, which runs this file: a sick driver may hang or crash its
caller, and a sound one would stay in the governor's memory.
"""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
import uuid
from typing import NamedTuple

_TIMEOUT_SECONDS = 45


class Driver(NamedTuple):
    path: str = ""
    order: tuple[str, ...] = ()  # UUIDs, by CUDA's default numbering
    code: int = 0  # of cuInit
    fault: str | None = None


def probe(*, initialise: bool = True, environ: dict[str, str] | None = None) -> Driver:
    """Without `initialise` it is much quicker, and finds only the path."""
    command = [sys.executable, "-I", "-S", __file__, *["initialise"] * initialise]
    try:
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environ) as process:
            try:
                output = process.communicate(timeout=_TIMEOUT_SECONDS)[0]
            except subprocess.TimeoutExpired:
                process.kill()
                process.returncode = -1  # it may be stuck in the kernel: do not wait for it
                return Driver(fault=f"cuInit has hung for {_TIMEOUT_SECONDS} s; see `dmesg`, and reboot")
        path, order, code, fault = json.loads(output)
    except (OSError, ValueError):
        return Driver(fault="libcuda.so.1 crashes when it is loaded; reinstall the NVIDIA driver")
    return Driver(path, tuple(order), code, fault)


def _ask(initialise: bool) -> Driver:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return Driver(fault=f"{error}; install the NVIDIA driver's compute libraries")
    where = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL("libdl.so.2").dladdr(cuda.cuInit, where)
    count = ctypes.c_int()
    code = (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))) if initialise else 0
    order = []
    for ordinal in range(count.value):
        raw = ctypes.create_string_buffer(16)
        cuda.cuDeviceGetUuid(raw, ordinal)
        order.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return Driver((where[0] or b"").decode(errors="surrogateescape"), tuple(order), code)


if __name__ == "__main__":
    print(json.dumps(_ask("initialise" in sys.argv[1:])))
