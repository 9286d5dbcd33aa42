"""What kind of array a handle holds: as it was put, and as tasks get it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from elbowroom._executor import frameworks
from elbowroom._executor.cuda_context import Gpu
from elbowroom._executor.data.tiers import MAPPED_BYTES, host_buffer
from elbowroom._executor.frameworks.base import Framework


class Layout(NamedTuple):
    shape: tuple[int, ...]
    framework: Framework
    dtype: Any
    origin: Framework
    origin_dtype: Any
    is_from_host: bool

    def allocate(self, gpu: Gpu | None) -> Any:
        """For a handle. It is dropped only when no stream is using it, so any stream may use it at once."""
        if gpu is None:
            # malloc would keep a freed array for the thread that made it, far beyond the budget.
            size_bytes = math.prod(self.shape) * self.dtype.itemsize
            if size_bytes >= MAPPED_BYTES:
                return self.framework.from_buffer(host_buffer(size_bytes)[0], self.shape, self.dtype)
            return self.framework.empty(self.shape, self.dtype, None)
        with gpu:
            array = self.framework.empty(self.shape, self.dtype, gpu, gpu.data_stream)
            gpu.drain(gpu.data_stream)  # in case the allocator is one that works in stream order
        return array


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
        framework = next((each for each in frameworks.on_gpus() if each.has_handles), frameworks.BARE)
        dtype = framework.dtype_for(dtype)
    elif for_gpu and origin is frameworks.TORCH and not origin.uses_gpus():
        raise ValueError('this PyTorch cannot use a GPU; give the executor device="cpu"')
    return Layout(tuple(array.shape), framework, dtype, origin, array.dtype, is_from_host)
