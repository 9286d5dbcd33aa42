"""Tests the one visible GPU, a step at a time."""

from __future__ import annotations

import ctypes
import os
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p

from elbowroom._cuda import driver
from elbowroom._cuda.error_codes import CudaError
from elbowroom._doctor.probes import arithmetic

_CHUNK_BYTES = 32 << 20
_SHIFT_BYTES = 256  # each chunk starts elsewhere in the pattern, so that a write to the wrong one shows
_LOCK_LIMIT_MS = 5000
_MULTIPROCESSORS = 16  # the attribute's number
_BLOCKS_EACH, _LAUNCHES = 16, 100
_INVERSE = bytes(255 - byte for byte in range(256))


class _Steps:
    """Each step returns how many things it checked, and how many of those were wrong."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._cuda = driver.load()

    def load(self) -> tuple[int, int]:
        if not self._cuda.is_shim:
            raise OSError("another libcuda.so.1 was loaded in its place")
        self._cuda.call("cuDriverGetVersion", byref(ctypes.c_int()))
        return 1, 0

    def context(self) -> tuple[int, int]:
        self._cuda.call("cuInit", 0)
        self._cuda.call("cuCtxSetCurrent", self._cuda.create("cuDevicePrimaryCtxRetain", 0))
        self._data = random.Random(0).randbytes(1 << 20)
        self._held = self._cuda.create("cuMemAlloc_v2", len(self._data))
        self._cuda.call("cuMemcpyHtoD_v2", self._held, self._data, len(self._data))
        return self._compare(self._held, self._data)

    def parking(self) -> tuple[int, int]:
        """Checkpoint and restore as the shim does: from a thread with no context."""

        def there_and_back() -> None:
            for move, option in (("Lock", _LOCK_LIMIT_MS), ("Checkpoint", 0), ("Restore", 0), ("Unlock", 0)):
                if not hasattr(self._cuda, name := f"cuCheckpointProcess{move}"):
                    raise driver.DriverError(f"the driver has no {name}", CudaError.NOT_SUPPORTED)
                self._cuda.call(name, os.getpid(), (c_uint64 * 8)(option))

        self._cuda.call("cuCtxSynchronize")
        ThreadPoolExecutor(1).submit(there_and_back).result()
        return self._compare(self._held, self._data)

    def memory(self) -> tuple[int, int]:
        """Write and read back random bytes and then their inverse, so that every bit holds both values."""
        size = min(_CHUNK_BYTES, self._size_bytes)
        chunks = [self._cuda.create("cuMemAlloc_v2", size) for _ in range(self._size_bytes // size)]
        pattern = random.Random(1).randbytes(size + len(chunks) * _SHIFT_BYTES)
        written, read = (self._cuda.create("cuMemHostAlloc", each, 0) for each in (len(pattern), size))
        sources = [c_void_p(written + index * _SHIFT_BYTES) for index in range(len(chunks))]
        memcmp, wrong = ctypes.CDLL(None).memcmp, 0
        for data in (pattern, pattern.translate(_INVERSE)):
            ctypes.memmove(written, data, len(data))
            for chunk, source in zip(chunks, sources, strict=True):
                self._cuda.call("cuMemcpyHtoD_v2", chunk, source, size)
            for chunk, source in zip(chunks, sources, strict=True):
                self._cuda.call("cuMemcpyDtoH_v2", read, chunk, size)
                if memcmp(c_void_p(read), source, c_size_t(size)):
                    wrong += _differences(ctypes.string_at(read, size), ctypes.string_at(source, size))
        for chunk in chunks:
            self._cuda.call("cuMemFree_v2", chunk)
        return len(chunks) * size, wrong

    def arithmetic(self) -> tuple[int, int]:
        processors = ctypes.c_int()
        self._cuda.call("cuDeviceGetAttribute", byref(processors), _MULTIPROCESSORS, 0)
        module = self._cuda.create("cuModuleLoadData", arithmetic.PTX.encode())
        kernel = self._cuda.create("cuModuleGetFunction", module, b"churn")
        blocks = processors.value * _BLOCKS_EACH
        expected = arithmetic.block_of_results() * blocks
        results, wrong = self._cuda.create("cuMemAlloc_v2", len(expected)), 0
        parameter = c_void_p(results)
        arguments = (c_void_p * 1)(ctypes.addressof(parameter))
        for _ in range(_LAUNCHES):
            self._cuda.call("cuMemsetD32_v2", results, 0, len(expected) // 4)
            self._cuda.call(
                "cuLaunchKernel", kernel, blocks, 1, 1, arithmetic.THREADS, 1, 1, 0, None, arguments, None
            )
            self._cuda.call("cuCtxSynchronize")
            wrong += self._compare(results, expected)[1]
        return _LAUNCHES * len(expected), wrong

    def _compare(self, address: int, expected: bytes) -> tuple[int, int]:
        found = ctypes.create_string_buffer(len(expected))
        self._cuda.call("cuMemcpyDtoH_v2", found, address, len(expected))
        return len(expected), _differences(found.raw, expected)


def _differences(found: bytes, expected: bytes) -> int:
    """Return how many bytes differ."""
    if found == expected:
        return 0
    changes = int.from_bytes(found, "big") ^ int.from_bytes(expected, "big")
    return len(found) - changes.to_bytes(len(found), "big").count(0)


def probe(steps: Sequence[str], size_bytes: int = 0) -> Iterator[dict[str, object]]:
    checked: dict[str, int] = {}
    wrong: dict[str, int] = {}
    yield {"step": steps[0]}
    try:
        tests = _Steps(size_bytes)
        for step in steps:
            yield {"step": step}
            checked[step], wrong[step] = getattr(tests, step)()
            yield {"checked": checked, "wrong": wrong}
    except OSError as error:
        yield {"error": str(error)}
    except driver.DriverError as failure:
        yield {"error": str(failure), "code": failure.code, "function": failure.function}
