"""One GPU's context, streams and events. They last as long as the process, and executors share them.

The frameworks key their caches and workspaces by stream, so a stream is used again and never destroyed.
"""

from __future__ import annotations

import functools
import threading
from ctypes import byref, c_size_t, c_uint, c_void_p

from elbowroom._cuda import driver
from elbowroom._cuda.error_codes import CudaError

_NON_BLOCKING, _DISABLE_TIMING = 1, 2
_NOT_READY = int(CudaError.NOT_READY)  # an enum's members are slow to look up
_TURN_SECONDS = 0.02
_IS_MANAGED, _SET_PREFERRED_LOCATION = 8, 3


class Mark:
    """A point in a stream. Its event goes back to the pool with the last reference to it."""

    __slots__ = ("event", "gpu", "stream")

    def __init__(self, gpu: Gpu, stream: int, event: int) -> None:
        self.gpu, self.stream, self.event = gpu, stream, event

    def __del__(self) -> None:
        self.gpu.spare_events.append(self.event)

    def is_passed(self) -> bool:
        return self.gpu.cuda.cuEventQuery(self.event) != _NOT_READY

    def wait(self) -> None:
        """The driver's wait spins, so those who wait for one stream take turns, and look up now and then.

        Events that let the waiter sleep are no answer: with some 56 of them pending, recording one blocks.
        """
        turn, has_turn = self.gpu.turns.setdefault(self.stream, threading.Lock()), False
        try:
            with self.gpu:
                while not (has_turn or self.is_passed()):
                    has_turn = turn.acquire(timeout=_TURN_SECONDS)
                self.gpu.cuda.call("cuEventSynchronize", self.event)
        finally:
            if has_turn:
                turn.release()


class Gpu:
    """Its methods need its context to be current: on a worker it is; elsewhere, use `with gpu`."""

    def __init__(self, ordinal: int) -> None:
        self.cuda, self.ordinal = driver.load(), ordinal
        self.context = self.cuda.create("cuDevicePrimaryCtxRetain", ordinal)
        self.spare_events: list[int] = []
        self.spare_streams: list[int] = []
        self.turns: dict[int, threading.Lock] = {}  # by stream
        self.worker_bytes = 0  # what one of PyTorch's was last seen to cost
        self._popped = byref(c_void_p())
        with self:
            self.total_bytes = self.memory()[1]
            # Handles are allocated under this one, so that they share a cache. No work is put on it.
            self.data_stream = self.take_stream()

    def __enter__(self) -> None:
        self.cuda.cuCtxPushCurrent_v2(self.context)

    def __exit__(self, *_: object) -> None:
        self.cuda.cuCtxPopCurrent_v2(self._popped)

    def use(self) -> None:
        self.cuda.cuCtxSetCurrent(self.context)

    def memory(self) -> tuple[int, int]:
        """What is free, and the total."""
        free, total = c_size_t(), c_size_t()
        self.cuda.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def take_stream(self) -> int:
        try:
            return self.spare_streams.pop()
        except IndexError:
            return self.cuda.create("cuStreamCreate", _NON_BLOCKING)

    def mark(self, stream: int) -> Mark | None:
        """None if the stream has nothing left to do."""
        if not self.is_busy(stream):
            return None
        try:
            event = self.spare_events.pop()
        except IndexError:
            event = self.cuda.create("cuEventCreate", _DISABLE_TIMING)
        mark = Mark(self, stream, event)
        self.cuda.call("cuEventRecord", event, stream)
        return mark

    def follow(self, stream: int, mark: Mark | None) -> None:
        """What is put on the stream from now on comes after the mark."""
        if mark is not None:
            self.cuda.call("cuStreamWaitEvent", stream, mark.event, 0)

    def is_busy(self, stream: int) -> bool:
        """An error counts, so that the wait which follows reports it."""
        return bool(self.cuda.cuStreamQuery(stream))

    def drain(self, stream: int) -> None:
        if self.is_busy(stream):
            self.cuda.call("cuStreamSynchronize", stream)

    def attract(self, address: int, size_bytes: int, stream: int) -> None:
        """Bring managed memory here. These are hints, which some systems refuse."""
        is_managed = c_uint()
        self.cuda.cuPointerGetAttribute(byref(is_managed), _IS_MANAGED, address)
        if is_managed.value and size_bytes:
            self.cuda.cuMemAdvise(address, size_bytes, _SET_PREFERRED_LOCATION, self.ordinal)
            self.cuda.cuMemPrefetchAsync(address, size_bytes, self.ordinal, stream)


@functools.cache
def open_gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)
