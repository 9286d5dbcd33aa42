"""The Python side of native/hooks, and of the shim's task_wait.c."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_void_p, py_object
from typing import Any

from elbowroom._base.errors import UserError
from elbowroom._cuda import abi, driver

_SET_HANDLER, _GET_HANDLER, _DEFAULT_HANDLER = 304, 305, 306  # in NumPy's C API, from version 1.22
_HANDLER_CAPSULE = b"mem_handler"


class Watch(abi.TaskWatch):
    """What one worker's task holds and may hold, and the callbacks of its allocator hooks."""

    task = 0  # its number; C has no need of it

    def attach(
        self,
        before_growth: Callable[[int], None],
        on_pool_growth: Callable[[int], None],
        after_failure: Callable[[int, int], bool],
    ) -> None:
        """Have the calling thread's allocations call these."""
        self.before_growth = abi.GrowthCallback(before_growth)
        self.on_pool_growth = abi.GrowthCallback(on_pool_growth)
        self.after_failure = abi.FailureCallback(after_failure)
        if library := _library():
            library.hooks_watch_thread(byref(self))

    def detach(self) -> None:
        if library := _library():
            library.hooks_watch_thread(None)
        self.before_growth = self.on_pool_growth = abi.GrowthCallback()
        self.after_failure = abi.FailureCallback()


def set_shim_slot(slot: abi.TaskSlot | None) -> bool:
    """Give the shim a slot in which to post this thread's failed calls. Returns False if there is no shim."""
    if function := getattr(driver.loaded(), "elbowroom_set_task_slot", None):
        function(byref(slot) if slot else None)
    return bool(function)


@functools.cache
def wrap_torch_cuda() -> bool:
    return bool((library := _library()) and library.hooks_wrap_torch_cuda())


@functools.cache
def wrap_torch_host() -> bool:
    return bool((library := _library()) and library.hooks_wrap_torch_host())


def wrap_numpy(numpy: Any) -> None:
    """Hook the calling thread's NumPy allocations, unless the program has set an allocator of its own."""
    if tuple(map(int, numpy.__version__.split(".")[:2])) < (1, 22) or not _library():
        return
    table, default, hooked = _numpy_handlers(numpy)
    if ctypes.PYFUNCTYPE(py_object)(table[_GET_HANDLER])() is default:
        ctypes.PYFUNCTYPE(py_object, py_object)(table[_SET_HANDLER])(hooked)


@functools.cache
def _numpy_handlers(numpy: Any) -> tuple[Any, object, object]:
    """Return NumPy's table of C functions, its default handler, and ours."""
    library, api = _library(), ctypes.pythonapi
    assert library
    unwrap = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", api))
    wrap = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", api))
    table = ctypes.cast(unwrap(numpy.empty.__self__._ARRAY_API, None), POINTER(c_void_p))
    default = ctypes.cast(table[_DEFAULT_HANDLER], POINTER(py_object))[0]
    # The capsule borrows its name, so that has to be NumPy's own, which outlives this module at exit.
    name = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", api))(default)
    library.hooks_wrap_numpy.restype = c_void_p
    hooked = library.hooks_wrap_numpy(c_void_p(unwrap(default, _HANDLER_CAPSULE)))
    return table, default, wrap(hooked, ctypes.cast(name, c_char_p), None)


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Return the compiled hooks, or None outside Linux."""
    from elbowroom._platform import native  # `retry_on_oom` has no need of it

    try:
        return ctypes.PyDLL(str(native.directory() / "libelbowroom-hooks.so"))
    except (OSError, UserError):
        return None
