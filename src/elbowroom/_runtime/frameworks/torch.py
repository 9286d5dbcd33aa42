"""PyTorch."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from elbowroom._cuda.context import Gpu
from elbowroom._injected import helper
from elbowroom._runtime.frameworks import hooks
from elbowroom._runtime.frameworks.base import Framework, Meter, Pool
from elbowroom._runtime.frameworks.digest import Pending


def version(tensor: Any) -> int | None:
    """Return PyTorch's count of a tensor's in-place changes. An inference tensor has none."""
    return None if tensor.is_inference() else int(tensor._version)


def is_dense(tensor: Any) -> bool:
    """Return whether a tensor is an ordinary one, whose memory can be read."""
    torch = sys.modules["torch"]
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not (
            tensor.is_quantized or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        )
        and tensor.untyped_storage().nbytes() > 0
    )


class Torch(Framework):
    name = "torch"
    array_type = "Tensor"
    has_streams = True

    def __init__(self) -> None:
        self._streams: dict[int, Any] = {}
        self._seen_streams: dict[tuple[int, int], Any] = {}

    def size_bytes(self, array: Any) -> int:
        return int(array.numel() * array.element_size()) if array.layout is self.module.strided else 0

    def ordinal(self, array: Any) -> int | None:
        return array.get_device() if array.is_cuda else None

    def owner(self, array: Any) -> tuple[Any, int]:
        try:
            storage = array.untyped_storage()
        except RuntimeError:  # a sparse tensor has none
            return array, 0
        return storage, storage.nbytes()

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return self.module.cat(list(arrays))

    def digest(self, array: Any) -> object:
        """Return the version, which misses changes through `.data`, NumPy or a custom kernel, and some sums.

        Sums in the tensor's own width need no temporary copy. The bits show any single change. The sum and
        the norm show a change of sign or scale, which can cancel out in the bits.
        """
        if not is_dense(array):
            return version(array)
        torch, plain = self.module, array.detach()
        if plain.is_conj() or plain.is_neg():
            return version(array)
        if plain.is_complex():
            plain = torch.view_as_real(plain)
        word = getattr(torch, f"int{8 * plain.element_size()}")
        bits = plain.view(word)
        if bits.is_contiguous() and bits.nbytes % 8 == 0 == bits.storage_offset() * bits.element_size() % 8:
            bits = bits.view(-1).view(torch.int64)
        sums = [bits.sum(dtype=bits.dtype)]
        if plain.is_floating_point() and plain.element_size() > 1:
            wider = torch.float32 if word is torch.int16 and plain.is_cuda else None
            sums += [plain.sum(dtype=wider), torch.linalg.vector_norm(plain, dtype=wider)]
        return Pending((version(array), tuple(array.shape)), tuple(sums))

    def digested_bytes(self, array: Any) -> int:
        return self.size_bytes(array) if is_dense(array) else 0

    def sample(self, array: Any) -> object:
        return version(array)

    def packed(self, array: Any) -> Any:
        is_plain = array.layout is self.module.strided and not (array.is_quantized or array.is_nested)
        if not is_plain or not (array.is_cuda or array.is_cpu):
            raise TypeError("put() takes a dense tensor on the CPU or a GPU, and this one is not")
        if array.is_contiguous() and not (array.is_conj() or array.is_neg()):
            return array
        return array.detach().resolve_conj().resolve_neg().contiguous()

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def empty(self, shape: tuple[int, ...], dtype: Any, gpu: Gpu | None, stream: int | None = None) -> Any:
        torch = self.module
        if torch.is_inference_mode_enabled():  # no worker could write to it
            with torch.inference_mode(False):
                return self.empty(shape, dtype, gpu, stream)
        if gpu is None or stream is None:
            return torch.empty(shape, dtype=dtype, device=f"cuda:{gpu.ordinal}" if gpu else "cpu")
        # Not `torch.cuda.stream`, which makes stream objects. Setting a stream also sets its device.
        ordinals = dict.fromkeys((gpu.ordinal, torch.cuda.current_device()))
        previous = [self.current_stream(ordinal)[0] for ordinal in ordinals]
        torch.cuda.set_stream(self._wrap(gpu, stream))
        try:
            return self.empty(shape, dtype, gpu)
        finally:
            for each in previous:
                torch.cuda.set_stream(each)

    def from_buffer(self, buffer: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        with self.module.inference_mode(False):  # or no worker could write to it
            return self.module.frombuffer(buffer, dtype=dtype).view(shape)

    def dtype_for(self, numpy_dtype: Any) -> Any:
        import numpy

        return self.module.from_numpy(numpy.empty(0, numpy_dtype)).dtype

    def for_writing(self, array: Any) -> Any:
        return array.detach()

    def still_views(self, view: Any, array: Any) -> bool:
        return bool(view.data_ptr() == array.data_ptr() and view.is_contiguous())

    def read_digest(self, array: Any) -> object:
        return version(array)

    def clone(self, array: Any) -> Any:
        return array.clone()

    def extremes(self, dtype: Any) -> tuple[Any, Any]:
        if dtype is self.module.bool:
            return False, True
        if dtype.is_floating_point or dtype.is_complex:
            return -float("inf"), float("inf")
        return self.module.iinfo(dtype).min, self.module.iinfo(dtype).max

    def fill(self, array: Any, value: Any) -> None:
        array.fill_(value)

    def try_filling(self, dtype: Any, value: Any) -> Any:
        return self.empty((1,), dtype, None).fill_(value)

    @functools.cached_property
    def sees_gpu_growth(self) -> bool:
        """False with expandable segments or `cudaMallocAsync`: it then grows under its lock."""
        if not self.uses_gpus() or helper.torch_settings().get("expandable_segments") == "True":
            return False
        return helper.unlock_torch() and hooks.wrap_torch_cuda()

    def hook(self, watch: hooks.Watch, *, on_gpu: bool) -> None:
        if not on_gpu:
            hooks.wrap_torch_host()
        elif self.sees_gpu_growth:
            # Or every task's backward pass would run on one thread of PyTorch's, where none could wait.
            self.module.autograd.set_multithreading_enabled(False)

    def live_bytes(self, ordinal: int, stream: int) -> int | None:
        return sum(each["allocated_size"] for each in self.segments(ordinal, stream))

    def segments(self, ordinal: int, stream: int | None = None) -> list[dict[str, Any]]:
        snapshot = self.module.cuda.memory_snapshot() if self._counts(ordinal) else ()
        return [
            each
            for each in snapshot
            if each["device"] == ordinal and (stream is None or each["stream"] == stream)
        ]

    def uses_gpus(self) -> bool:
        return self._is_built_for_cuda

    @functools.cached_property
    def _is_built_for_cuda(self) -> bool:
        return bool(self.module.cuda.is_available())

    def current_stream(self, ordinal: int) -> tuple[Any, int]:
        """Making the stream's object is slower than asking for its handle, so each is made once."""
        handle = self.module._C._cuda_getCurrentRawStream(ordinal)
        if (stream := self._seen_streams.get((ordinal, handle))) is None:
            stream = self._seen_streams[ordinal, handle] = self.module.cuda.current_stream(ordinal)
        return stream, handle

    def bind(self, gpu: Gpu, stream: int, undo: contextlib.ExitStack) -> None:
        self.module.cuda.set_device(gpu.ordinal)
        self.module.cuda.set_stream(self._wrap(gpu, stream))

    def prime(self, size_bytes: int) -> None:
        self.module.empty((size_bytes,), dtype=self.module.uint8, device="cuda")

    def handle_makers(self, gpu: Gpu) -> list[Callable[[], object]]:
        """The first use of linalg also loads a library, and fails if two threads are at it at once."""
        torch = self.module
        square = torch.eye(2, dtype=torch.float32, device=f"cuda:{gpu.ordinal}")
        return [lambda: square @ square, lambda: torch.linalg.cholesky_ex(square)]

    def pool(self, ordinal: int) -> Pool:
        return Pool(*helper.torch_pool(counts)) if (counts := self._counts(ordinal)) else Pool()

    def private_pool_bytes(self, ordinal: int) -> int:
        """The statistics count as idle all of an unused segment, and the gaps in an expandable one."""
        return sum(
            each["total_size"] - each["allocated_size"]
            for each in self.segments(ordinal)
            if any(each.get("segment_pool_id", ()))
            and (each.get("is_expandable") or not each["allocated_size"])
        )

    def is_capturing(self) -> bool:
        return bool(self.module.cuda.is_initialized() and self.module.cuda.is_current_stream_capturing())

    def meter(self, ordinal: int, stream: int) -> Meter | None:
        return _StreamMeter(self, ordinal, stream) if self._counts(ordinal) else None

    def hand_over(self, array: Any, gpu: Gpu, made_on: int, used_on: Any) -> None:
        with contextlib.suppress(Exception):  # not for sparse tensors, or memory that is not PyTorch's
            array.record_stream(used_on)

    def _counts(self, ordinal: int) -> Any:
        """Return the allocator's statistics. There are none for `cudaMallocAsync`, the driver's pool."""
        cuda = self.module.cuda
        return cuda.get_allocator_backend() == "native" and cuda.memory_stats_as_nested_dict(ordinal)

    def _wrap(self, gpu: Gpu, stream: int) -> Any:
        """Wrap one of our streams. PyTorch's own come from a pool of 32, which the program shares."""
        if stream not in self._streams:
            self._streams[stream] = self.module.cuda.ExternalStream(stream, gpu.ordinal)
        return self._streams[stream]


