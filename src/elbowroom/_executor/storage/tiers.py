"""The three tiers off the device: pinned memory, pageable memory and disk.

A slot gives its space back with the last reference to it, so none is reused while a copy still reads it.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from elbowroom._cuda.context import Copier, Gpu
from elbowroom._cuda.driver import DriverError
from elbowroom._executor.storage.extents import Extent, Extents, rounded

MAPPED_BYTES = 128 << 10  # a buffer of this size or more goes back to the system when it is freed
_SLAB_BYTES = 32 << 20
_BOUNCE_BYTES = 16 << 20
_PORTABLE = 1
_SEEKING = threading.Lock()  # Windows has no pread
_ALL_MEMORY = ctypes.c_char * (1 << 46)  # one type for all: ctypes keeps a class for each length


class Slot:
    def __init__(self, tier: Tier, size_bytes: int, extents: list[Extent], memory: object = None) -> None:
        self.tier, self.size_bytes, self.extents, self._memory = tier, size_bytes, extents, memory

    def __del__(self) -> None:
        self.tier.returned.append((self.size_bytes, self.extents))

    def write(self, address: int, copier: Copier) -> None:
        self._move(address, copier, inwards=True)

    def read(self, address: int, copier: Copier) -> None:
        self._move(address, copier, inwards=False)

    def _move(self, address: int, copier: Copier, *, inwards: bool) -> None:
        try:
            for own, offset, size_bytes in self._pieces():
                self.tier.move(own, address + offset, size_bytes, copier, inwards=inwards)
        finally:
            copier.synchronize()

    def _pieces(self) -> Iterator[tuple[int, int, int]]:
        offset = 0
        for start, size_bytes in self.extents:
            yield start, offset, min(size_bytes, self.size_bytes - offset)
            offset += size_bytes


class Tier:
    """Pageable memory, and the base of the other tiers."""

    def __init__(self, limit_bytes: float) -> None:
        self.limit_bytes = limit_bytes
        self.returned: deque[tuple[int, list[Extent]]] = deque()  # by finalizers, which may take no lock
        self._used_bytes = 0
        self._space = Extents()
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        self.collect_freed()
        return self._used_bytes

    def collect_freed(self, *, may_wait: bool = True) -> None:
        """Take back the freed slots' space. A finalizer must not wait: its own thread may hold the lock."""
        if not self._lock.acquire(may_wait):
            return
        try:
            while self.returned:
                size_bytes, extents = self.returned.popleft()
                self._used_bytes -= size_bytes
                self._take_back(extents)
        finally:
            self._lock.release()

    def take(self, size_bytes: int, *, may_grow: bool = True) -> Slot | None:
        self.collect_freed()
        with self._lock:
            if self._used_bytes + size_bytes > self.limit_bytes:
                return None
            slot = self._make(size_bytes, may_grow)
            self._used_bytes += size_bytes if slot else 0
            return slot

    def move(self, own: int, other: int, size_bytes: int, copier: Copier, *, inwards: bool) -> None:
        copier.copy(*((own, other) if inwards else (other, own)), size_bytes)

    def _make(self, size_bytes: int, may_grow: bool) -> Slot | None:
        try:
            memory, address = host_buffer(size_bytes)
        except (MemoryError, OSError):
            return None
        return Slot(self, size_bytes, [(address, size_bytes)], memory)

    def _take_back(self, extents: list[Extent]) -> None:
        pass


class Pinned(Tier):
    """Pinned memory. It is not freed until the last handle has gone, since that waits for every kernel."""

    def __init__(self, limit_bytes: int, gpu: Gpu) -> None:
        super().__init__(limit_bytes)
        self._gpu = gpu
        self._slabs: list[int] = []
        weakref.finalize(self, _unpin, gpu, self._slabs, os.getpid()).atexit = False

    def _make(self, size_bytes: int, may_grow: bool) -> Slot | None:
        space = self._space
        if (lacking_bytes := rounded(size_bytes) - space.free_bytes) > 0:
            slab_bytes = rounded(
                max(lacking_bytes, int(min(_SLAB_BYTES, self.limit_bytes - space.total_bytes)))
            )
            if not may_grow:
                return None
            try:
                with self._gpu:
                    self._slabs.append(self._gpu.cuda.create("cuMemHostAlloc", slab_bytes, _PORTABLE))
            except DriverError:
                self.limit_bytes = space.total_bytes
                return None
            space.add(self._slabs[-1], slab_bytes)
        return Slot(self, size_bytes, space.take(size_bytes))

    def _take_back(self, extents: list[Extent]) -> None:
        self._space.give(extents)


