"""Where tasks run: the host, or a GPU."""

from __future__ import annotations

import contextlib
import os
import sys
from ctypes import byref, c_int
from typing import NamedTuple

import psutil

from elbowroom._base.errors import UserError
from elbowroom._config import settings
from elbowroom._cuda import driver
from elbowroom._cuda.context import Gpu, open_gpu
from elbowroom._executor.external_pressure import ExternalPressure
from elbowroom._injected.helper import empty_caches
from elbowroom._platform.host import ProcessMemory
from elbowroom._runtime import device_names, frameworks
from elbowroom._runtime.guard import load_shim

_MARGIN, _GOVERNED_MARGIN = 1 / 16, 1 / 8  # for fragmentation; and so that a neighbour can grow at once


class MemoryReading(NamedTuple):
    available_bytes: int
    cached_bytes: int = 0
    outside_pools_bytes: int = 0  # a level that rises by what the libraries take for themselves
    uncertain_bytes: int = 0  # by how much the free memory changed during the reading

    @property
    def free_bytes(self) -> int:
        return self.available_bytes - self.cached_bytes


class Device:
    """The host as a device, and the interface that a GPU shares."""

    name = "cpu"
    gpu: Gpu | None = None
    ordinal: int | None = None
    pressure: ExternalPressure | None = None

    def __init__(self) -> None:
        self._memory, self._process = ProcessMemory(), psutil.Process()
        self.total_bytes = self._memory.read()[0]

    @property
    def is_parked(self) -> bool:
        return False

    @property
    def margin(self) -> float:
        return _GOVERNED_MARGIN if self.pressure and self.pressure.has_governor else _MARGIN

    def read(self) -> MemoryReading:
        return MemoryReading(self._memory.read()[1])

    def used_bytes(self) -> int:
        """Return a figure that rises by what tasks allocate. Only its changes mean anything."""
        return self._process.memory_info().rss

    def high_water_bytes(self, used_bytes: int) -> tuple[int, int]:
        """Return the use now, and its peak. The peak is never reset, since the program may read it too."""
        if sys.platform != "linux":
            return 0, 0
        import resource

        return used_bytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def health(self) -> driver.Health:
        return driver.Health()

    def trim(self) -> None:
        """Give back what the frameworks cache."""


class GpuDevice(Device):
    gpu: Gpu
    pressure: ExternalPressure

    def __init__(self, ordinal: int, capacity_bytes: int | None) -> None:
        self.name, self.ordinal, self.gpu = f"cuda:{ordinal}", ordinal, open_gpu(ordinal)
        self.total_bytes = min(self.gpu.total_bytes, capacity_bytes or self.gpu.total_bytes)
        self.pressure = ExternalPressure(ordinal)

    def read(self) -> MemoryReading:
        """Read the free and cached memory. The driver is asked twice, so that no block counts as both."""
        ordinal, pools = self.gpu.ordinal, {}
        with self.gpu:
            free_bytes, pooled_bytes = self._free_bytes(), self.gpu.cuda.idle_pool_bytes(ordinal)
            for framework in frameworks.on_gpus():
                with contextlib.suppress(Exception):  # unlike any that we know: the others still count
                    pools[framework] = framework.pool(ordinal)
            free_bytes, most_free_bytes = sorted((free_bytes, self._free_bytes()))
        jax = pools.pop(frameworks.JAX, None)
        if jax and jax.most_bytes is not None and not any(pool.held_bytes for pool in pools.values()):
            return MemoryReading(min(jax.most_bytes, free_bytes + jax.idle_bytes))
        cached_bytes = pooled_bytes + sum(pool.idle_bytes for pool in pools.values())
        held_bytes = sum(pool.held_bytes for pool in pools.values())
        return MemoryReading(
            free_bytes + cached_bytes, cached_bytes, -free_bytes - held_bytes, most_free_bytes - free_bytes
        )

    def _free_bytes(self) -> int:
        """Return the free memory less what has overflowed, which goes there first. It may be negative."""
        return self.gpu.memory()[0] - self.pressure.in_host_ram_bytes

    def used_bytes(self) -> int:
        """A cache that is emptied during the reading must not look like a task's growth."""
        reading = self.read()
        return -(reading.available_bytes + reading.uncertain_bytes)

    def high_water_bytes(self, used_bytes: int) -> tuple[int, int]:
        jax = frameworks.JAX
        return jax.high_water_bytes(self.gpu.ordinal) if jax in frameworks.on_gpus() else (0, 0)

    @property
    def is_parked(self) -> bool:
        return self.gpu.cuda.is_parked

    def health(self) -> driver.Health:
        return self.gpu.cuda.health()

    def trim(self) -> None:
        with self.gpu:
            empty_caches()
            self.gpu.cuda.trim_pools(self.gpu.ordinal)


def open_devices(device: object) -> list[Device]:
    """Open what `device=` names. Raises ValueError for no such device, and RuntimeError for no usable GPU."""
    is_all = isinstance(device, str) and device == "all"
    named = list(device) if isinstance(device, list | tuple) else [None if is_all else device]
    wanted = [device_names.parse(each) for each in named]
    if not wanted or (len(wanted) > 1 and not all(each.is_gpu for each in wanted)):
        raise ValueError(f'device must be "cpu", or one or more GPUs, not {device!r}')
    if not wanted[0].is_gpu:
        return [Device()]
    try:
        chosen = settings.load({}, os.environ)
    except UserError as why:
        raise RuntimeError(f"elbowroom.Executor(): {why}") from None
    try:
        count, current = _count_gpus(is_simulated=bool(chosen.simulated_gpus))
    except (OSError, UserError, driver.DriverError) as why:
        if device is None:
            return [Device()]
        raise RuntimeError(f'there is no GPU to be used ({why}); give device="cpu"') from None
    ordinals = (
        range(count) if is_all else [current if each.ordinal is None else each.ordinal for each in wanted]
    )
    device_names.check_exists(max(ordinals), count)
    return [GpuDevice(ordinal, chosen.capacity_bytes) for ordinal in dict.fromkeys(ordinals)]


def _count_gpus(*, is_simulated: bool) -> tuple[int, int]:
    """Return the number of GPUs, and the ordinal of this thread's."""
    if is_simulated and not driver.loaded():
        load_shim()
    cuda, count, current = driver.load(), c_int(), c_int()
    cuda.call("cuInit", 0)
    cuda.call("cuDeviceGetCount", byref(count))
    if not count.value:
        raise OSError("the driver lists none")
    if frameworks.TORCH.is_loaded() and frameworks.TORCH.module.cuda.is_initialized():
        return count.value, frameworks.TORCH.module.cuda.current_device()  # it may have no context yet
    cuda.cuCtxGetDevice(byref(current))
    return count.value, current.value
