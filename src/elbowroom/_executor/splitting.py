"""Runs a call in parts, one after another.

If a part runs out of memory the whole call begins again in smaller ones, since it may have been writing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from elbowroom._executor.arguments import PLAIN, Contents
from elbowroom._executor.call import Call
from elbowroom._executor.policy.model import Mode
from elbowroom._runtime import frameworks
from elbowroom._runtime.frameworks.base import Framework

_DEEPEST = 24


def run(call: Call, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Run the call in parts. It notes in the call how a next attempt should divide, and whether it can."""
    return _run_part(call, positional, named, 0, max(call.split_depth, 1), call.oversize)


def _run_part(
    call: Call, arguments: tuple[Any, ...], named: dict[str, Any], level: int, depth: int, oversize: float
) -> Any:
    call.split_depth, call.may_split = level + 1, level >= depth and oversize <= 1
    if not call.may_split:
        if level < _DEEPEST and (parts := _divide(call, arguments)):
            results = [
                _run_part(call, part, named, level + 1, depth, oversize / len(parts)) for part in parts
            ]
            call.may_split = False
            return (call.options.combine or _concatenate)(results)
        if oversize > 1:
            raise MemoryError("split= cannot divide it into parts that fit")
    return call.function(*arguments, **named)


def _divide(call: Call, arguments: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Return the parts, or none if one of them is the whole again, as when a single row is halved."""
    assert call.options.divide
    parts = [each if type(each) is tuple else (each,) for each in call.options.divide(*arguments) or ()]
    if len(parts) < 2 or _outline(arguments) in map(_outline, parts):
        return []
    _check_that_writes_land(call, arguments, parts)
    return parts


def _check_that_writes_land(call: Call, arguments: tuple[Any, ...], parts: list[tuple[Any, ...]]) -> None:
    """Raise unless the parts view all of each written array: a write to a copy would be silently lost."""
    for use in call.uses:
        framework = use.record.layout.framework
        if use.mode is Mode.READ or framework is frameworks.RAW:  # its views are of types that we cannot see
            continue
        whole_bytes = min(use.record.size_bytes, _viewed_bytes(framework, use.array, arguments))
        if _viewed_bytes(framework, use.array, parts) < whole_bytes:
            raise ValueError(
                f"split= gave {call.name}() a copy, or only some, of an array that it writes to a handle;"
                " divide that into slices, which are views"
            )


def _viewed_bytes(framework: Framework, array: Any, values: Iterable[Any]) -> int:
    arrays = Contents(values, thorough=True).arrays
    return sum(framework.size_bytes(each) for _, each in arrays if framework.shares_memory(each, array))


def _outline(arguments: tuple[Any, ...]) -> list[object]:
    return [
        each
        if type(each) in PLAIN
        else getattr(each, "shape", len(each) if hasattr(each, "__len__") else id(each))
        for each in arguments
    ]


def _concatenate(results: list[Any]) -> Any:
    first = results[0]
    if all(each is None for each in results):
        return None
    if (framework := frameworks.of(first)) and first.shape:
        return framework.concatenate(results)
    if isinstance(first, list):
        return [item for each in results for item in each]
    raise TypeError(
        f"the parts returned {type(first).__name__}, which cannot be joined; give split=(divide, combine)"
    )