class Disk(Tier):
    """One file with no name, so that nobody else can open it, and it goes however the process ends."""

    _descriptor: int | None = None  # not a file object, which would warn at exit of being open
    _closer: Callable[[], object] | None = None

    def close(self) -> None:
        self._descriptor = None
        if self._closer:
            self._closer()

    def move(self, own: int, other: int, size_bytes: int, copier: Copier, *, inwards: bool) -> None:
        if not copier.gpu:
            self._transfer(own, other, size_bytes, inwards)
            return
        _memory, bounce = host_buffer(min(size_bytes, _BOUNCE_BYTES))
        for offset in range(0, size_bytes, _BOUNCE_BYTES):
            part = min(_BOUNCE_BYTES, size_bytes - offset)
            if inwards:
                copier.copy(bounce, other + offset, part)
                copier.synchronize()
            self._transfer(own + offset, bounce, part, inwards)
            if not inwards:
                copier.copy(other + offset, bounce, part)
                copier.synchronize()

    def _transfer(self, position: int, address: int, size_bytes: int, inwards: bool) -> None:
        assert self._descriptor is not None
        view = memoryview(_ALL_MEMORY.from_address(address)).cast("B")[:size_bytes]
        while view:
            with _spilling():
                done = _move_at(self._descriptor, view, position, is_write=inwards)
            if not done:
                raise OSError("the spill file has been cut short")
            view, position = view[done:], position + done

    def _make(self, size_bytes: int, may_grow: bool) -> Slot | None:
        if self._descriptor is None:
            with _spilling(), tempfile.TemporaryFile(dir=_spill_folder(), buffering=0) as file:
                self._descriptor = os.dup(file.fileno())
            self._closer = closer = weakref.finalize(self, os.close, self._descriptor)
            closer.atexit = False
        if (lacking_bytes := rounded(size_bytes) - self._space.free_bytes) > 0:
            self._space.add(self._space.total_bytes, lacking_bytes)
        return Slot(self, size_bytes, self._space.take(size_bytes))

    def _take_back(self, extents: list[Extent]) -> None:
        self._space.give(extents)
        if self._descriptor is not None and self._space.free_bytes == self._space.total_bytes:
            os.ftruncate(self._descriptor, 0)
            self._space = Extents()


def _move_at(descriptor: int, view: memoryview, position: int, *, is_write: bool) -> int | None:
    """Write or read at a position of a file that threads share. Return how many bytes that moved."""
    if sys.platform != "win32":
        return (os.pwritev if is_write else os.preadv)(descriptor, [view], position)
    with _SEEKING, open(descriptor, "r+b", buffering=0, closefd=False) as file:
        file.seek(position)
        return file.write(view) if is_write else file.readinto(view)


def _spill_folder() -> str:
    """Return the folder for the spill file. /tmp is the last choice, since it is often in memory."""
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return os.environ.get("TMPDIR") or tempfile.gettempdir()


@contextlib.contextmanager
def _spilling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = f"cannot spill data to {_spill_folder()} ({error.strerror}); set TMPDIR to a folder with room"
        raise OSError(error.errno, why) from None


def host_buffer(size_bytes: int) -> tuple[Any, int]:
    """Return an object that owns so many bytes, and their address."""
    memory: mmap.mmap | bytearray
    if size_bytes < MAPPED_BYTES:
        memory = bytearray(size_bytes + 1)
    else:
        memory = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # filling it then takes far fewer page faults
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _unpin(gpu: Gpu, slabs: list[int], owner: int) -> None:
    if os.getpid() == owner:
        with gpu:
            for slab in slabs:
                gpu.cuda.cuMemFreeHost(slab)
