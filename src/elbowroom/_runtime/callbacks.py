"""Keeps the `on_pressure` callbacks, which free the program's own caches."""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable
from types import BuiltinMethodType, MethodType
from typing import TypeVar

from elbowroom._runtime.arguments import name_of

_Callback = TypeVar("_Callback", bound=Callable[[], object])

registered: list[_Entry] = []  # helper.py reads this from the shim's thread, with no lock
_registering = threading.RLock()


def on_pressure(callback: _Callback) -> _Callback:
    """Have `callback()` called when GPU memory runs out and the frameworks' own caches are not enough.

    It should drop references to GPU memory, and may be called on any thread. A bound method does not keep
    its object alive. Registering it again does nothing. Returns `callback`, so it serves as a decorator.
    """
    _check(callback)
    with _registering:
        if not any(entry.is_for(callback) for entry in list(registered)):
            registered.append(_Entry(callback))
    return callback


def _check(callback: object) -> None:
    if not callable(callback):
        raise TypeError(
            f"on_pressure needs something to call, not {type(callback).__name__};"
            " write on_pressure(cache.clear), with no brackets after clear"
        )
    name = name_of(callback)
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(callback) for test in lazy):
        raise TypeError(f"calling {name}() would not run its body; give on_pressure a plain function")
    try:
        # A decorator may supply the arguments of the function that it wraps.
        inspect.signature(callback, follow_wrapped=False).bind()
    except ValueError:  # many built-in methods have no signature
        pass
    except TypeError as error:
        raise TypeError(
            f"on_pressure calls {name}() with no arguments, but it is {error};"
            " pass a bound method, a lambda or a functools.partial"
        ) from None


class _Entry:
    """One callback. Only its first exception is raised, so the guard and `retry_on_oom` report one in all."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self.__qualname__ = name_of(callback)
        self._has_raised = False
        self._resolve = _weakly(callback, self._forget) or (lambda: callback)

    def __call__(self) -> None:
        try:
            if (callback := self._resolve()) is not None:
                callback()
        except Exception:
            if not self._has_raised:
                self._has_raised = True
                raise

    def is_for(self, callback: object) -> bool:
        held = self._resolve()
        # Each `cache.clear` is a new object. Other callables may define equality as they please.
        return held is callback or (isinstance(callback, MethodType | BuiltinMethodType) and callback == held)

    def _forget(self, _: object, entries: list[_Entry] = registered) -> None:
        """Remove the entry. It takes no lock and reads no global, as the collector calls it anywhere."""
        if self in entries:
            entries.remove(self)


def _weakly(
    method: Callable[[], object], forget: Callable[[object], None]
) -> Callable[[], Callable[[], object] | None] | None:
    """Return a weak reference to a bound method, if it can have one: a discarded model must not live on."""
    if not isinstance(method, MethodType | BuiltinMethodType):
        return None

    def resolve() -> Callable[[], object] | None:
        if (owner := reference()) is None:
            return None
        return getattr(owner, name) if function is None else MethodType(function, owner)

    with contextlib.suppress(TypeError, AttributeError):  # a plain dict or list has no weak references
        name, function = method.__name__, getattr(method, "__func__", None)
        reference = weakref.ref(method.__self__, forget)
        if resolve() == method:
            return resolve
    return None
