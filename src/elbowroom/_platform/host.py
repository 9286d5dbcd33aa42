"""Host RAM and CPU load, within the cgroup's limits."""

from __future__ import annotations

import os
import sys
import time
from typing import NamedTuple

import psutil

from elbowroom._platform.cgroup import Limits

_WINDOW_SECONDS = 0.25  # the kernel counts in ticks, so a shorter one is mostly noise


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in os.uname().release.lower()


class _Counters(NamedTuple):
    at: float
    busy_seconds: float
    group_seconds: float | None


class Host:
    def __init__(self, now: float) -> None:
        self._limits = Limits()
        self._cpus = os.sched_getaffinity(0)
        self.cores = min(float(len(self._cpus)), self._limits.cores or len(self._cpus))
        self._counters = self._count(now)
        self._busy_cores = 0.0

    def memory(self) -> tuple[int, int]:
        """Return the total bytes of RAM, and the bytes available."""
        machine = psutil.virtual_memory()
        totals, available = zip((machine.total, machine.available), *self._limits.memory(), strict=True)
        return min(totals), min(available)

    def busy_cores(self, now: float) -> float:
        before = self._counters
        if (elapsed := now - before.at) >= _WINDOW_SECONDS:
            after = self._counters = self._count(now)
            spare = len(self._cpus) - (after.busy_seconds - before.busy_seconds) / elapsed
            if after.group_seconds is not None and before.group_seconds is not None:
                spare = min(spare, self.cores - (after.group_seconds - before.group_seconds) / elapsed)
            self._busy_cores = max(0.0, self.cores - spare)
        return self._busy_cores

    def _count(self, now: float) -> _Counters:
        times = psutil.cpu_times(percpu=True)
        ours = [times[cpu] for cpu in self._cpus if cpu < len(times)]
        busy_seconds = sum(cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq for cpu in ours)
        return _Counters(now, busy_seconds, self._limits.cpu_seconds())


class ProcessMemory:
    """The host memory that this process may use, on any platform."""

    def __init__(self) -> None:
        self._host = Host(time.monotonic()) if sys.platform == "linux" else None

    def read(self) -> tuple[int, int]:
        """Return the total, and what can still be allocated within the cgroup's limit and `ulimit -v`."""
        if self._host is None:
            return (machine := psutil.virtual_memory()).total, machine.available
        import resource  # Windows has none

        total_bytes, available_bytes = self._host.memory()
        if (limit_bytes := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            available_bytes = min(available_bytes, max(0, limit_bytes - psutil.Process().memory_info().vms))
        return total_bytes, available_bytes
