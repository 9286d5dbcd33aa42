"""One device's workers, and which of them gets a task. It is all done under the engine's lock."""

from __future__ import annotations

import bisect
import threading
from collections import deque
from operator import attrgetter

from elbowroom._executor.call import Call
from elbowroom._executor.policy.device_budget import Lane
from elbowroom._executor.policy.warmup_pause import Lull
from elbowroom._executor.worker import Worker

_number = attrgetter("number")


class Crew:
    """A task does not belong to the worker that was added for it, which may be slow to warm: any may take it.

    Of those that are idle the oldest is chosen, since each stream that is used fills a cache of its own.
    """

    def __init__(self, lane: Lane) -> None:
        self.workers: set[Worker] = set()
        self.cold: set[Worker] = set()  # they made no handles in advance
        self._lane, self._lull = lane, Lull()
        self._idle: list[Worker] = []
        self._warming: list[Worker] = []
        self._untried: set[Worker] = set()  # cold, and on their first task
        self.unclaimed: deque[Call] = deque()

    @property
    def is_short(self) -> bool:
        """Whether one more task needs one more worker."""
        return len(self.unclaimed) >= len(self._idle) + len(self._warming)

    @property
    def is_settled(self) -> bool:
        """Whether each worker has made the handles that it is going to."""
        return not (self._warming or self._untried)

    def add(self, worker: Worker, call: Call, now: float) -> None:
        self.workers.add(worker)
        self._lull.begin(now)
        if worker.warms:
            self._warming.append(worker)
            self.unclaimed.append(call)
        else:
            self.cold.add(worker)
            self._untried.add(worker)
            worker.inbox.put(call)

    def deal(self, now: float) -> None:
        while self.unclaimed and self._idle:
            if (self._warming or self._untried or self._lull.is_on) and self._makes_way(now):
                self._lane.width.suspend(now)
                return
            call = self.unclaimed.popleft()
            call.is_behind = bool(call.marks)
            self._idle.pop(0).inbox.put(call)

    def warmed(self, worker: Worker) -> None:
        if worker in self._warming:  # or it has been retired meanwhile
            self._warming.remove(worker)
            self.rest(worker)

    def rest(self, worker: Worker) -> None:
        self._untried.discard(worker)
        bisect.insort(self._idle, worker, key=_number)

    def retire(self, keeping: int = 0) -> list[threading.Thread]:
        """Those that no task needs. CuPy destroys a thread's handles with it."""
        lane, threads = self._lane, []
        for _ in range(lane.workers - lane.busy - keeping):
            worker = (self._warming or self._idle).pop()
            worker.inbox.put(None)
            threads.append(worker.thread)
            self.workers.discard(worker)
            self.cold.discard(worker)
            lane.dismiss()
        return threads

    def _makes_way(self, now: float) -> bool:
        """Not while a task waits for another, which may be among those that would be kept back."""
        lane = self._lane
        is_busy = lane.workers > len(self._idle) + len(self._untried)
        is_wanted = lane.has_costly_workers and not (self.is_settled or lane.blocked)
        return self._lull.holds(now, is_wanted=is_wanted, is_busy=is_busy)
