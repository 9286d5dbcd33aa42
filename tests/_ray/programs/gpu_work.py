"""Imported by Ray's workers. As many modules do, it loads the driver as it is imported."""

import ctypes
import os
import time
from pathlib import Path

cuda = ctypes.CDLL("libcuda.so.1") if "NODE" in os.environ else None


class Tensor:
    """An argument that imports this module as it is unpickled."""


def take(mebibytes):
    context, block = ctypes.c_void_p(), ctypes.c_void_p()
    assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    if cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(mebibytes << 20)):
        raise MemoryError(f"no room for {mebibytes} MiB")
    return block


def meet(folder, name, count):
    """Returns once that many have come."""
    Path(folder, f"came-{name}").touch()
    while len(list(Path(folder).glob("came-*"))) < count:
        time.sleep(0.05)
