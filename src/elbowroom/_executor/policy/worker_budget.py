"""What workers cost in GPU memory, and how many may be added. Part of that cost is never given back."""

from __future__ import annotations

import math
from typing import NamedTuple

from elbowroom._executor.policy.accounting import own_bytes
from elbowroom._executor.policy.footprints import Footprint
from elbowroom._executor.policy.model import DeviceBudget, Task

_CAUTIOUS_SHARE, _SLIGHT_SHARE = 0.25, 1 / 16
_CACHE_MARGIN = 2
_TOLERATED_WASTE = 1 / 16


class WorkerCost(NamedTuple):
    """The memory taken by a worker that has made all its library handles."""

    worker_bytes: int
    taken_bytes: int = 0  # by the one that was measured
    outside_pools_bytes: int | None = None  # the level afterwards. None if it is a guess, to be made again
    outside_share: float = 1.0  # of the cost; the rest is workspace, which comes from a pool with its handle


def would_stay_busy(budget: DeviceBudget, queued: list[Task]) -> bool:
    """Return whether one more worker would find room for tasks like these, and not only the small ones."""
    count, cost_bytes = budget.workers + 1, budget.worker_cost_bytes
    return (
        budget.worker_bytes + cost_bytes <= _SLIGHT_SHARE * budget.capacity_bytes
        or count * _typical_bytes(queued) + cost_bytes <= budget.room_bytes
        or count * _typical_bytes([*budget.admitted, *queued]) + cost_bytes <= budget.ceiling_bytes
    )


def _typical_bytes(tasks: list[Task]) -> float:
    """Return the root mean square of the tasks' sizes, since it is the large ones that wait for room."""
    return math.hypot(*map(own_bytes, tasks)) / math.sqrt(len(tasks) or 1)


class WorkerAllowance:
    """The memory that workers may take, given the tasks submitted since the queue was last empty."""

    def __init__(self) -> None:
        self._footprints: set[Footprint] = set()
        self._declared_bytes = self._expected_bytes = 0
        self._has_data = self._has_unknowns = False

    def add(self, task: Task) -> None:
        if task.uses:
            self._has_data = True
        if task.declared_bytes is not None:
            self._declared_bytes = max(self._declared_bytes, task.declared_bytes)
        elif task.footprint not in self._footprints:
            self._footprints.add(task.footprint)
            self._consider(task.footprint)

    def revise(self) -> None:
        """Recompute the largest expected task, after a size has been learned."""
        self._expected_bytes, self._has_unknowns = 0, False
        for footprint in self._footprints:
            self._consider(footprint)

    def spare_bytes(self, budget: DeviceBudget, *, is_stalled: bool) -> int:
        """Return what more workers may take: only a share, if there are handles or tasks of unknown size.

        That limit is lifted when nothing finishes, since the tasks may be waiting for each other. Workers
        count in full here: any of them may yet make the library handles that it has done without.
        """
        spare_bytes = budget.ceiling_bytes - max(self._declared_bytes, self._expected_bytes)
        if (self._has_data or self._has_unknowns) and not is_stalled:
            spare_bytes = min(spare_bytes, int(_CAUTIOUS_SHARE * budget.capacity_bytes) - budget.worker_bytes)
        return spare_bytes - budget.unspent_bytes

    def _consider(self, footprint: Footprint) -> None:
        family = footprint.family
        if footprint.known_bytes is not None or family.is_sized_in_bytes or len(family.known) > 1:
            self._expected_bytes = max(self._expected_bytes, footprint.estimate())
        else:
            self._has_unknowns = True


def set_worker_cost(budget: DeviceBudget, cost: WorkerCost) -> None:
    budget.worker_cost_bytes, budget.unspent_bytes = cost.worker_bytes, 0
    budget.is_cost_known = cost.outside_pools_bytes is not None
    budget.outside_share = cost.outside_share
    budget.outside_pools_bytes = (cost.outside_pools_bytes or 0) - budget.worker_bytes * cost.outside_share
    if budget.workers <= 1:
        budget.expected_bytes -= cost.taken_bytes


def correct_worker_cost(budget: DeviceBudget, outside_pools_bytes: int, cold_workers: int) -> None:
    """Credit what workers have not in fact taken. Others' frees look the same, so it is half at most."""
    if budget.is_cost_known:
        most_bytes = budget.worker_bytes + budget.unspent_bytes
        spent_bytes = int(max(0, outside_pools_bytes - budget.outside_pools_bytes) / budget.outside_share)
        most_saved_bytes = cold_workers * budget.worker_cost_bytes // 2
        budget.unspent_bytes = max(0, min(most_bytes - spent_bytes, most_saved_bytes))


def remove_worker(budget: DeviceBudget) -> None:
    budget.workers, budget.unspent_bytes = budget.workers - 1, 0


def count_fitting(budget: DeviceBudget, need_bytes: int) -> int:
    """Return how many tasks of that size would fit, each with a worker."""
    cost_bytes = budget.worker_cost_bytes
    return max(0, budget.capacity_bytes - budget.result_bytes + cost_bytes) // max(1, need_bytes + cost_bytes)


def first_cache_bytes(budget: DeviceBudget, task: Task) -> int:
    """Return what a new worker caches in advance for tasks like this one, or 0 if that is much."""
    size_bytes = _CACHE_MARGIN * (own_bytes(task) - task.written_bytes)
    return (
        size_bytes if size_bytes * budget.concurrency.most <= _TOLERATED_WASTE * budget.capacity_bytes else 0
    )


def would_waste(budget: DeviceBudget, cached_bytes: int, task: Task) -> bool:
    """Return whether to free a stream's cache first, since this small task would split its large block.

    A split block cannot be freed. But freeing waits for every kernel, so it is skipped if every worker could
    keep such a block.
    """
    return (
        cached_bytes - task.reserved_bytes > _TOLERATED_WASTE * budget.capacity_bytes
        and budget.workers * cached_bytes > budget.ceiling_bytes
        and not task.uses
    )
