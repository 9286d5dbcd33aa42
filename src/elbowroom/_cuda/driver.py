"""The driver calls that the Executor makes itself, so that they are the same for every framework."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from elbowroom._cuda.loaded_driver import SONAME, STICKY

LEGACY_STREAM = 1
NOT_READY = 600
_ADDRESS, _SIZE = POINTER(c_void_p), POINTER(c_size_t)

# These return at once, so they keep the GIL, as they do in the frameworks: handing it over costs more.
_QUICK = {
    "cuCtxGetCurrent": (_ADDRESS,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_ADDRESS,),
    "cuEventQuery": (c_void_p,),
    "cuStreamQuery": (c_void_p,),
    "cuPointerGetAttribute": (POINTER(c_uint), c_int, c_void_p),
}
_SLOW = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuCtxGetDevice": (POINTER(c_int),),
    "cuDevicePrimaryCtxRetain": (_ADDRESS, c_int),
    "cuMemGetInfo_v2": (_SIZE, _SIZE),
    "cuStreamCreate": (_ADDRESS, c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (_ADDRESS, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuMemHostAlloc": (_ADDRESS, c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemAllocAsync": (_ADDRESS, c_size_t, c_void_p),
    "cuMemFreeAsync": (c_void_p, c_void_p),
    "cuMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemcpyPeerAsync": (c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemAdvise": (c_void_p, c_size_t, c_int, c_int),
    "cuMemPrefetchAsync": (c_void_p, c_size_t, c_int, c_void_p),
}


class DriverError(RuntimeError):
    """Its text has the driver's name for the error, by which `classify` knows it."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.is_sticky = code in STICKY


class Driver:
    """Each call is an attribute that returns the driver's code."""

    def __init__(self) -> None:
        self.library, self._holding_the_gil = ctypes.CDLL(SONAME), ctypes.PyDLL(SONAME)

    def __getattr__(self, name: str) -> Callable[..., int]:
        function: Any = (self._holding_the_gil if name in _QUICK else self.library)[name]
        function.argtypes = _QUICK.get(name) or _SLOW[name]
        vars(self)[name] = function
        return function  # type: ignore[no-any-return]

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self, name)(*arguments):
            raise self.error(name, code)

    def create(self, name: str, *arguments: object) -> int:
        """For a call whose first parameter receives a handle or an address."""
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made.value or 0

    def error(self, name: str, code: int) -> DriverError:
        self.cuGetErrorName(code, byref(text := c_char_p()))
        return DriverError(f"{name} failed with {(text.value or b'error %d' % code).decode()}", code)


@functools.cache
def load() -> Driver:
    """Raises OSError if there is none."""
    return Driver()