class _Bytes(NamedTuple):
    """The allocator's counters. The first two are one stream's, and the others the whole GPU's."""

    held: int
    live: int
    ever_handed_out: int
    ever_released: int


class _StreamMeter:
    """Measures a thread's peak by its stream's cache, whose size is that stream's high-water mark."""

    def __init__(self, framework: Torch, ordinal: int, stream: int) -> None:
        self._framework, self._ordinal, self._stream = framework, ordinal, stream
        self._before = self._read()

    def stop(self) -> tuple[int, int]:
        before = self._before
        handed_out = self._framework._counts(self._ordinal)["allocated_bytes"]["all"]["allocated"]
        if handed_out == before.ever_handed_out:  # which saves a snapshot, of about a millisecond
            return 0, 0
        after = self._read()
        least_bytes = max(0, after.held - before.held, after.live - before.live)
        most_bytes = after.ever_handed_out - before.ever_handed_out
        if after.ever_released == before.ever_released:  # or the cache no longer shows the mark
            most_bytes = min(most_bytes, after.held - before.live)
        return least_bytes, max(least_bytes, most_bytes)

    def _read(self) -> _Bytes:
        counts = self._framework._counts(self._ordinal)
        segments = self._framework.segments(self._ordinal, self._stream)
        return _Bytes(
            sum(each["total_size"] for each in segments),
            sum(each["allocated_size"] for each in segments),
            counts["allocated_bytes"]["all"]["allocated"],
            counts["reserved_bytes"]["all"]["freed"],
        )
