"""Uses the one visible GPU, a step at a time.

It calls the driver through ctypes, since cuda-bindings may itself be too new for the driver in question.
"""

from __future__ import annotations

import ctypes
import os
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

from elbowroom._doctor.probes import arithmetic

_CHUNK_BYTES = 32 << 20
_SHIFT_BYTES = 256  # each chunk starts elsewhere in the pattern, so that a write to the wrong one shows
_LOCK_LIMIT_MS = 5000
_MULTIPROCESSORS = 16  # the attribute's number
_BLOCKS_EACH, _LAUNCHES = 16, 100
_NOT_SUPPORTED = 801
_INVERSE = bytes(255 - byte for byte in range(256))


class _Failure(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class _Gpu:
    """Each step returns how many things it checked, and how many of those were wrong."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._cuda = ctypes.CDLL("libcuda.so.1")

    def load(self) -> tuple[int, int]:
        if b"libelbowroom-shim" not in Path("/proc/self/maps").read_bytes():
            raise _Failure("another libcuda.so.1 was loaded in its place")
        self._call("cuDriverGetVersion", byref(ctypes.c_int()))
        return 1, 0

    def context(self) -> tuple[int, int]:
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._data = random.Random(0).randbytes(1 << 20)
        self._held = self._allocate(len(self._data))
        self._call("cuMemcpyHtoD_v2", self._held, self._data, c_size_t(len(self._data)))
        return self._compare(self._held, self._data)

    def parking(self) -> tuple[int, int]:
        """The calls that the shim makes, and from a thread with no context, as it does."""

        def there_and_back() -> None:
            for move, option in (("Lock", _LOCK_LIMIT_MS), ("Checkpoint", 0), ("Restore", 0), ("Unlock", 0)):
                self._call(f"cuCheckpointProcess{move}", os.getpid(), (c_uint64 * 8)(option))

        self._call("cuCtxSynchronize")
        ThreadPoolExecutor(1).submit(there_and_back).result()
        return self._compare(self._held, self._data)

    def memory(self) -> tuple[int, int]:
        """Random bytes and then their inverse, so that every bit has to hold both values."""
        size = min(_CHUNK_BYTES, self._size_bytes)
        chunks = [self._allocate(size) for _ in range(self._size_bytes // size)]
        pattern = random.Random(1).randbytes(size + len(chunks) * _SHIFT_BYTES)
        written, read = self._pin(len(pattern)), self._pin(size)
        sources = [c_void_p(written + index * _SHIFT_BYTES) for index in range(len(chunks))]
        memcmp, wrong = ctypes.CDLL(None).memcmp, 0
        for data in (pattern, pattern.translate(_INVERSE)):
            ctypes.memmove(written, data, len(data))
            for chunk, source in zip(chunks, sources, strict=True):
                self._call("cuMemcpyHtoD_v2", chunk, source, c_size_t(size))
            for chunk, source in zip(chunks, sources, strict=True):
                self._call("cuMemcpyDtoH_v2", c_void_p(read), chunk, c_size_t(size))
                if memcmp(c_void_p(read), source, c_size_t(size)):
                    wrong += _differences(ctypes.string_at(read, size), ctypes.string_at(source, size))
        for chunk in chunks:
            self._call("cuMemFree_v2", chunk)
        return len(chunks) * size, wrong

    def arithmetic(self) -> tuple[int, int]:
        module, kernel, processors = c_void_p(), c_void_p(), ctypes.c_int()
        self._call("cuDeviceGetAttribute", byref(processors), _MULTIPROCESSORS, 0)
        self._call("cuModuleLoadData", byref(module), arithmetic.PTX.encode())
        self._call("cuModuleGetFunction", byref(kernel), module, b"churn")
        blocks = processors.value * _BLOCKS_EACH
        expected = arithmetic.block_of_results() * blocks
        results, wrong = self._allocate(len(expected)), 0
        arguments = (c_void_p * 1)(ctypes.addressof(results))
        for _ in range(_LAUNCHES):
            self._call("cuMemsetD8_v2", results, 0, c_size_t(len(expected)))
            self._call(
                "cuLaunchKernel", kernel, blocks, 1, 1, arithmetic.THREADS, 1, 1, 0, None, arguments, None
            )
            self._call("cuCtxSynchronize")
            wrong += self._compare(results, expected)[1]
        return _LAUNCHES * len(expected), wrong

    def _call(self, name: str, *arguments: object) -> None:
        if not hasattr(self._cuda, name):
            raise _Failure(f"the driver has no {name}", _NOT_SUPPORTED)
        if code := getattr(self._cuda, name)(*arguments):
            error = ctypes.c_char_p()
            self._cuda.cuGetErrorName(code, byref(error))
            words = error.value.decode() if error.value else f"CUDA error {code}"
            raise _Failure(f"{name.removesuffix('_v2')} returned {words}", code)

    def _allocate(self, size: int) -> c_uint64:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address

    def _pin(self, size: int) -> int:
        address = c_void_p()
        self._call("cuMemAllocHost_v2", byref(address), c_size_t(size))
        return address.value or 0

    def _compare(self, address: c_uint64, expected: bytes) -> tuple[int, int]:
        found = ctypes.create_string_buffer(len(expected))
        self._call("cuMemcpyDtoH_v2", found, address, c_size_t(len(expected)))
        return len(expected), _differences(found.raw, expected)


def _differences(found: bytes, expected: bytes) -> int:
    """In bytes."""
    if found == expected:
        return 0
    changes = int.from_bytes(found, "big") ^ int.from_bytes(expected, "big")
    return len(found) - changes.to_bytes(len(found), "big").count(0)


def probe(steps: Sequence[str], size_bytes: int = 0) -> Iterator[dict[str, object]]:
    checked: dict[str, int] = {}
    wrong: dict[str, int] = {}
    yield {"step": steps[0]}
    try:
        gpu = _Gpu(size_bytes)
        for step in steps:
            yield {"step": step}
            checked[step], wrong[step] = getattr(gpu, step)()
            yield {"checked": checked, "wrong": wrong}
    except OSError as error:
        yield {"error": str(error)}
    except _Failure as failure:
        yield {"error": str(failure), "code": failure.code}
