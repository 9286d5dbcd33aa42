"""One device's workers, and which of them gets a task. It is all done under the engine's lock."""

from __future__ import annotations

import bisect
import threading
from collections import deque
from operator import attrgetter

from elbowroom._executor.call import Call
from elbowroom._executor.policy.lane import Lane
from elbowroom._executor.worker import Worker

_number = attrgetter("number")


class Crew:
    """On a busy GPU, making a library's handle can take seconds. So a task does not wait for the worker that
    was added for it: it goes to the first one that is free.

    Of those that are idle the oldest is chosen, since each stream that is used fills a cache of its own.
    """

    def __init__(self, lane: Lane) -> None:
        self.cold: set[Worker] = set()  # they made no handles in advance
        self._lane = lane
        self._idle: list[Worker] = []
        self._warming: list[Worker] = []
        self._untried: set[Worker] = set()  # cold, and on their first task
        self.unclaimed: deque[Call] = deque()

    @property
    def is_short(self) -> bool:
        """Whether one more task needs one more worker."""
        return not self._idle and len(self.unclaimed) >= len(self._warming)

    @property
    def is_settled(self) -> bool:
        """Whether each worker has made the handles that it is going to."""
        return not (self._warming or self._untried)

    def add(self, worker: Worker, call: Call) -> None:
        if worker.warms:
            self._warming.append(worker)
            self.give(call)
        else:
            self.cold.add(worker)
            self._untried.add(worker)
            worker.inbox.put(call)

    def give(self, call: Call) -> None:
        if self._idle:
            self._idle.pop(0).inbox.put(call)
        else:
            self.unclaimed.append(call)

    def warmed(self, worker: Worker) -> None:
        if worker in self._warming:  # or it has been retired meanwhile
            self._warming.remove(worker)
            self.rest(worker)

    def rest(self, worker: Worker) -> None:
        self._untried.discard(worker)
        if self.unclaimed:
            worker.inbox.put(self.unclaimed.popleft())
        else:
            bisect.insort(self._idle, worker, key=_number)

    def retire(self, keeping: int = 0) -> list[threading.Thread]:
        """Those that no task needs. CuPy destroys a thread's handles with it."""
        lane, threads = self._lane, []
        for _ in range(lane.workers - lane.busy - keeping):
            worker = (self._warming or self._idle).pop()
            worker.inbox.put(None)
            threads.append(worker.thread)
            self.cold.discard(worker)
            lane.dismiss()
        return threads
