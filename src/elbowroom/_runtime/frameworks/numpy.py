"""NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import xxhash

from elbowroom._cuda.context import Gpu
from elbowroom._runtime.frameworks import hooks
from elbowroom._runtime.frameworks.base import Framework
from elbowroom._runtime.frameworks.digest import SAMPLES


class NumPy(Framework):
    name = "numpy"

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        is_masked = any(hasattr(each, "_mask") for each in arrays)
        return (self.module.ma if is_masked else self.module).concatenate(arrays)

    def digest(self, array: Any) -> object:
        numpy = self.module
        if not array.flags.writeable:  # perhaps a mapped file, larger than memory
            return array.shape
        if array.dtype.hasobject:
            return array.shape, xxhash.xxh3_64_intdigest(array.tobytes())
        digest = xxhash.xxh3_64()
        for part in (array, *([array._mask] if hasattr(array, "_mask") else [])):
            flags = ["external_loop", "buffered", "zerosize_ok", "grow_inner"]
            for chunk in numpy.nditer(numpy.asarray(part), flags, [["readonly", "contig"]]):
                digest.update(chunk.view("u1"))
        return array.shape, digest.intdigest()

    def sample(self, array: Any) -> object:
        return array.flat[:: max(1, array.size // SAMPLES)].tobytes()

    def packed(self, array: Any) -> Any:
        if array.dtype.hasobject or hasattr(array, "_mask"):
            raise TypeError("put() takes a plain array of numbers, not one of objects, or with a mask")
        return self.module.asarray(array, order="C")

    def address(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])

    def empty(self, shape: tuple[int, ...], dtype: Any, gpu: Gpu | None, stream: int | None = None) -> Any:
        return self.module.empty(shape, dtype)

    def hook(self, watch: hooks.Watch, *, on_gpu: bool) -> None:
        hooks.wrap_numpy(self.module)

    def for_reading(self, array: Any) -> Any:
        view = array.view()
        view.flags.writeable = False
        return view
