"""CuPy."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from elbowroom._cuda.context import Gpu
from elbowroom._injected import helper
from elbowroom._runtime.frameworks import cupy_allocator
from elbowroom._runtime.frameworks.base import Framework, Meter, Pool
from elbowroom._runtime.frameworks.digest import Pending, extent
from elbowroom._runtime.frameworks.hooks import Watch

_SMALL_BLOCK_BYTES = 1 << 20
_CHECKSUM = r"""
typedef unsigned long long u64;
template <typename Word> __device__ void add(const Word *words, u64 count, u64 *total) {
    u64 sum = 0, stride = (u64)gridDim.x * blockDim.x;
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < count; at += stride) {
        u64 mixed = words[at] + at * 0x9e3779b97f4a7c15ull;
        for (int round = 0; round < 2; round++) mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ull;
        sum += mixed ^ mixed >> 32;
    }
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
extern "C" __global__ void checksum(u64 address, u64 bytes, u64 *total) {
    if ((address | bytes) % 8 == 0) add((const u64 *)address, bytes / 8, total);
    else add((const unsigned char *)address, bytes, total);
}
"""


class _Foreign:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


class CuPy(Framework):
    name = "cupy"
    has_streams = True

    def __init__(self) -> None:
        self._streams: dict[int, Any] = {}
        self._handed_over: set[int] = set()

    def ordinal(self, array: Any) -> int | None:
        return int(array.data.device_id)

    def span(self, array: Any) -> tuple[int, int] | None:
        if array.flags.forc:
            return array.data.ptr, array.nbytes
        return array.data.mem.ptr, array.data.mem.size

    def digest(self, array: Any) -> object:
        address, size_bytes = extent(array.data.ptr, array.shape, array.strides, array.itemsize)
        word = sys.modules["numpy"].uint64
        with array.device:
            total = self.module.zeros(1, word)
            blocks = min(1024, 1 + size_bytes // 8192)
            self._checksum((blocks,), (256,), (word(address), word(size_bytes), total))
        return Pending(array.shape, (total,))

    @functools.cached_property
    def _checksum(self) -> Any:
        return self.module.RawKernel(_CHECKSUM, "checksum")

    def packed(self, array: Any) -> Any:
        return array if array.flags.c_contiguous else array.copy(order="C")

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def empty(self, shape: tuple[int, ...], dtype: Any, gpu: Gpu | None, stream: int | None = None) -> Any:
        if stream is None:
            return self.module.empty(shape, dtype)
        # Not `with`: leaving that block would undo the program's own `Stream.use()`.
        previous = self.module.cuda.get_current_stream()
        self._wrap(stream).use()
        try:
            return self.module.empty(shape, dtype)
        finally:
            previous.use()

    def read_digest(self, array: Any) -> object:
        return self.digest(array)

    @property
    def sees_gpu_growth(self) -> bool:
        return cupy_allocator.install(self.module.cuda)

    def hook(self, watch: Watch, *, on_gpu: bool) -> None:
        cupy_allocator.this_thread.watch = watch
        cupy_allocator.install(self.module.cuda)

    def uses_gpus(self) -> bool:
        return True

    def current_stream(self, ordinal: int) -> tuple[Any, int]:
        stream = self.module.cuda.get_current_stream(ordinal)
        return stream, stream.ptr

    def bind(self, gpu: Gpu, stream: int, undo: contextlib.ExitStack) -> None:
        """The stream is entered, and not only used: a `with` in a task goes back to the last one entered."""
        self.module.cuda.Device(gpu.ordinal).use()
        self._wrap(stream).__enter__()

    def prime(self, size_bytes: int) -> None:
        """Cache a small block too, or a small result would be cut from the large one, and pin it."""
        small = self.module.empty(_SMALL_BLOCK_BYTES, "u1")
        self.module.empty(size_bytes, "u1")
        del small

    def handle_makers(self, gpu: Gpu) -> list[Callable[[], object]]:
        return [self.module.cuda.device.get_cublas_handle, self.module.cuda.device.get_cusolver_handle]

    def pool(self, ordinal: int) -> Pool:
        pools = helper.cupy_pools()
        return Pool(sum(each.total_bytes() for each in pools), sum(each.free_bytes() for each in pools))

    def is_capturing(self) -> bool:
        stream = self.module.cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())

    def empty_cache(self, stream: int) -> None:
        if pool := self._pool():
            pool.free_all_blocks(self._wrap(stream))

    def meter(self, ordinal: int, stream: int) -> Meter | None:
        return self._hook_type().__enter__() if self._pool() else None

    def hand_over(self, array: Any, gpu: Gpu, made_on: int, used_on: Any) -> None:
        """CuPy has no `record_stream`. The block is kept until the worker's stream has been told to wait."""
        if id(owner := self.owner(array)[0]) not in self._handed_over:
            self._handed_over.add(id(owner))
            weakref.finalize(
                owner, self._release_block, id(owner), owner.data, gpu, made_on, used_on
            ).atexit = False

    def _release_block(self, key: int, _memory: Any, gpu: Gpu, made_on: int, used_on: Any) -> None:
        self._handed_over.discard(key)
        with gpu, contextlib.suppress(RuntimeError):  # the context, or the stream, has gone
            if used_on.ptr and used_on.is_capturing():
                return
            gpu.follow(made_on, gpu.record_event(used_on.ptr))

    def _pool(self) -> Any:
        pool = getattr(self.module.cuda.get_allocator(), "__self__", None)
        return pool if isinstance(pool, self.module.cuda.MemoryPool) else None

    def _wrap(self, stream: int) -> Any:
        if stream not in self._streams:
            cuda = self.module.cuda
            if hasattr(cuda.Stream, "from_external"):
                self._streams[stream] = cuda.Stream.from_external(_Foreign(stream))
            else:  # before CuPy 14
                self._streams[stream] = cuda.ExternalStream(stream)
        return self._streams[stream]

    @functools.cached_property
    def _hook_type(self) -> Any:
        return type("_Hook", (_Counter, self.module.cuda.MemoryHook), {})


class _Counter:
    """A memory hook that measures one task exactly: CuPy calls it only for the thread that entered it."""

    name = "elbowroom"

    def __init__(self) -> None:
        self.live: set[int] = set()
        self.live_bytes = self.peak_bytes = 0

    def stop(self: Any) -> tuple[int, int]:
        self.__exit__(None, None, None)
        return self.peak_bytes, self.peak_bytes

    def malloc_postprocess(self: Any, mem_size: int, mem_ptr: int, **_: int) -> None:
        if mem_ptr:
            self.live.add(mem_ptr)
            self.live_bytes += mem_size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def free_postprocess(self: Any, mem_size: int, mem_ptr: int, **_: int) -> None:
        if mem_ptr in self.live:
            self.live.remove(mem_ptr)
            self.live_bytes -= mem_size
