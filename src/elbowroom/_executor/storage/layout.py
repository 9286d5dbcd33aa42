"""The shape, type and library of a handle's array: as it was put, and as tasks get it."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from elbowroom._cuda.context import Copier, Gpu, StreamEvent, borrow_copier
from elbowroom._executor.storage.tiers import MAPPED_BYTES, host_buffer
from elbowroom._runtime import frameworks
from elbowroom._runtime.frameworks.base import Framework


class Layout(NamedTuple):
    shape: tuple[int, ...]
    framework: Framework
    dtype: Any
    origin: Framework
    origin_dtype: Any
    is_from_host: bool
    size_bytes: int

    def allocate(self, gpu: Gpu | None) -> Any:
        """Return a new array for a handle. Any stream may use it at once."""
        if gpu is None:
            # malloc would keep a freed array for the thread that made it, far beyond the budget.
            if self.size_bytes >= MAPPED_BYTES:
                return self.framework.from_buffer(host_buffer(self.size_bytes)[0], self.shape, self.dtype)
            return self.framework.empty(self.shape, self.dtype, None)
        with gpu:
            array = self.framework.empty(self.shape, self.dtype, gpu, gpu.data_stream)
            gpu.synchronize(gpu.data_stream)  # in case the allocator is one that works in stream order
        return array

    def read(
        self, array: Any, gpu: Gpu | None, ready: StreamEvent | None, target: int, copier: Copier
    ) -> None:
        """Copy a handle's array from its device to an address on the copier's, once it is ready."""
        if ready:
            ready.wait()
        copier.synchronize()  # the target may have been freed by work that is still on this stream
        with contextlib.nullcontext(copier) if copier.gpu is gpu else borrow_copier(gpu) as there:
            there.copy(target, self.framework.address(array), self.size_bytes, copier.gpu)
            there.synchronize()


def describe(array: Any, *, for_gpu: bool) -> Layout:
    origin = frameworks.of(array)
    if origin is None or not origin.has_handles:
        raise TypeError(f"put() takes an array of NumPy, PyTorch or CuPy, not {type(array).__name__}")
    is_from_host, framework, dtype = origin.ordinal(array) is None, origin, array.dtype
    if not (for_gpu or is_from_host):
        raise ValueError(
            'put() was given an array on a GPU, and this executor has device="cpu"; copy it to the host'
        )
    if for_gpu and origin is frameworks.NUMPY:
        if dtype.kind not in "biufc" or not dtype.isnative:
            raise TypeError(f"a GPU has no arrays of {dtype}; convert it with astype()")
        framework = next((each for each in frameworks.on_gpus() if each.has_handles), frameworks.RAW)
        dtype = framework.dtype_for(dtype)
    elif for_gpu and origin is frameworks.TORCH and not origin.uses_gpus():
        raise ValueError('this PyTorch cannot use a GPU; give the executor device="cpu"')
    return Layout(
        tuple(array.shape), framework, dtype, origin, array.dtype, is_from_host, origin.size_bytes(array)
    )
