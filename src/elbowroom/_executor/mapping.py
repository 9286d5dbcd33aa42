"""`map`: results in order, with a bounded number of tasks ahead if that is asked for."""

from __future__ import annotations

import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any


def run(
    submit: Callable[[tuple[Any, ...]], Future[Any]],
    arguments: Iterator[tuple[Any, ...]],
    timeout: float | None,
    buffersize: int | None,
) -> Iterator[Any]:
    if buffersize is not None and operator.index(buffersize) < 1:
        raise ValueError("buffersize must be None or > 0")
    deadline = None if timeout is None else time.monotonic() + timeout
    futures = deque(map(submit, itertools.islice(arguments, buffersize)))
    return _results(futures, map(submit, arguments) if buffersize else None, deadline)


def _results(
    futures: deque[Future[Any]], later: Iterator[Future[Any]] | None, deadline: float | None
) -> Iterator[Any]:
    """Yield the results in order. No variable holds one, so the caller can free each as it comes."""
    try:
        while futures:
            if deadline is not None or later:
                futures[0].exception(None if deadline is None else deadline - time.monotonic())
            if later:
                futures.extend(itertools.islice(later, 1))
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()
