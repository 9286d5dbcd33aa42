"""NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from elbowroom._executor import native_hooks
from elbowroom._executor.frameworks.base import Framework

if TYPE_CHECKING:
    from elbowroom._executor.cuda_context import Gpu


class NumPy(Framework):
    name = "numpy"

    def owns(self, kind: type) -> bool:
        return issubclass(kind, self.module.ndarray)

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        is_masked = any(hasattr(each, "_mask") for each in arrays)
        return (self.module.ma if is_masked else self.module).concatenate(arrays)

    def packed(self, array: Any) -> Any:
        if array.dtype.hasobject or hasattr(array, "_mask"):
            raise TypeError("put() takes a plain array of numbers, not one of objects, or with a mask")
        return self.module.asarray(array, order="C")

    def address(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])

    def empty(self, shape: tuple[int, ...], dtype: Any, gpu: Gpu | None, stream: int | None = None) -> Any:
        return self.module.empty(shape, dtype)

    def hook(self, watch: native_hooks.Watch, *, on_gpu: bool) -> None:
        native_hooks.wrap_numpy(self.module)

    def for_reading(self, array: Any) -> Any:
        view = array.view()
        view.flags.writeable = False
        return view
