"""Counts the arrays that tasks have returned, for as long as they live."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from elbowroom._executor.arguments import Contents
from elbowroom._executor.call import Call
from elbowroom._executor.deferred_calls import DeferredCalls
from elbowroom._executor.policy.model import DeviceBudget
from elbowroom._runtime import frameworks
from elbowroom._runtime.frameworks.base import Framework
from elbowroom._runtime.reachable import reachable


class ResultArray(NamedTuple):
    owner: Any
    size_bytes: int


def find(result: Any, call: Call, ordinal: int | None) -> list[ResultArray]:
    """Return the memory of a result's arrays on the device, except views of the call's arguments."""
    if not (arrays := Contents((result,)).arrays):
        return []
    found = {}
    with contextlib.suppress(Exception):  # a subclass that will not say is no reason to fail the task
        for framework, array in arrays:
            if framework.ordinal(array) == ordinal:
                owner, size_bytes = framework.owner(array)
                found[id(owner)] = ResultArray(owner, size_bytes)
        for framework, array in call.arrays:
            found.pop(id(framework.owner(array)[0]), None)
    return list(found.values())


def to_hand_over(result: Any) -> list[tuple[Framework, Any]]:
    """Return all of a result's arrays, those in the attributes of objects included."""
    contents = Contents((result,), thorough=True)
    seen: set[int] = set()
    held = (each for root in contents.objects for each in reachable(root, frameworks.of, seen))
    return contents.arrays + [(framework, each) for each in held if (framework := frameworks.of(each))]


class LiveResults:
    """Holds a weak reference to the memory of each result, to learn when that is freed."""

    def __init__(self, deferred: DeferredCalls) -> None:
        self._deferred = deferred
        self._alive: dict[int, object] = {}

    def track(self, owner: object, budget: DeviceBudget, on_death: Callable[[], None]) -> bool:
        """Return whether it is newly tracked. Run the deferred calls first, since ids are reused."""
        if (key := id(owner)) in self._alive:
            return False

        def forget() -> None:
            del self._alive[key]
            on_death()

        def defer(_: object) -> None:
            self._deferred.pending.append(forget)
            if budget.waits or not budget.admitted:  # else the next task to end will see it
                self._deferred.wake()

        with contextlib.suppress(TypeError):  # it can have no weak reference
            self._alive[key] = weakref.ref(owner, defer)
        return key in self._alive
