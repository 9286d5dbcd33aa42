"""Keeps versions off the device, each on the fastest shelf that is not needed for something sooner."""

from __future__ import annotations

import math
import threading
import weakref

from elbowroom._executor.cuda_context import Gpu
from elbowroom._executor.data.tiers import Disk, Pinned, Route, Shelf, Slot, host_buffer
from elbowroom._executor.device import Venue
from elbowroom._executor.policy.model import Record

PINNED_SHARE = PAGEABLE_SHARE = 0.25  # of the host memory that is available when the executor is made


class Stored:
    """Its slot is swapped when it moves down. A reader keeps the one that it took."""

    def __init__(self, record: Record, slot: Slot) -> None:
        self.record, self.slot = record, slot


class Storeroom:
    def __init__(self, gpu: Gpu | None) -> None:
        host_bytes = Venue().read().available_bytes if gpu else 0
        self.pinned = Pinned(int(PINNED_SHARE * host_bytes), gpu) if gpu else Shelf(-1)
        self.pageable = Shelf(PAGEABLE_SHARE * host_bytes if gpu else -1)
        self.disk = Disk(math.inf)
        self._shelves = (self.pinned, self.pageable, self.disk)
        self._in_memory: weakref.WeakSet[Stored] = weakref.WeakSet()
        self._rearranging = threading.RLock()

    def tidy(self, *, may_wait: bool = True) -> None:
        for shelf in self._shelves:
            if shelf.returned:
                shelf.tidy(may_wait=may_wait)

    def save(self, record: Record, address: int, route: Route, *, may_pin_more: bool = True) -> Stored:
        slot = self._find(record, 0, may_pin_more)
        slot.write(address, route)
        stored = Stored(record, slot)
        if slot.shelf is not self.disk:
            with self._rearranging:
                self._in_memory.add(stored)
        return stored

    def _find(self, record: Record, highest: int, may_pin_more: bool = True) -> Slot:
        for level, shelf in enumerate(self._shelves[highest:], highest):
            while not (slot := shelf.take(record.size_bytes, may_grow=may_pin_more)):
                if record.size_bytes > shelf.limit_bytes or not self._move_down(level, record.next_use):
                    break
            else:
                return slot
        raise AssertionError("the disk has no limit")

    def _move_down(self, level: int, next_use: float) -> bool:
        """Whichever is needed last, if that is later than `next_use`."""
        if next_use == math.inf:
            return False
        with self._rearranging:
            here = [each for each in self._in_memory if each.slot.shelf is self._shelves[level]]
            last = max(here, key=lambda each: each.record.next_use, default=None)
            if last is None or last.record.next_use <= next_use:
                return False
            source, target = last.slot, self._find(last.record, level + 1)
            if target.shelf is self.pageable:
                source.read(target.extents[0][0], Route())
            else:
                _memory, address = host_buffer(source.size_bytes)
                source.read(address, Route())
                target.write(address, Route())
                self._in_memory.discard(last)
            last.slot = target
        return True
