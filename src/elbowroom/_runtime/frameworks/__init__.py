"""One adapter for each array library, for `available`, `retry_on_oom` and the Executor."""

from __future__ import annotations

import contextlib
import sys

from elbowroom._runtime.frameworks.base import Framework, Pool
from elbowroom._runtime.frameworks.cupy import CuPy
from elbowroom._runtime.frameworks.jax import Jax
from elbowroom._runtime.frameworks.numba import Numba
from elbowroom._runtime.frameworks.numpy import NumPy
from elbowroom._runtime.frameworks.raw import Raw
from elbowroom._runtime.frameworks.torch import Torch
from elbowroom._runtime.reachable import by_type

NUMPY, TORCH, CUPY, JAX, NUMBA, RAW = NumPy(), Torch(), CuPy(), Jax(), Numba(), Raw()

_FOR_GPUS = (CUPY, TORCH, JAX)
_on_gpus: tuple[Framework, ...] = ()


def of(value: object) -> Framework | None:
    """Return the library whose array the value is, if any."""
    return of_type(type(value))


@by_type
def of_type(kind: type) -> Framework | None:
    return next(
        (each for each in (NUMPY, TORCH, CUPY, JAX, RAW) if each.is_loaded() and each.owns(kind)), None
    )


def caches(ordinal: int) -> Pool:
    """Return the sum of the pools that can be emptied, on the GPU whose context is current."""
    held_bytes = idle_bytes = 0
    for each in (TORCH, CUPY, NUMBA):
        with contextlib.suppress(Exception):  # unlike any version that we know: the others still count
            if each.is_loaded():
                pool = each.pool(ordinal)
                idle_bytes += max(0, pool.idle_bytes - each.private_pool_bytes(ordinal))
                held_bytes += pool.held_bytes
    return Pool(held_bytes, idle_bytes)


def is_capturing() -> bool:
    """Return whether this thread is recording a graph. It must have a context, or asking would make one."""
    for each in (TORCH, CUPY):
        with contextlib.suppress(Exception):
            if each.is_loaded() and each.is_capturing():
                return True
    return False


def on_gpus() -> tuple[Framework, ...]:
    """Return the loaded libraries that use GPUs. Each task asks several times, so the answer is kept."""
    global _on_gpus
    for each in _FOR_GPUS:
        if each.name in sys.modules and each not in _on_gpus and each.is_loaded() and each.uses_gpus():
            _on_gpus = tuple(other for other in _FOR_GPUS if other is each or other in _on_gpus)
    return _on_gpus


def uses_legacy_stream(on_gpus: tuple[Framework, ...]) -> bool:
    """Return whether the program may be using the default stream, through a library that we cannot steer."""
    return not on_gpus or "numba.cuda" in sys.modules
