"""The binding to the CUDA driver, or to the shim where that stands in front of it.

It uses the standard library alone, and importing it loads nothing, so it suits any platform and process.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from elbowroom._cuda.error_codes import STICKY

SONAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
LEGACY_STREAM = 1
_POOL_RESERVED_BYTES, _POOL_USED_BYTES = 5, 7
_ADDRESS, _INT, _SIZE = POINTER(c_void_p), POINTER(c_int), POINTER(c_size_t)
_COPY = (c_void_p, c_void_p, c_size_t)

# Each function's parameters. These return at once, so they keep the GIL: releasing it would cost more.
_QUICK: dict[str, tuple[Any, ...]] = {
    "cuCtxGetCurrent": (_ADDRESS,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_ADDRESS,),
    "cuEventQuery": (c_void_p,),
    "cuStreamQuery": (c_void_p,),
    "cuPointerGetAttribute": (POINTER(c_uint), c_int, c_void_p),
}
_SLOW: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_INT,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_INT,),
    "cuDeviceGetUuid": (c_void_p, c_int),
    "cuDeviceGetAttribute": (_INT, c_int, c_int),
    "cuDeviceGetMemPool": (_ADDRESS, c_int),
    "cuDeviceGetDefaultMemPool": (_ADDRESS, c_int),
    "cuDevicePrimaryCtxGetState": (c_int, POINTER(c_uint), _INT),
    "cuDevicePrimaryCtxRetain": (_ADDRESS, c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxGetDevice": (_INT,),
    "cuCtxSynchronize": (),
    "cuStreamCreate": (_ADDRESS, c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (_ADDRESS, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuMemGetInfo_v2": (_SIZE, _SIZE),
    "cuMemAlloc_v2": (_ADDRESS, c_size_t),
    "cuMemFree_v2": (c_void_p,),
    "cuMemHostAlloc": (_ADDRESS, c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemAllocAsync": (_ADDRESS, c_size_t, c_void_p),
    "cuMemFreeAsync": (c_void_p, c_void_p),
    "cuMemPoolGetAttribute": (c_void_p, c_int, POINTER(c_uint64)),
    "cuMemPoolTrimTo": (c_void_p, c_size_t),
    "cuMemsetD32_v2": (c_void_p, c_uint, c_size_t),
    "cuMemcpyHtoD_v2": _COPY,
    "cuMemcpyDtoH_v2": _COPY,
    "cuMemcpyDtoD_v2": _COPY,
    "cuMemcpyAsync": (*_COPY, c_void_p),
    "cuMemcpyPeerAsync": (c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemAdvise": (c_void_p, c_size_t, c_int, c_int),
    "cuMemPrefetchAsync": (c_void_p, c_size_t, c_int, c_void_p),
    "cuModuleLoadData": (_ADDRESS, c_char_p),
    "cuModuleGetFunction": (_ADDRESS, c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemGetAllocationGranularity": (_SIZE, c_void_p, c_int),
    "cuMemAddressReserve": (_ADDRESS, c_size_t, c_size_t, c_void_p, c_uint64),
    "cuMemAddressFree": (c_void_p, c_size_t),
    "cuMemCreate": (_ADDRESS, c_size_t, c_void_p, c_uint64),
    "cuMemRelease": (c_uint64,),
    "cuMemMap": (c_void_p, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemUnmap": (c_void_p, c_size_t),
    "cuMemSetAccess": (c_void_p, c_size_t, c_void_p, c_size_t),
    "cuMemExportToShareableHandle": (_INT, c_uint64, c_int, c_uint64),
    # Only the shim has these.
    "elbowroom_join": (c_char_p,),
    "elbowroom_set_starter": (c_char_p,),
    "elbowroom_allow_overflow": (c_uint64, ctypes.c_double),
    "elbowroom_is_parked": (),
    "elbowroom_true_memory": (_SIZE, _SIZE),
    "elbowroom_set_task_slot": (c_void_p,),
}


class DriverError(RuntimeError):
    """A failed driver call. The text has the driver's name for the error, by which `classify` knows it."""

    def __init__(self, message: str, code: int = 0, function: str = "") -> None:
        super().__init__(message)
        self.code, self.function = code, function


class Health(NamedTuple):
    is_destroyed: bool = False
    free_bytes: int | None = None
    total_bytes: int | None = None


def format_uuid(raw: bytes) -> str:
    """Return a GPU's UUID as NVML spells it."""
    return f"GPU-{uuid.UUID(bytes=raw)}"


@functools.cache
def load() -> Driver:
    """Return the driver, loading it if need be. Raises OSError if there is none."""
    return Driver()


def loaded() -> Driver | None:
    """Return the driver if the process has loaded it already."""
    if sys.platform == "win32":
        return load() if ctypes.windll.kernel32.GetModuleHandleW(SONAME) else None
    try:
        ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    except OSError:
        return None
    return load()


