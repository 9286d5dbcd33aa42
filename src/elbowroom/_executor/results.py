"""Counts the arrays that tasks have returned, for as long as they live."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, NamedTuple

from elbowroom._executor import frameworks
from elbowroom._executor.arguments import Contents
from elbowroom._executor.call import Call
from elbowroom._executor.deferred_calls import Mailbox
from elbowroom._executor.frameworks.base import Framework
from elbowroom._executor.policy.device_budget import Lane
from elbowroom._runtime.reachable import reachable


class Found(NamedTuple):
    owner: Any
    size_bytes: int


def find(result: Any, call: Call, ordinal: int | None) -> list[Found]:
    """Those on the device, less views of its arguments."""
    if not (arrays := Contents((result,)).arrays):
        return []
    found = {}
    with contextlib.suppress(Exception):  # a subclass that will not say is no reason to fail the task
        for framework, array in arrays:
            if framework.ordinal(array) == ordinal:
                owner, size_bytes = framework.owner(array)
                found[id(owner)] = Found(owner, size_bytes)
        for framework, array in call.arrays:
            found.pop(id(framework.owner(array)[0]), None)
    return list(found.values())


def to_hand_over(result: Any) -> list[tuple[Framework, Any]]:
    """Return all of a result's arrays, those in the attributes of objects included."""
    contents = Contents((result,), thorough=True)
    seen: set[int] = set()
    held = (each for root in contents.objects for each in reachable(root, frameworks.of, seen))
    return contents.arrays + [(framework, each) for each in held if (framework := frameworks.of(each))]


class Results:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._alive: dict[int, object] = {}

    def count(self, found: Found, lane: Lane) -> None:
        """Under the engine's lock, with the mailbox just emptied."""
        if (key := id(found.owner)) in self._alive:
            return
        forget = functools.partial(self._forget, key, lane, found.size_bytes)
        with contextlib.suppress(TypeError):  # it can have no weak reference
            self._alive[key] = weakref.ref(found.owner, lambda _: self._on_death(forget, lane))
            lane.result_bytes += found.size_bytes

    def _on_death(self, forget: functools.partial[None], lane: Lane) -> None:
        self._mailbox.errands.append(forget)
        if lane.waits or not lane.admitted:  # else the next task to end will see it
            self._mailbox.ring()

    def _forget(self, key: int, lane: Lane, size_bytes: int) -> None:
        del self._alive[key]
        lane.result_bytes -= size_bytes
        lane.releases += 1
