"""Copies a call's arguments, so that the trial run of `capacity()` leaves the program's own as they are."""

from __future__ import annotations

import concurrent.futures
import copy
import functools
import queue
import sys
import threading
import types
from typing import Any

from elbowroom._runtime.arguments import Arguments
from elbowroom._runtime.reachable import is_data, reachable
from elbowroom._runtime.retry import digests, models

# They hold no data of the call's, and cannot be copied.
_SHARED = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Event,
    threading.Barrier,
    threading.Semaphore,
    threading.local,
    concurrent.futures.Executor,
)


def copied(name: str, function: Any, arguments: Arguments) -> tuple[Any, Arguments]:
    """Return copies of the arguments, and of whatever is bound to the function."""
    memo: dict[int, Any] = {id(each): each for each in (sys.stdout, sys.stderr)}
    try:
        for value in reachable((function, arguments.positional, arguments.named), _is_leaf):
            if isinstance(value, _SHARED) or not is_data(type(value)):
                memo[id(value)] = value
            elif models.is_tensor(value) and not value.is_leaf:  # deepcopy refuses those
                memo[id(value)] = value.detach().clone().requires_grad_()
        return _copy_function(function, memo), copy.deepcopy(arguments, memo)
    except (TypeError, copy.Error) as error:
        raise TypeError(
            f"capacity() measures {name}() on a copy of its arguments, and they cannot be copied ({error});"
            " pass others like them, declare options(memory=), or ask after one such task has run"
        ) from error


def _copy_function(function: Any, memo: dict[int, Any]) -> Any:
    """Copy a function with what is bound to it. `deepcopy` would keep a method such as `array.sort`."""
    if type(function) is functools.partial:
        positional, named = copy.deepcopy((function.args, function.keywords), memo)
        return functools.partial(_copy_function(function.func, memo), *positional, **named)
    if isinstance(function, types.BuiltinMethodType) and is_data(type(owner := function.__self__)):
        return function if owner is None else getattr(copy.deepcopy(owner, memo), function.__name__)
    return copy.deepcopy(function, memo)


def _is_leaf(value: object) -> bool:
    return isinstance(value, (*_SHARED, queue.Queue)) or bool(digests.digester(type(value)))
