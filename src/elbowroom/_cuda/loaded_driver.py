"""Questions for the CUDA driver that the program has loaded. Nothing here loads it, or makes a context."""

from __future__ import annotations

import contextlib
import ctypes
import os
import uuid
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

SONAME = "libcuda.so.1"
_POOL_RESERVED_BYTES, _POOL_USED_BYTES = 5, 7
# The results after which, by the driver's manual, the context or the whole process can do no more work.
STICKY = frozenset({214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class Health(NamedTuple):
    is_destroyed: bool = False
    free_bytes: int | None = None
    total_bytes: int | None = None


def find() -> LoadedDriver | None:
    library = loaded()
    return LoadedDriver(library) if library else None


def loaded() -> ctypes.CDLL | None:
    """Whatever has the driver's name in this process: the driver, or the shim."""
    try:
        return ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # not loaded, or not a platform that can tell
        return None


class LoadedDriver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._cuda = library

    @property
    def is_parked(self) -> bool:
        """Then any other question would wait for the process's return."""
        return bool(getattr(self._cuda, "elbowroom_is_parked", int)())

    def uuids(self) -> list[str] | None:
        """The visible GPUs, by ordinal. None until the program has initialised CUDA."""
        count = c_int()
        if self._cuda.cuDeviceGetCount(byref(count)):
            return None
        found = []
        for ordinal in range(count.value):
            raw = ctypes.create_string_buffer(16)
            self._cuda.cuDeviceGetUuid(raw, ordinal)
            found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
        return found

    def current_ordinal(self) -> int | None:
        """None if this thread has no context."""
        ordinal = c_int()
        return None if self._cuda.cuCtxGetDevice(byref(ordinal)) else ordinal.value

    def health(self) -> Health:
        """Of this thread's context. It does not synchronise, which would spoil another thread's capture."""
        free, total = c_size_t(), c_size_t()
        if result := self._cuda.cuMemGetInfo_v2(byref(free), byref(total)):
            return Health(is_destroyed=result in STICKY)
        return Health(False, free.value, total.value)

    @contextlib.contextmanager
    def entered(self, ordinal: int) -> Iterator[bool]:
        """Make that GPU's primary context current for the block, if it exists. Yields whether it does."""
        active, context = c_int(), c_void_p()
        self._cuda.cuDevicePrimaryCtxGetState(ordinal, byref(c_int()), byref(active))
        if not active.value or self._cuda.cuDevicePrimaryCtxRetain(byref(context), ordinal):
            yield False
            return
        with contextlib.ExitStack() as undo:
            undo.callback(self._cuda.cuDevicePrimaryCtxRelease_v2, ordinal)
            if is_current := not self._cuda.cuCtxPushCurrent_v2(context):
                undo.callback(self._cuda.cuCtxPopCurrent_v2, byref(c_void_p()))
            yield is_current

    def idle_pool_bytes(self, ordinal: int) -> int:
        """What the GPU's stream-ordered pools hold and do not use."""
        return sum(self._idle_bytes(pool) for pool in self._pools(ordinal))

    def trim_pools(self, ordinal: int) -> None:
        for pool in self._pools(ordinal):
            if self._idle_bytes(pool):
                self._cuda.cuCtxSynchronize()  # a free counts only once the host has seen it complete
                self._cuda.cuMemPoolTrimTo(c_void_p(pool), c_size_t(0))

    def _pools(self, ordinal: int) -> set[int]:
        found = set()
        for name in ("cuDeviceGetDefaultMemPool", "cuDeviceGetMemPool"):  # absent before CUDA 11.2
            pool, get = c_void_p(), getattr(self._cuda, name, None)
            if get is not None and not get(byref(pool), ordinal) and pool.value:
                found.add(pool.value)
        return found

    def _idle_bytes(self, pool: int) -> int:
        reserved, used = c_uint64(), c_uint64()
        for attribute, figure in ((_POOL_RESERVED_BYTES, reserved), (_POOL_USED_BYTES, used)):
            if self._cuda.cuMemPoolGetAttribute(c_void_p(pool), attribute, byref(figure)):
                return 0
        return max(0, reserved.value - used.value)
