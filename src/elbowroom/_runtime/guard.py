"""Puts the shim in front of the driver, from inside a process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import warnings
from pathlib import Path

from elbowroom._base.errors import UserError
from elbowroom._base.sizes import MIB
from elbowroom._base.units import MOST_OVERFLOW_PERCENT, size_argument
from elbowroom._config import settings
from elbowroom._cuda import probe, simulator
from elbowroom._cuda.driver import SONAME, Driver, loaded
from elbowroom._platform import native, paths
from elbowroom._protocol import starter

_TOO_LATE = (
    "the CUDA driver is loaded already. Call elbowroom.guard() before importing torch, cupy, numba or jax"
    " (in a notebook, restart the kernel first), or start the program with `elbowroom run`"
)
_CANNOT_OVERFLOW = "guard(overflow=) has no effect with no-park or several GPUs, whose memory cannot move."


def guard(*, overflow: int | str | None = None) -> bool:
    """Rescue CUDA calls that run out of memory while this process's own caches hold some.

    Call it before importing a GPU library. At its first use of a GPU the process joins the governor, or
    starts one, and so waits for memory that others hold.
    With `overflow`, up to that much may live in host RAM if the process outgrows the GPU: a number of
    bytes, or a size like `"8G"` or `"50%"`.
    Returns whether the guard is on; if it is not, a warning says why. Calling it again does no harm.
    """
    limit = None if overflow is None else size_argument("overflow", overflow, MIB, MOST_OVERFLOW_PERCENT)
    try:
        shim = load_shim()
        shim.elbowroom_set_starter(os.fsencode(starter.command()))
        if limit and native.NO_PARK_VARIABLE in os.environ:
            warnings.warn(_CANNOT_OVERFLOW, RuntimeWarning, stacklevel=2)
        elif limit:
            shim.elbowroom_allow_overflow(*limit)
    except (UserError, OSError) as why:
        warnings.warn(f"elbowroom.guard() is off: {why}.", RuntimeWarning, stacklevel=2)
        return False
    return True


def load_shim() -> Driver:
    """Load the shim. It joins a governor that is running, but starts none."""
    if sys.platform != "linux":
        raise UserError("it works on Linux only")
    shim = loaded()
    if shim and not shim.is_shim:
        raise UserError(_TOO_LATE)
    chosen = settings.for_guard(os.environ)
    simulated = chosen.simulated_gpus
    found = paths.find(os.environ, simulated)
    if not shim:
        if chosen.options.no_park:
            os.environ[native.NO_PARK_VARIABLE] = "1"
        path = _simulated_driver(simulated, found.runtime) if simulated else _real_driver()
        links = native.links(found.runtime, path)
        ctypes.CDLL(f"{links}/{SONAME}")
        with contextlib.suppress(OSError):  # the machine may have no NVML
            ctypes.CDLL(f"{links}/{native.NVML}")
        if not (shim := loaded()) or not shim.is_shim:  # another thread got to the driver first
            raise UserError(_TOO_LATE)
    shim.elbowroom_join(os.fsencode(found.notify_socket))
    return shim


def _real_driver() -> str:
    # Loading it here to learn its path would give it the name that the shim must have.
    found = probe.probe(initialise=False, environ=native.without_shim(os.environ))
    if not found.path:
        raise UserError(f"there is no CUDA driver to guard ({found.fault})")
    return os.path.abspath(found.path)


def _simulated_driver(gpus: tuple[int, ...], runtime: str) -> str:
    os.environ.update(simulator.environment(gpus, Path(runtime)))
    return str(simulator.libraries() / SONAME)
