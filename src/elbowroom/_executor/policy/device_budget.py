"""One device's accounts: what there is, what is promised, and whether a task fits."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from elbowroom._executor.policy.concurrency import Width
from elbowroom._executor.policy.model import Mode, Task, Version, Wait
from elbowroom._executor.policy.residency import Residency

_ROOMY_WORKERS = 4
_CACHE_MARGIN = 2
_TOLERATED_WASTE = 1 / 16


class Cost(NamedTuple):
    """Of a worker that has made every handle."""

    worker_bytes: int
    taken_bytes: int = 0  # by the one that was measured
    outside_pools_bytes: int | None = None  # the level afterwards. None if it is a guess, to be made again
    outside_share: float = 1.0  # of the cost; the rest is workspace, which comes from a pool with its handle


class Lane:
    def __init__(
        self, index: int, limit_bytes: int, most_workers: int, has_costly_workers: bool = False
    ) -> None:
        self.index, self.has_costly_workers = index, has_costly_workers
        self.limit_bytes = self.capacity_bytes = limit_bytes
        self._expected_bytes = 0
        self.reserved_bytes = self.result_bytes = 0
        self.data = Residency()
        self.homed_bytes = 0

        self.ready: deque[Task] = deque()
        self.admitted: dict[Task, None] = {}
        self.staged: deque[Task] = deque()
        self.ahead = 0  # admitted, and not yet running
        self.crowd_limits: dict[Task, int] = {}

        self.waits: dict[Task, Wait] = {}
        self.releases = 0  # how often a task or a result has given memory back
        self.retried_at = -1  # that count, while a failed allocation that was let go has not failed again
        self.grew_at = 0.0  # when its largest task last grew
        self.active_at = 0.0  # when a task last began or ended, or its workers were last seen to use the CPU

        self.width = Width(most_workers)
        self.workers = self.busy = self.blocked = self.starts = 0
        self.worker_cost_bytes, self.is_priced = 0, False
        self.unspent_bytes = 0  # what the workers are seen not to have taken of that
        self._outside_pools_bytes = 0.0  # its level with only the first worker there
        self._outside_share = 1.0
        self.is_warming = False  # no other worker is added until it is seen what this one costs
        self.is_yielding = False  # another process is waiting for this GPU
        self.evictions = 0

    @property
    def worker_bytes(self) -> int:
        """The first worker is free: without it nothing would run at all."""
        return max(0, self.workers - 1) * self.worker_cost_bytes - self.unspent_bytes

    @property
    def is_tight(self) -> bool:
        return self.room_bytes < _ROOMY_WORKERS * self.worker_cost_bytes

    @property
    def awaits_a_caller(self) -> bool:
        """One more worker would most likely wait as well, and making it would hold up that caller's calls."""
        return any(task.is_behind for task in self.admitted)

    @property
    def ceiling_bytes(self) -> int:
        """What a task could have once the others had ended."""
        return self.capacity_bytes - self.result_bytes - self.worker_bytes

    @property
    def room_bytes(self) -> int:
        """What a task could have now, if idle data left."""
        return self.ceiling_bytes - self.reserved_bytes - self.data.pinned_bytes

    def must_clear_for(self, task: Task) -> bool:
        """It is to run alone, and a worker is busy, if only in a callback that keeps its handles."""
        return task.crowd_limit == 1 and self.busy > self.blocked

    def survey(self, available_bytes: int, margin: float) -> None:
        """Admitted tasks have taken somewhere between none and all of what they were promised.

        Within those bounds the figure from a quiet moment stands. Beyond them, somebody else has moved.
        """
        data = self.data
        least = available_bytes + self.result_bytes + self.worker_bytes + data.idle_bytes + data.leaving_bytes
        most = least + self.reserved_bytes + data.pinned_bytes
        self._expected_bytes = max(self._expected_bytes, least) if self.admitted else most
        self.capacity_bytes = min(self.limit_bytes, int(min(self._expected_bytes, most) * (1 - margin)))

    def price_workers(self, cost: Cost) -> None:
        self.worker_cost_bytes, self.unspent_bytes = cost.worker_bytes, 0
        self.is_priced = cost.outside_pools_bytes is not None
        self._outside_share = cost.outside_share
        self._outside_pools_bytes = (cost.outside_pools_bytes or 0) - self.worker_bytes * cost.outside_share
        if self.workers <= 1:
            self._expected_bytes -= cost.taken_bytes

    def audit_workers(self, outside_pools_bytes: int, cold_workers: int) -> None:
        """That level also moves with what others free, so a cold worker is believed to save half at most."""
        if self.is_priced:
            most_bytes = self.worker_bytes + self.unspent_bytes
            spent_bytes = int(max(0, outside_pools_bytes - self._outside_pools_bytes) / self._outside_share)
            most_saved_bytes = cold_workers * self.worker_cost_bytes // 2
            self.unspent_bytes = max(0, min(most_bytes - spent_bytes, most_saved_bytes))

    def dismiss(self) -> None:
        self.workers, self.unspent_bytes = self.workers - 1, 0

    def count_fitting(self, need_bytes: int) -> int:
        """Of tasks that each need so much, and a worker."""
        cost_bytes = self.worker_cost_bytes
        return max(0, self.capacity_bytes - self.result_bytes + cost_bytes) // max(1, need_bytes + cost_bytes)

    def first_cache_bytes(self, task: Task) -> int:
        """Return what a new worker caches in advance for tasks like this one, or 0 if that is much."""
        size_bytes = _CACHE_MARGIN * (own_bytes(task) - task.written_bytes)
        return size_bytes if size_bytes * self.width.most <= _TOLERATED_WASTE * self.capacity_bytes else 0

    def would_waste(self, cached_bytes: int, task: Task) -> bool:
        """A small task cuts up a large block in its stream's cache, and none of that can then be freed.

        Freeing it first waits for every kernel, so it is left where every worker could keep one like it.
        """
        return (
            cached_bytes - task.reserved_bytes > _TOLERATED_WASTE * self.capacity_bytes
            and self.workers * cached_bytes > self.ceiling_bytes
            and not task.uses
        )

    def need(self, task: Task) -> int:
        if task.is_void:
            return 0
        need_bytes = own_bytes(task)
        if task.uses:
            need_bytes += sum(
                version.record.size_bytes for version in self.sources(task) if version not in self.data.pins
            )
        return need_bytes

    def sources(self, task: Task) -> list[Version]:
        """The versions that must be here. A writer's need not: its copy can be filled from anywhere."""
        read, written = [], []
        for use in task.uses:
            if (version := use.record.version) is None:
                continue
            if use.mode is Mode.READ:
                read.append(version)
            elif self in version.arrays:
                written.append(version)
        if written and task.crowd_limit != 1:
            total_bytes = own_bytes(task) + sum(each.record.size_bytes for each in (*read, *written))
            if total_bytes <= self.ceiling_bytes:
                return read + written
        return read

    def admit(self, task: Task) -> bool:
        """Returns whether data has to be moved before it can run."""
        self.admitted[task] = None
        task.lane, task.reserved_bytes = self, 0 if task.is_void else own_bytes(task)
        task.allowed_bytes = task.reserved_bytes and usual_bytes(task)
        self.reserved_bytes += task.reserved_bytes
        if task.is_void:
            return False
        if task.crowd_limit:
            self.crowd_limits[task] = task.crowd_limit
        must_fetch = False
        if task.uses:
            sources = self.sources(task)
            for use in task.uses:
                if (version := use.record.version) is not None:
                    must_fetch = must_fetch or self not in version.arrays
                    if version in sources:
                        use.pinned = version
                        self.data.pin(version)
                    else:
                        must_fetch = True
        if self.data.idle or self.data.leaving:
            task.awaits_room = self.make_room(everything=task.crowd_limit == 1)
        return must_fetch or bool(task.awaits_room)

    def reserve(self, task: Task, size_bytes: int) -> None:
        """Raise an admitted task's reservation to at least that."""
        growth_bytes = max(0, size_bytes - task.reserved_bytes)
        task.reserved_bytes += growth_bytes
        self.reserved_bytes += growth_bytes

    def unreserve(self, task: Task, size_bytes: int) -> None:
        """Lower an admitted task's reservation to at most that."""
        spare_bytes = max(0, task.reserved_bytes - size_bytes)
        task.reserved_bytes -= spare_bytes
        task.allowed_bytes = min(task.allowed_bytes, size_bytes)
        self.reserved_bytes -= spare_bytes

    def release(self, task: Task) -> None:
        del self.admitted[task]
        if self.waits:  # the shim may have given up by itself
            self.waits.pop(task, None)
        self.reserved_bytes -= task.reserved_bytes
        if task.crowd_limit:
            self.crowd_limits.pop(task, None)
        for use in task.uses:
            if use.pinned:
                self.unpin(use.pinned)
                use.pinned = None

    def unpin(self, version: Version) -> None:
        if self.data.unpin(version) and (version.is_dead or self not in version.arrays):
            self.drop(version)

    def drop(self, version: Version) -> None:
        if version not in self.data.pins:
            self.data.forget(version)
            version.arrays.pop(self, None)

    def make_room(self, *, everything: bool = False, extra_bytes: int = 0) -> tuple[Version, ...]:
        """Drop what is clean. Returns what must be written back before all that is promised fits."""
        data = self.data
        excess_bytes = data.idle_bytes if everything else data.idle_bytes + extra_bytes - self.room_bytes
        if excess_bytes > 0:
            for version in data.victims(excess_bytes):
                self.evictions += 1
                if version.stored is None:
                    data.send_off(version)
                else:
                    self.drop(version)
        must_wait = everything or data.idle_bytes + data.leaving_bytes + extra_bytes > self.room_bytes
        return tuple(data.leaving) if must_wait else ()

    def see_off(self, version: Version) -> None:
        """Its write-back has ended. It stays if that failed, or if a task has claimed it since."""
        if version in self.data.leaving:
            if version.stored is None:
                self.data.forget(version)
                self.data.keep(version)
            else:
                self.drop(version)


def own_bytes(task: Task) -> int:
    """What the function allocates, and the arrays that it is given to write in."""
    size_bytes = task.footprint.estimate() if task.declared_bytes is None else task.declared_bytes
    if size_bytes < task.floor_bytes:
        size_bytes = task.floor_bytes
    return size_bytes + task.written_bytes


def expected_bytes(task: Task) -> int:
    """Return the part of `own_bytes` that it is declared or known to need."""
    return own_bytes(task) - (task.footprint.doubtful_bytes() if task.declared_bytes is None else 0)


def usual_bytes(task: Task) -> int:
    """Return what it may take without asking: its estimate or, where such calls vary, the least they need."""
    return expected_bytes(task) if task.declared_bytes is None and task.footprint.varies else own_bytes(task)
