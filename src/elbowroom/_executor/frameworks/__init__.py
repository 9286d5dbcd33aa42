"""The array libraries, each behind one adapter."""

from __future__ import annotations

import sys

from elbowroom._executor.frameworks.base import Framework
from elbowroom._executor.frameworks.cupy import CuPy
from elbowroom._executor.frameworks.jax import Jax
from elbowroom._executor.frameworks.numpy import NumPy
from elbowroom._executor.frameworks.raw import Bare
from elbowroom._executor.frameworks.torch import Torch

NUMPY, TORCH, CUPY, JAX, BARE = NumPy(), Torch(), CuPy(), Jax(), Bare()

_MOST_TYPES = 4096
_FOR_GPUS = (CUPY, TORCH, JAX)
_by_type: dict[type, Framework | None] = {}
_on_gpus: tuple[Framework, ...] = ()


def of(value: object) -> Framework | None:
    """The library whose array it is."""
    try:
        return _by_type[kind := type(value)]
    except KeyError:
        pass
    if len(_by_type) > _MOST_TYPES:  # some programs make classes without end
        _by_type.clear()
    loaded = (each for each in (NUMPY, TORCH, CUPY, JAX, BARE) if each.is_loaded())
    found = _by_type[kind] = next((each for each in loaded if each.owns(kind)), None)
    return found


def on_gpus() -> tuple[Framework, ...]:
    """It is asked several times for each task, so those that have been found are not looked at again."""
    global _on_gpus
    for each in _FOR_GPUS:
        if each.name in sys.modules and each not in _on_gpus and each.is_loaded() and each.uses_gpus():
            _on_gpus = tuple(other for other in _FOR_GPUS if other is each or other in _on_gpus)
    return _on_gpus


def uses_legacy_stream(on_gpus: tuple[Framework, ...]) -> bool:
    """Whether the program may be working on the default stream, through something that we cannot redirect."""
    return not on_gpus or "numba.cuda" in sys.modules
