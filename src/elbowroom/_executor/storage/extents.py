"""Allocates ranges of an address space. A request may be met in pieces, so no fragment is wasted. Pure."""

from __future__ import annotations

import bisect

Extent = tuple[int, int]  # start and size

_ALIGNMENT = 4096


def rounded(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT) * _ALIGNMENT


class Extents:
    def __init__(self) -> None:
        self.free_bytes = self.total_bytes = 0
        self._free: list[Extent] = []
        self._seams: set[int] = set()  # one copy cannot span two of the driver's allocations

    def add(self, start: int, size_bytes: int) -> None:
        self._seams.add(start)
        self.total_bytes += size_bytes
        self.give([(start, size_bytes)])

    def take(self, size_bytes: int) -> list[Extent]:
        """Return ranges that add up to the size. That much must be free."""
        taken, lacking = [], rounded(size_bytes)
        self.free_bytes -= lacking
        while lacking:
            index = next((at for at, (_, size) in enumerate(self._free) if size >= lacking), 0)
            start, size = self._free[index]
            taken.append((start, part := min(size, lacking)))
            self._free[index : index + 1] = [(start + part, size - part)] if part < size else []
            lacking -= part
        return taken

    def give(self, extents: list[Extent]) -> None:
        for extent in extents:
            self.free_bytes += extent[1]
            self._free.insert(index := bisect.bisect(self._free, extent), extent)
            self._join(index)
            self._join(index - 1)

    def _join(self, index: int) -> None:
        if 0 <= index < len(self._free) - 1:
            (start, size), (next_start, next_size) = self._free[index : index + 2]
            if start + size == next_start and next_start not in self._seams:
                self._free[index : index + 2] = [(start, size + next_size)]
