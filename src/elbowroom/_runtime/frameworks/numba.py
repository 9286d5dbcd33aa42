"""Numba, which defers its frees. Its arrays are known only by `__cuda_array_interface__`."""

from __future__ import annotations

from elbowroom._injected import helper
from elbowroom._runtime.frameworks.base import Framework, Pool


class Numba(Framework):
    name = "numba.cuda.cudadrv.driver"

    def pool(self, ordinal: int) -> Pool:
        if (manager := helper.numba_managers().get(ordinal)) is None:
            return Pool()
        idle_bytes = manager.deallocations._size
        return Pool(idle_bytes + sum(block.size for block in list(manager.allocations.values())), idle_bytes)
