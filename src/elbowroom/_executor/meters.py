"""Measures one call's memory. No counter is reset, so the program's own readings stay true."""

from __future__ import annotations

from elbowroom._executor.device import Venue
from elbowroom._executor.frameworks.base import Meter


class Measurement:
    """A framework's meter can tell threads apart. Failing that, the device's level is shared out."""

    def __init__(self, venue: Venue, meters: list[Meter]) -> None:
        self._venue, self._meters = venue, meters
        self._base_bytes = venue.used_bytes()
        self._level_bytes, self._high_water_bytes = venue.high_water_bytes(self._base_bytes)
        self.seen_bytes = 0

    @property
    def is_sampled(self) -> bool:
        return not self._meters

    def sample(self, used_bytes: int, crowd: int) -> int:
        self.seen_bytes = max(self.seen_bytes, (used_bytes - self._base_bytes) // crowd)
        return self.seen_bytes

    def stop(self, crowd: int) -> tuple[int, int]:
        """The least and the most that its peak can have been."""
        bounds = [meter.stop() for meter in self._meters]
        if any(most_bytes for _, most_bytes in bounds):
            return sum(least for least, _ in bounds), sum(most for _, most in bounds)
        self.sample(used_bytes := self._venue.used_bytes(), crowd)
        if (high_water_bytes := self._venue.high_water_bytes(used_bytes)[1]) > self._high_water_bytes:
            self.seen_bytes = max(self.seen_bytes, (high_water_bytes - self._level_bytes) // crowd)
        return self.seen_bytes if crowd == 1 else 0, self.seen_bytes
