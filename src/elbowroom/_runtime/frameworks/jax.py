"""JAX. It has streams and a pool of its own, which say nothing of threads; and its arrays never change."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from elbowroom._cuda.context import Gpu
from elbowroom._runtime.frameworks.base import Framework, Pool


class Jax(Framework):
    name = "jax"
    has_handles = False

    def owns(self, kind: type) -> bool:
        return kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax")

    def ordinal(self, array: Any) -> int | None:
        if array.is_deleted():
            return None
        device = next(iter(array.devices()))
        return device.local_hardware_id if device.platform in ("gpu", "cuda") else None

    def owner(self, array: Any) -> tuple[Any, int]:
        return array, self.size_bytes(array)

    def digest(self, array: Any) -> object:
        """JAX's arrays never change, but one that is donated to a computation is deleted."""
        return array.is_deleted()

    def digested_bytes(self, array: Any) -> int:
        return 0

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return self.module.numpy.concatenate(arrays)

    def uses_gpus(self) -> bool:
        """Asking JAX itself would make it start, and take three quarters of the GPU."""
        return "cuda" in getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())

    def bind(self, gpu: Gpu, stream: int, undo: contextlib.ExitStack) -> None:
        if device := self._device(gpu.ordinal):
            undo.enter_context(self.module.default_device(device))

    def pool(self, ordinal: int) -> Pool:
        counts = (device := self._device(ordinal)) and device.memory_stats()
        if not counts or not counts.get("bytes_limit"):
            return Pool()
        live_bytes = counts["bytes_in_use"]
        held_bytes = max(live_bytes, counts.get("pool_bytes") or 0)
        return Pool(held_bytes, held_bytes - live_bytes, counts["bytes_limit"] - live_bytes)

    def high_water_bytes(self, ordinal: int) -> tuple[int, int]:
        """Return what is in use now, and the most that ever was."""
        counts = ((device := self._device(ordinal)) and device.memory_stats()) or {}
        return counts.get("bytes_in_use", 0), counts.get("peak_bytes_in_use", 0)

    def await_result(self, result: Any) -> None:
        for leaf in self.module.tree_util.tree_leaves(result):
            if self.owns(type(leaf)):
                leaf.block_until_ready()

    def _device(self, ordinal: int) -> Any:
        devices = self.module.local_devices(backend="cuda")
        return next((each for each in devices if each.local_hardware_id == ordinal), None)
