"""Tests the one visible GPU, a step at a time."""

from __future__ import annotations

import ctypes
import mmap
import os
import random
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_void_p

from elbowroom._cuda import driver, virtual_memory
from elbowroom._cuda.error_codes import CudaError
from elbowroom._doctor.probes import arithmetic, copying

_CHUNK_BYTES = 32 << 20
_SHIFT_BYTES = 256  # each chunk starts elsewhere in the pattern, so that a write to the wrong one shows
_PORTABLE = 1  # a flag of cuMemHostRegister
_MULTIPROCESSORS = 16  # the attribute's number
_BLOCKS_EACH, _LAUNCHES = 16, 100
_INVERSE = bytes(255 - byte for byte in range(256))


class _Steps:
    """Each step returns how many things it checked, and how many of those were wrong."""

    def __init__(self, size_bytes: int, runs_kernels: bool) -> None:
        self._size_bytes, self._runs_kernels = size_bytes, runs_kernels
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

    def registering(self) -> tuple[int, int]:
        """Register host memory for the next step. Without that the shim's copies are slower, but work."""
        self._swap = (ctypes.c_char * _CHUNK_BYTES).from_buffer(mmap.mmap(-1, _CHUNK_BYTES, mmap.MAP_PRIVATE))
        has_failed = self._cuda.cuMemHostRegister_v2(self._swap, _CHUNK_BYTES, _PORTABLE)
        return _CHUNK_BYTES, _CHUNK_BYTES if has_failed else 0

    def parking(self) -> tuple[int, int]:
        """Swap a block out to host RAM, and back in at the same address, as the shim does."""
        cuda, properties = self._cuda, virtual_memory.on_gpu(0)
        if lack := virtual_memory.lack(cuda, 0):
            raise driver.DriverError(lack, CudaError.NOT_SUPPORTED)
        data, swap = random.Random(2).randbytes(size := _CHUNK_BYTES), self._swap
        with virtual_memory.reserved(cuda, size) as address:
            with virtual_memory.mapped(cuda, address, size, properties, 0):
                cuda.call("cuMemcpyHtoD_v2", address, data, size)
                cuda.call("cuMemcpyDtoH_v2", swap, address, size)
            with virtual_memory.mapped(cuda, address, size, properties, 0) as handle:
                cuda.call("cuMemcpyHtoD_v2", address, swap, size)
                virtual_memory.try_export(cuda, handle)
                return self._compare(address, data)

    def overflow(self) -> tuple[int, int]:
        """Map a block from host RAM, and have the GPU copy it to its own memory."""
        cuda, properties = self._cuda, virtual_memory.in_host_ram(self._cuda, 0)
        data = random.Random(3).randbytes(size := virtual_memory.smallest_bytes(cuda, properties))
        copy = cuda.create("cuMemAlloc_v2", size)
        with (
            virtual_memory.reserved(cuda, size) as address,
            virtual_memory.mapped(cuda, address, size, properties, 0),
        ):
            cuda.call("cuMemcpyHtoD_v2", address, data, size)
            if self._runs_kernels:
                kernel = self._kernel(copying.PTX, b"copy_words")
                self._launch(kernel, size // 4 // copying.THREADS, copying.THREADS, address, copy)
            else:
                cuda.call("cuMemcpyDtoD_v2", copy, address, size)
            return self._compare(copy, data)

    def memory(self) -> tuple[int, int]:
        """Write and read back random bytes and then their inverse, so that every bit holds both values."""
        size = min(_CHUNK_BYTES, self._size_bytes)
        chunks = [self._cuda.create("cuMemAlloc_v2", size) for _ in range(self._size_bytes // size)]
        pattern = random.Random(1).randbytes(size + len(chunks) * _SHIFT_BYTES)
        written, read = (self._cuda.create("cuMemHostAlloc", each, 0) for each in (len(pattern), size))
        sources = [c_void_p(written + index * _SHIFT_BYTES) for index in range(len(chunks))]
        memcmp, wrong = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp, 0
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
        kernel = self._kernel(arithmetic.PTX, b"churn")
        blocks = processors.value * _BLOCKS_EACH
        expected = arithmetic.block_of_results() * blocks
        results, wrong = self._cuda.create("cuMemAlloc_v2", len(expected)), 0
        for _ in range(_LAUNCHES):
            self._cuda.call("cuMemsetD32_v2", results, 0, len(expected) // 4)
            self._launch(kernel, blocks, arithmetic.THREADS, results)
            wrong += self._compare(results, expected)[1]
        return _LAUNCHES * len(expected), wrong

    def _kernel(self, ptx: str, name: bytes) -> int:
        module = self._cuda.create("cuModuleLoadData", ptx.encode())
        return self._cuda.create("cuModuleGetFunction", module, name)

    def _launch(self, kernel: int, blocks: int, threads: int, *addresses: int) -> None:
        """Run a kernel whose parameters are these addresses, and wait for it."""
        parameters = [c_void_p(address) for address in addresses]
        arguments = (c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        self._cuda.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, None, arguments, None)
        self._cuda.call("cuCtxSynchronize")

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


def probe(
    steps: Sequence[str], size_bytes: int = 0, runs_kernels: bool = True
) -> Iterator[dict[str, object]]:
    checked: dict[str, int] = {}
    wrong: dict[str, int] = {}
    yield {"step": steps[0]}
    try:
        tests = _Steps(size_bytes, runs_kernels)
        for step in steps:
            yield {"step": step}
            checked[step], wrong[step] = getattr(tests, step)()
            yield {"checked": checked, "wrong": wrong}
    except OSError as error:
        yield {"error": str(error)}
    except driver.DriverError as failure:
        yield {"error": str(failure), "code": failure.code, "function": failure.function}
