"""Wraps a function so that, in a Ray worker, nothing of it is imported before its job has a GPU.

Unpickling a function imports its module, which may load CUDA and even choose a GPU.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

import ray

from elbowroom._base.errors import UserError
from elbowroom._ray.task_job import admitted
from elbowroom._runtime.guard import load_shim

Function = Callable[..., Any]
_pickling = threading.local()


class _LazyFunction:
    def __init__(self, function: Function | None = None, pickled: bytes = b"") -> None:
        self.function, self._pickled = function, pickled

    def load(self) -> Function:
        self.function = self.function or ray.cloudpickle.loads(self._pickled)
        return self.function

    def __reduce__(self) -> tuple[Any, ...]:
        if self.function is None:
            return _unpickle, (self._pickled,)
        if getattr(_pickling, "is_under_way", False):  # a task that calls itself, or another such
            return _LazyFunction, (), {"function": self.function}
        _pickling.is_under_way = True
        try:
            return _unpickle, (ray.cloudpickle.dumps(self.function),)
        finally:
            _pickling.is_under_way = False


def _unpickle(pickled: bytes) -> _LazyFunction:
    """Load the shim in a worker now: Ray unpickles the arguments next, and those may import a framework."""
    if ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        with contextlib.suppress(UserError, OSError):  # said later, if this is the process that runs it
            load_shim()
    return _LazyFunction(pickled=pickled)


def governed(function: Function) -> Function:
    if inspect.isclass(function) or not callable(function):
        raise TypeError(
            f"{function!r} is not a function; in an actor or a Trainable class, keep Ray's own"
            " num_gpus, and call elbowroom.guard() first"
        )
    lazy = _LazyFunction(function)
    name = getattr(function, "__name__", type(function).__name__)
    family = f"{getattr(getattr(function, '__code__', None), 'co_filename', '')}:{name}"

    def call(*args: Any, **kwargs: Any) -> Any:
        with admitted(name, family, (args, kwargs)):
            return lazy.load()(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        with admitted(name, family, (args, kwargs)):
            return (yield from lazy.load()(*args, **kwargs))

    # Not `functools.wraps`: the original, and its annotations and defaults, would travel with it.
    wrapper: Any = generate if inspect.isgeneratorfunction(function) else call
    wrapper.__name__, wrapper.__qualname__, wrapper.__doc__ = name, name, function.__doc__
    wrapper.__signature__ = inspect.Signature(
        [
            inspect.Parameter(
                each.name, each.kind, default=each.empty if each.default is each.empty else None
            )
            for each in inspect.signature(function).parameters.values()
        ]
    )
    return wrapper  # type: ignore[no-any-return]
