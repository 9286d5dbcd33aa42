"""Stores versions off the device, each in the fastest tier that is not needed for something used sooner."""

from __future__ import annotations

import math
import threading
import weakref

from elbowroom._cuda.context import Copier, Gpu
from elbowroom._executor.device import Device
from elbowroom._executor.policy.model import HandleRecord
from elbowroom._executor.storage.tiers import Disk, Pinned, Slot, Tier, host_buffer

PINNED_SHARE = PAGEABLE_SHARE = 0.25  # of the host memory that is available when the executor is made


class Stored:
    """A version's stored copy. Its slot is replaced when it moves down; a reader keeps the slot it took."""

    def __init__(self, record: HandleRecord, slot: Slot) -> None:
        self.record, self.slot = record, slot


class SpillStore:
    def __init__(self, gpu: Gpu | None) -> None:
        host_bytes = Device().read().available_bytes if gpu else 0
        self.pinned = Pinned(int(PINNED_SHARE * host_bytes), gpu) if gpu else Tier(-1)
        self.pageable = Tier(PAGEABLE_SHARE * host_bytes if gpu else -1)
        self.disk = Disk(math.inf)
        self._tiers = (self.pinned, self.pageable, self.disk)
        self._in_memory: weakref.WeakSet[Stored] = weakref.WeakSet()
        self._rearranging = threading.RLock()

    def collect_freed(self, *, may_wait: bool = True) -> None:
        for tier in self._tiers:
            if tier.returned:
                tier.collect_freed(may_wait=may_wait)

    def save(
        self, record: HandleRecord, address: int, copier: Copier, *, may_pin_more: bool = True
    ) -> Stored:
        slot = self._find(record, 0, may_pin_more)
        slot.write(address, copier)
        stored = Stored(record, slot)
        if slot.tier is not self.disk:
            with self._rearranging:
                self._in_memory.add(stored)
        return stored

    def _find(self, record: HandleRecord, highest: int, may_pin_more: bool = True) -> Slot:
        for level, tier in enumerate(self._tiers[highest:], highest):
            while not (slot := tier.take(record.size_bytes, may_grow=may_pin_more)):
                if record.size_bytes > tier.limit_bytes or not self._move_down(level, record.next_use):
                    break
            else:
                return slot
        raise AssertionError("the disk has no limit")

    def _move_down(self, level: int, next_use: float) -> bool:
        """Move the tier's last-needed copy to a lower tier, if that is needed after `next_use`."""
        if next_use == math.inf:
            return False
        with self._rearranging:
            here = [each for each in self._in_memory if each.slot.tier is self._tiers[level]]
            last = max(here, key=lambda each: each.record.next_use, default=None)
            if last is None or last.record.next_use <= next_use:
                return False
            source, target = last.slot, self._find(last.record, level + 1)
            if target.tier is self.pageable:
                source.read(target.extents[0][0], Copier())
            else:
                _memory, address = host_buffer(source.size_bytes)
                source.read(address, Copier())
                target.write(address, Copier())
                self._in_memory.discard(last)
            last.slot = target
        return True
