"""Checks the arguments of `Executor` and of its `options`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex

from elbowroom._base.units import Size, size_argument

Function = Callable[..., Any]
Split = Function | tuple[Function, Function]


class Options(NamedTuple):
    memory: Size | None = None
    divide: Function | None = None
    combine: Function | None = None
    fallback: Function | None = None
    retry: bool | None = None

    @property
    def may_retry(self) -> bool:
        """Whether the function may be called again. To give `split` or `fallback` is to consent to that."""
        return bool(self.divide or self.fallback) if self.retry is None else self.retry

    def changed(
        self,
        memory: object = None,
        split: Split | None = None,
        fallback: Function | None = None,
        retry: bool | None = None,
    ) -> Options:
        """Return a copy with the given settings. Those that are None stay as they are."""
        options = self
        if memory is not None:
            options = options._replace(memory=size_argument("memory", memory, least_bytes=0))
        if split is not None:
            pair = split if isinstance(split, tuple) else (split,)
            if len(pair) not in (1, 2) or not all(map(callable, pair)):
                raise TypeError(f"split must be a function, or a pair (divide, combine), not {split!r}")
            options = options._replace(divide=pair[0], combine=pair[1] if len(pair) > 1 else None)
        if fallback is not None:
            if not callable(fallback):
                raise TypeError(f"fallback must be a function to call instead, not {type(fallback).__name__}")
            options = options._replace(fallback=fallback)
        if retry is not None:
            if not isinstance(retry, bool):
                raise TypeError(f"retry must be True or False, not {retry!r}")
            options = options._replace(retry=retry)
        return options


def check_max_workers(value: object) -> None:
    if value is None:
        return
    if not isinstance(value, SupportsIndex):
        is_device = str(value).startswith(("cpu", "cuda", "all"))
        hint = f"; for a device, write device={value!r}" if is_device else ""
        raise TypeError(f"max_workers must be a whole number, not {value!r}{hint}")
    if operator.index(value) <= 0:
        raise ValueError("max_workers must be greater than 0")


def in_bytes(size: Size, total_bytes: int) -> int:
    return size.bytes or int(size.fraction * total_bytes)
