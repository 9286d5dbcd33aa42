import contextlib
import threading
import time

import numpy

KIB, MIB = 1 << 10, 1 << 20
PATIENCE = 30  # seconds; only a test that is failing waits so long


def add(target, amount):
    target += amount


def block(value=0, size_bytes=64 * KIB):
    return numpy.full(size_bytes // 8, value, "i8")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return value


class Gate:
    """A task that says when it has begun, and ends when it is told to."""

    def __init__(self):
        self._begun, self._opened = threading.Event(), threading.Event()

    def __call__(self, *_):
        self._begun.set()
        assert self._opened.wait(PATIENCE)

    def reached(self):
        assert self._begun.wait(PATIENCE)

    def open(self):
        self._opened.set()


class Gauge:
    """A pretended device. With a capacity, taking too much of it fails."""

    def __init__(self, capacity=float("inf")):
        self.capacity, self.level, self.peak = capacity, 0, 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def holding(self, amount):
        with self._lock:
            if self.level + amount > self.capacity:
                raise MemoryError
            self.level += amount
            self.peak = max(self.peak, self.level)
        try:
            yield
        finally:
            with self._lock:
                self.level -= amount
