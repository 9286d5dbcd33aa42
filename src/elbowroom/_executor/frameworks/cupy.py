"""CuPy."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from elbowroom._executor.frameworks import cupy_allocator
from elbowroom._executor.frameworks.base import Framework, Meter, Pool
from elbowroom._executor.native_hooks import Watch
from elbowroom._runtime.retry import digests

if TYPE_CHECKING:
    from elbowroom._executor.cuda_context import Gpu

_SMALL_BLOCK_BYTES = 1 << 20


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

    def owns(self, kind: type) -> bool:
        return issubclass(kind, self.module.ndarray)

    def ordinal(self, array: Any) -> int | None:
        return int(array.data.device_id)

    def span(self, array: Any) -> tuple[int, int] | None:
        if array.flags.forc:
            return array.data.ptr, array.nbytes
        return array.data.mem.ptr, array.data.mem.size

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
        return digests.of_cupy(array)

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
        """Entered, and not only used: a `with` in a task goes back to the stream that was last entered."""
        self.module.cuda.Device(gpu.ordinal).use()
        self._wrap(stream).__enter__()

    def prime(self, size_bytes: int) -> None:
        """With no small free block, a small result is cut from a large one, which no task can reuse."""
        small = self.module.empty(_SMALL_BLOCK_BYTES, "u1")
        self.module.empty(size_bytes, "u1")
        del small

    def handle_makers(self, gpu: Gpu) -> list[Callable[[], object]]:
        return [self.module.cuda.device.get_cublas_handle, self.module.cuda.device.get_cusolver_handle]

    def pool(self, ordinal: int) -> Pool:
        pool = self._pool()
        return Pool(pool.total_bytes(), pool.free_bytes()) if pool else Pool()

    def empty_cache(self, stream: int) -> None:
        if pool := self._pool():
            pool.free_all_blocks(self._wrap(stream))

    def meter(self, ordinal: int, stream: int) -> Meter | None:
        return self._hook_type().__enter__() if self._pool() else None

    def hand_over(self, array: Any, gpu: Gpu, made_on: int, used_on: Any) -> None:
        """CuPy has no `record_stream`. The block is kept until the worker's stream has been told to wait."""
        if id(owner := self.owner(array)[0]) not in self._handed_over:
            self._handed_over.add(id(owner))
            weakref.finalize(owner, self._let_go, id(owner), owner.data, gpu, made_on, used_on).atexit = False

    def _let_go(self, key: int, _memory: Any, gpu: Gpu, made_on: int, used_on: Any) -> None:
        self._handed_over.discard(key)
        with gpu, contextlib.suppress(RuntimeError):  # the context, or the stream, has gone
            if used_on.ptr and used_on.is_capturing():
                return
            gpu.follow(made_on, gpu.mark(used_on.ptr))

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
    """CuPy calls a memory hook only for the thread that entered it, so this sees one task exactly."""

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
