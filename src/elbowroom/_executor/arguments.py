"""Finds the arrays and handles in a call's arguments, or in its result."""

from __future__ import annotations

import copy
import gc
import itertools
import sys
from collections.abc import Callable, Collection, Iterable
from types import MethodType
from typing import Any, NoReturn

from elbowroom._executor.policy.model import HandleRecord, Mode
from elbowroom._runtime import frameworks
from elbowroom._runtime.frameworks.base import Framework
from elbowroom._runtime.reachable import PLAIN as PLAIN

Container = list[Any] | tuple[Any, ...] | dict[Any, Any]

_DEPTH, _THOROUGH_DEPTH = 3, 100
_SHORT, _SAMPLES = 64, 8  # a longer container is taken to hold no array if so many of its items hold none
_BUILT_IN = frozenset({list, tuple, dict})
ONLY_AS_ARGUMENT = (
    "it becomes an array only as an argument of submit or map, on its own or in a list, tuple or dict"
)


class NoArray:
    """A base for objects that are easily mistaken for arrays. Using one as an array raises `_WHY`."""

    __slots__ = ()
    _WHY = ""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(self._WHY)

    __array__ = __getitem__ = __setitem__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse


class RecordOwner(NoArray):
    """Keeps a record's data alive, and frees it when dropped. It is a handle, or a reduction's buffer."""

    def __init__(self, frontend: object, record: HandleRecord, free: Callable[[HandleRecord], None]) -> None:
        self._frontend, self._record, self._free, self._is_freed = frontend, record, free, False

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not (self._is_freed or is_finalizing()):  # by then, the modules may have been emptied
            self._free(self._record)


class Access(NoArray):
    """A handle, and what a task will do with it. The task gets an array in its place."""

    __slots__ = ("handle", "identity", "mode", "operation")
    _WHY = f"a handle's read, write or reduce is no array yet: {ONLY_AS_ARGUMENT}"

    def __init__(self, handle: RecordOwner, mode: Mode, operation: Any = None, identity: Any = None) -> None:
        self.handle, self.mode, self.operation, self.identity = handle, mode, operation, identity

    def __repr__(self) -> str:
        mode = f"reduce({self.operation!r})" if self.mode is Mode.CONTRIBUTE else self.mode.name.lower()
        return f"{self.handle!r}.{mode}"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a handle's read, write or reduce has no {name!r}: {ONLY_AS_ARGUMENT}")

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("read and write take no parentheses; pass one to a task, or use get() or put()")


class Contents:
    """The arrays and handles within some values. Long containers are only sampled, unless `thorough`.

    Missing an array only worsens an estimate, but missing a handle would be wrong.
    """

    __slots__ = ("_seen", "accesses", "arrays", "has_bare_reduce", "number", "objects")

    def __init__(self, values: Iterable[Any], *, thorough: bool = False) -> None:
        self.arrays: list[tuple[Framework, Any]] = []
        self.accesses: list[Access] = []
        self.objects: list[Any] = []  # of any other type, if it is thorough
        self.has_bare_reduce = False  # `handle.reduce`, where `handle.reduce(...)` was meant
        self.number = 0  # the largest integer or length
        self._seen: set[int] | None = set() if thorough else None
        self.add(values)

    def add(self, values: Iterable[Any], depth: int = 0) -> None:
        for value in values:
            kind = type(value)
            if kind is int:
                if value > self.number:
                    self.number = min(value, 1 << 62)
            elif kind in PLAIN:
                continue
            elif kind is Access:
                self.accesses.append(value)
            elif kind is MethodType:
                self.has_bare_reduce |= isinstance(value.__self__, NoArray) and value.__name__ == "reduce"
            elif framework := frameworks.of(value):
                self.arrays.append((framework, value))
            elif isinstance(value, list | tuple | dict):
                self._enter(value, depth)
            elif self._seen is not None:
                self.objects.append(value)

    def _enter(self, container: Container, depth: int) -> None:
        items, seen = _items(container), self._seen
        if seen is None:
            if depth >= _DEPTH:
                return
            is_plain = len(items) > _SHORT and self._samples_are_plain(container, depth)
        else:
            if depth >= _THOROUGH_DEPTH or id(container) in seen:
                return
            seen.add(id(container))
            is_plain = len(items) > _SHORT and _is_plain(items)
        self.number = max(self.number, len(items))
        if not is_plain:
            self.add(tuple(items), depth + 1)

    def _samples_are_plain(self, container: Container, depth: int) -> bool:
        samples = Contents(())
        if isinstance(container, dict):
            samples.add(tuple(itertools.islice(container.values(), _SAMPLES)), depth + 1)
        else:
            samples.add(container[:: len(container) // _SAMPLES], depth + 1)
        return not (samples.arrays or samples.accesses)


def _is_plain(items: Collection[Any]) -> bool:
    """Return whether these are only numbers and text in built-in containers, taking a level at a time."""
    for _ in range(_DEPTH + 1):
        if (kinds := set(map(type, items))) <= PLAIN:
            return True
        if not kinds <= PLAIN | _BUILT_IN:
            return False
        items = gc.get_referents(*items)
    return False


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return the value with `change` applied to each leaf. An unchanged container is the same object."""
    return _replaced(value, change, {}, 0)


def _replaced(value: Any, change: Callable[[Any], Any], done: dict[int, Any], depth: int) -> Any:
    if not isinstance(value, list | tuple | dict):
        return change(value)
    if id(value) in done:
        return done[id(value)]
    if depth >= _THOROUGH_DEPTH or _is_plain(items := tuple(_items(value))):
        return value
    done[id(value)] = value  # if it holds itself
    changed = [_replaced(item, change, done, depth + 1) for item in items]
    if any(new is not old for new, old in zip(changed, items, strict=True)):
        done[id(value)] = _refilled(value, changed)
    return done[id(value)]


def _refilled(container: Container, items: list[Any]) -> Any:
    if not isinstance(container, dict):
        return getattr(type(container), "_make", type(container))(items)
    like = copy.copy(container)  # a defaultdict keeps its default
    for key, item in zip(container, items, strict=True):
        like[key] = item
    return like


def _items(container: Container) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container
