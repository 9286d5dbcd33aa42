"""One device's workers, and which of them gets the next task."""

from __future__ import annotations

import bisect
from collections import deque
from operator import attrgetter
from typing import Generic, TypeVar

from elbowroom._executor.policy import worker_budget
from elbowroom._executor.policy.model import DeviceBudget
from elbowroom._executor.policy.warmup_pause import WarmupPause

_Worker = TypeVar("_Worker")
_Task = TypeVar("_Task")

_number = attrgetter("number")


class WorkerPool(Generic[_Worker, _Task]):
    """Any idle worker may take a task, since the one that was added for it may be slow to warm up.

    The oldest is chosen, since each stream that is used fills a cache of its own.
    """

    def __init__(self, budget: DeviceBudget) -> None:
        self.workers: set[_Worker] = set()
        self.cold: set[_Worker] = set()  # they made no library handles in advance
        self.unclaimed: deque[_Task] = deque()
        self._budget, self._pause = budget, WarmupPause()
        self._idle: list[_Worker] = []
        self._warming: list[_Worker] = []
        self._untried: set[_Worker] = set()  # cold, and on their first task

    @property
    def is_short(self) -> bool:
        """Whether one more task needs one more worker."""
        return len(self.unclaimed) >= len(self._idle) + len(self._warming)

    @property
    def is_settled(self) -> bool:
        """Whether each worker has made all the library handles that it will."""
        return not (self._warming or self._untried)

    def add(self, worker: _Worker, now: float, *, warms: bool) -> None:
        self.workers.add(worker)
        self._pause.begin(now)
        if warms:
            self._warming.append(worker)
        else:
            self.cold.add(worker)
            self._untried.add(worker)

    def assign(self, now: float) -> tuple[_Worker, _Task] | None:
        """Pair the first unclaimed task with an idle worker, if it may start now."""
        if not self._idle:
            return None
        if (self._warming or self._untried or self._pause.is_on) and self._is_paused(now):
            self._budget.concurrency.suspend(now)
            return None
        return self._idle.pop(0), self.unclaimed.popleft()

    def warmed(self, worker: _Worker) -> None:
        if worker in self._warming:  # or it has been retired meanwhile
            self._warming.remove(worker)
            self.make_idle(worker)

    def make_idle(self, worker: _Worker) -> None:
        self._untried.discard(worker)
        bisect.insort(self._idle, worker, key=_number)

    def retire(self, keeping: int) -> list[_Worker]:
        """Remove and return the workers that no task needs, but for `keeping` of them."""
        budget = self._budget
        retired = [(self._warming or self._idle).pop() for _ in range(budget.workers - budget.busy - keeping)]
        for worker in retired:
            self.workers.discard(worker)
            self.cold.discard(worker)
            worker_budget.remove_worker(budget)
        return retired

    def _is_paused(self, now: float) -> bool:
        """Return whether tasks wait for new workers to warm up. Never while one task waits for another."""
        budget = self._budget
        is_busy = budget.workers > len(self._idle) + len(self._untried)
        is_wanted = budget.has_costly_workers and not (self.is_settled or budget.blocked)
        return self._pause.holds(now, is_wanted=is_wanted, is_busy=is_busy)