class Driver:
    """Each C function is an attribute that returns the driver's code."""

    def __init__(self) -> None:
        self._library, self._holding_the_gil = ctypes.CDLL(SONAME), ctypes.PyDLL(SONAME)
        self.is_shim = hasattr(self._library, "elbowroom_join")

    def __getattr__(self, name: str) -> Callable[..., int]:
        """Bind a function at its first use. Raises AttributeError for one that this driver lacks."""
        function = (self._holding_the_gil if name in _QUICK else self._library)[name]
        function.argtypes = _QUICK.get(name) or _SLOW[name]
        vars(self)[name] = function
        return function

    def call(self, name: str, *arguments: object) -> None:
        """Call a function, and raise DriverError if it fails."""
        if code := getattr(self, name)(*arguments):
            raise self.error(name, code)

    def create(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives a handle or an address, and return that."""
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made.value or 0

    def error(self, name: str, code: int) -> DriverError:
        return DriverError(f"{name.removesuffix('_v2')} failed with {self.error_name(code)}", code, name)

    def error_name(self, code: int) -> str:
        self.cuGetErrorName(code, byref(text := c_char_p()))
        return text.value.decode() if text.value else f"error {code}"

    @property
    def is_parked(self) -> bool:
        """Whether the process is parked, so that any other call would wait for its restore."""
        return self.is_shim and bool(self.elbowroom_is_parked())

    @functools.cached_property
    def true_memory(self) -> Callable[..., int]:
        """The driver's own cuMemGetInfo. The shim's shows the GPU as it would be with other jobs gone."""
        return getattr(self, "elbowroom_true_memory", self.cuMemGetInfo_v2)

    def shared_page_address(self) -> int | None:
        """Return where the shim has mapped the shared page, which it does at the first use of a GPU."""
        if function := getattr(self._library, "elbowroom_shared_page", None):
            function.restype = c_void_p
        return function() if function else None

    def uuids(self) -> list[str] | None:
        """Return the visible GPUs, by ordinal, or None until the program has initialised CUDA."""
        count, found = c_int(), []
        if self.cuDeviceGetCount(byref(count)):
            return None
        for ordinal in range(count.value):
            self.cuDeviceGetUuid(raw := ctypes.create_string_buffer(16), ordinal)
            found.append(format_uuid(raw.raw))
        return found

    def current_ordinal(self) -> int | None:
        """Return the GPU of this thread's context, or None if it has no context."""
        ordinal = c_int()
        return None if self.cuCtxGetDevice(byref(ordinal)) else ordinal.value

    def health(self) -> Health:
        """Return the state of this thread's context, without a synchronisation that could spoil a capture."""
        free, total = c_size_t(), c_size_t()
        if result := self.true_memory(byref(free), byref(total)):
            return Health(is_destroyed=result in STICKY)
        return Health(False, free.value, total.value)

    @contextlib.contextmanager
    def entered(self, ordinal: int) -> Iterator[bool]:
        """Make that GPU's primary context current for the block, if it exists. Yields whether it does."""
        active, context = c_int(), c_void_p()
        self.cuDevicePrimaryCtxGetState(ordinal, byref(c_uint()), byref(active))
        if not active.value or self.cuDevicePrimaryCtxRetain(byref(context), ordinal):
            yield False
            return
        with contextlib.ExitStack() as undo:
            undo.callback(self.cuDevicePrimaryCtxRelease_v2, ordinal)
            if is_current := not self.cuCtxPushCurrent_v2(context):
                undo.callback(self.cuCtxPopCurrent_v2, byref(c_void_p()))
            yield is_current

    def idle_pool_bytes(self, ordinal: int) -> int:
        """Return what the GPU's stream-ordered pools hold and do not use."""
        return sum(self._idle_bytes(pool) for pool in self._pools(ordinal))

    def trim_pools(self, ordinal: int) -> None:
        for pool in self._pools(ordinal):
            if self._idle_bytes(pool):
                self.cuCtxSynchronize()  # a free counts only once the host has seen it complete
                self.cuMemPoolTrimTo(pool, 0)

    def _pools(self, ordinal: int) -> set[int]:
        found = set()
        for name in ("cuDeviceGetDefaultMemPool", "cuDeviceGetMemPool"):  # absent before CUDA 11.2
            pool, get = c_void_p(), getattr(self, name, None)
            if get is not None and not get(byref(pool), ordinal) and pool.value:
                found.add(pool.value)
        return found

    def _idle_bytes(self, pool: int) -> int:
        reserved, used = c_uint64(), c_uint64()
        for attribute, figure in ((_POOL_RESERVED_BYTES, reserved), (_POOL_USED_BYTES, used)):
            if self.cuMemPoolGetAttribute(pool, attribute, byref(figure)):
                return 0
        return max(0, reserved.value - used.value)
