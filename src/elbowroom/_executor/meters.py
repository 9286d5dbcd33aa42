"""Measures one call's memory. No counter is reset, so the program's own readings stay true."""

from __future__ import annotations

from elbowroom._executor.device import Device
from elbowroom._runtime.frameworks.base import Meter


class Measurement:
    """One call's peak: from the frameworks' per-thread meters, or else its share of the device's growth."""

    def __init__(self, device: Device, meters: list[Meter]) -> None:
        self._device, self._meters = device, meters
        self._base_bytes = device.used_bytes()
        self._level_bytes, self._high_water_bytes = device.high_water_bytes(self._base_bytes)
        self.seen_bytes = 0

    @property
    def is_sampled(self) -> bool:
        return not self._meters

    def sample(self, used_bytes: int, concurrent_tasks: int) -> int:
        self.seen_bytes = max(self.seen_bytes, (used_bytes - self._base_bytes) // concurrent_tasks)
        return self.seen_bytes

    def stop(self, concurrent_tasks: int) -> tuple[int, int]:
        """Return the least and the most that the peak can have been."""
        bounds = [meter.stop() for meter in self._meters]
        if any(most_bytes for _, most_bytes in bounds):
            return sum(least for least, _ in bounds), sum(most for _, most in bounds)
        self.sample(used_bytes := self._device.used_bytes(), concurrent_tasks)
        if (high_water_bytes := self._device.high_water_bytes(used_bytes)[1]) > self._high_water_bytes:
            self.seen_bytes = max(self.seen_bytes, (high_water_bytes - self._level_bytes) // concurrent_tasks)
        return self.seen_bytes if concurrent_tasks == 1 else 0, self.seen_bytes
