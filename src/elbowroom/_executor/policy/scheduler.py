"""Decides which task starts next, and on which device."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from operator import attrgetter

from elbowroom._executor.policy import accounting, graph, oom_policy, waiting
from elbowroom._executor.policy.accounting import own_bytes
from elbowroom._executor.policy.model import Answer, DeviceBudget, Failure, HandleRecord, Task, Version, Wait
from elbowroom._executor.policy.oom_policy import RetryLevel
from elbowroom._executor.policy.worker_budget import WorkerAllowance, would_stay_busy

MOST_AHEAD = 3  # tasks whose data is fetched before there is a worker for them
FIRST_CALL_SECONDS = (
    0.25  # for which the first call of a function may keep the others back, after it last grew
)
CONSUMER_SECONDS = 30.0  # for which a map waits for earlier results to be let go
STALL_SECONDS = 1.0  # after which tasks are taken to be waiting for others, in some way that we cannot see
IDLE_GUESS_SECONDS = 5.0  # without CPU use, after which a guessed size keeps no task from starting
_WINDOW = 32
_NOTABLE_GROWTH = 1 / 64  # of the capacity

_number = attrgetter("number")


class Scheduler:
    def __init__(self, budgets: list[DeviceBudget], max_workers: int) -> None:
        self.budgets, self.max_workers = budgets, max_workers
        self.unfinished: dict[Task, None] = {}
        self.wanted: set[Task] = set()  # by threads that are not workers
        self.is_closed = False
        self.is_holding = False  # a map is waiting for its consumer
        self.busy = self.blocked = self.peak_running = 0
        self.progress_at = 0.0
        self._anywhere: deque[Task] = deque()
        self._urgent: list[Task] = []
        self._children: dict[Task, None] = {}
        self._has_data = self._is_stalled = False
        self._count = self._unmapped = 0
        self._allowance = WorkerAllowance()

    def add(self, task: Task, now: float) -> None:
        if not self.unfinished:
            self.progress_at, self._is_stalled = now, False
            self._allowance = WorkerAllowance()
        self._count = task.number = self._count + 1
        self.unfinished[task] = None
        self._unmapped += not task.is_mapped
        if task.parent:
            self._children[task] = None
        if self.budgets[0].has_costly_workers:
            self._allowance.add(task)
        if task.uses:
            self._has_data = True
            graph.link(task)
        if not task.before:
            self._enqueue(task)

    def dispatch(self, now: float) -> list[Task]:
        """Admit and start what fits. Returns the tasks that are now staging or running, and need a thread."""
        begun: list[Task] = []
        self.is_holding = False
        if len(self.budgets) == 1:
            budget = self.budgets[0]
            while (
                budget.busy < budget.concurrency.value or self._has_data or self._urgent
            ) and self._advance(budget, now, begun):
                pass
        else:
            while any(
                self._advance(each, now, begun) for each in sorted(self.budgets, key=attrgetter("busy"))
            ):
                pass
        return begun

    def staged(self, task: Task) -> None:
        assert task.budget
        task.phase = "staged"
        bisect.insort(task.budget.staged, task, key=_number)

    def unstart(self, task: Task) -> None:
        """Take back the start of a task for which no thread could be made."""
        assert task.budget
        self.free_worker(task)
        task.budget.workers -= 1
        task.budget.is_warming = False
        task.budget.ahead += 1
        self.staged(task)

    def finish(self, task: Task, now: float, failure: Failure | None) -> None:
        """End a task. Its worker stays busy until `free_worker`, as it has the future's callbacks to run."""
        budget = task.budget
        assert budget
        accounting.release(budget, task)
        budget.concurrency.finish(now, task.seconds)
        task.phase = "done"
        self.progress_at = budget.active_at = now
        del self.unfinished[task]
        self._unmapped -= not task.is_mapped
        if task.parent:
            task.parent = None
            del self._children[task]
        if not task.uses:
            return
        if failure:
            graph.mark_failed(task, failure)
        for use in task.uses:
            array, use.array = use.array, None
            if array is not None and not failure:
                self._replace(use.record, version := Version(use.record, {budget: array}))
                budget.data.keep(version)
        for later in graph.unlink(task):
            self._enqueue(later)
        for use in task.uses:
            if use.record.is_freed and not use.record.users:
                self._replace(use.record, None)
        task.uses = ()

    def retry(self, task: Task, retry_level: RetryLevel, concurrent_tasks: int, seen_bytes: int) -> None:
        budget = task.budget
        assert budget
        accounting.release(budget, task)
        budget.concurrency.back_off(concurrent_tasks)
        task.tried_at = task.cleared_at = task.refused_at = -1
        task.retry_level, task.task_limit = retry_level, oom_policy.task_limit(retry_level, concurrent_tasks)
        if retry_level is RetryLevel.FALLBACK:
            task.declared_bytes = task.floor_bytes = 0
        else:
            task.floor_bytes = max(task.floor_bytes, seen_bytes)
        self._requeue(task)

    def free_worker(self, task: Task) -> None:
        assert task.budget
        task.budget.busy -= 1
        task.budget.releases += 1
        self.busy -= 1
        while task.awaited:
            self.unblock(task, next(iter(task.awaited)))

    def count_concurrent(self, task: Task) -> int:
        """Return how many tasks ran with this one, itself included, but not those that wait for another."""
        budget = task.budget
        assert budget
        has_overlapped = budget.starts != task.start_count
        return max(task.concurrent_tasks, len(budget.admitted) - budget.blocked, 1 + has_overlapped)

    def learn(self, task: Task, least_bytes: int, most_bytes: int) -> None:
        task.footprint.learn(least_bytes, most_bytes)
        self._allowance.revise()

    def note_running(self, task: Task, seen_bytes: int, now: float) -> None:
        """Note how much a running call of unknown size has been seen to use."""
        budget, footprint = task.budget, task.footprint
        assert budget
        if seen_bytes - footprint.family.noted_bytes > _NOTABLE_GROWTH * budget.capacity_bytes:
            footprint.family.noted_bytes, budget.grew_at = seen_bytes, now
        footprint.note_running(seen_bytes)
        if task.phase == "running":
            accounting.reserve(budget, task, max(own_bytes(task), seen_bytes))

    def note_out_of_memory(self, task: Task, concurrent_tasks: int, seen_bytes: int) -> None:
        """Learn from a task that has failed for good for lack of memory, so that others like it do not."""
        assert task.budget
        task.budget.concurrency.back_off(concurrent_tasks)
        if concurrent_tasks > 1 and seen_bytes and task.footprint.family.known:
            self.learn(task, seen_bytes, seen_bytes)
        elif concurrent_tasks > 1:
            task.footprint.note_running(seen_bytes)

    def wait(self, wait: Wait) -> None:
        """Queue a waiting allocation. While there is one, only tasks that another awaits are admitted."""
        task, budget = wait.task, wait.task.budget
        assert budget
        budget.waits[task] = wait
        if wait.has_failed and task.tried_at == budget.releases:
            budget.retried_at = -1  # it is the next one's turn
        elif wait.has_failed and task.tried_at < 0:
            budget.concurrency.back_off(self.count_concurrent(task))

    def answer_waits(self, budget: DeviceBudget, now: float) -> Iterator[tuple[Wait, Answer]]:
        awaits_consumer = self._awaits_consumer(budget, now)
        self.is_holding |= awaits_consumer
        for wait, answer in waiting.answers(budget, now, awaits_consumer=awaits_consumer):
            while answer is Answer.CLEAR and budget.staged:  # their data gives way too
                budget.ahead -= 1
                accounting.release(budget, task := budget.staged.pop())
                self._requeue(task)
            yield wait, answer

    def block(self, waiter: Task, awaited: Task) -> bool:
        """Note that one task waits for another. Returns False if it would wait for ever."""
        needed = list(graph.prerequisites(awaited))
        if waiter in needed and waiter.phase != "done":
            return False
        for task in needed:
            self._make_urgent(task)
        if not waiter.awaited:
            assert waiter.budget
            waiter.awaited = []
            waiter.budget.blocked += 1
            self.blocked += 1
        assert isinstance(waiter.awaited, list)
        waiter.awaited.append(awaited)
        return True

    def unblock(self, waiter: Task, awaited: Task) -> None:
        if awaited in waiter.awaited:
            assert isinstance(waiter.awaited, list) and waiter.budget
            waiter.awaited.remove(awaited)
            if not waiter.awaited:
                waiter.budget.blocked -= 1
                self.blocked -= 1

    def free(self, record: HandleRecord) -> None:
        if not record.is_freed:
            record.is_freed = True
            if record.home:
                record.home.homed_bytes -= record.size_bytes
            if not record.users:
                self._replace(record, None)

    def tick(self, now: float) -> None:
        for budget in self.budgets:
            if budget.waits and not budget.blocked:
                budget.concurrency.suspend(now)
            elif {task.is_executing for task in budget.admitted if task.phase == "running"} == {False}:
                budget.concurrency.note_progress(now)
            budget.concurrency.tick(
                now, sum(map(len, (budget.ready, budget.staged, self._anywhere, self._urgent)))
            )
        self._is_stalled = now - self.progress_at >= STALL_SECONDS
        if self._is_stalled:
            for budget in self.budgets:
                if now - budget.active_at >= IDLE_GUESS_SECONDS:
                    self._drop_guesses(budget)
            for task in self._children:
                if task.phase == "ready" and task.parent and task.parent.phase == "running":
                    task.is_forced, self.progress_at = True, now
                    self._make_urgent(task)
                    break

    def _drop_guesses(self, budget: DeviceBudget) -> None:
        """Count tasks of unknown size by what they are seen to use: idle ones may be waiting for the next."""
        if not (queued := [queue[0] for queue in (budget.ready, self._anywhere) if queue]):
            return
        for task in (*budget.admitted, *queued):
            if task.declared_bytes is None and task.footprint.drop_guess() and task in budget.admitted:
                accounting.unreserve(budget, task, own_bytes(task))

    def _replace(self, record: HandleRecord, successor: Version | None) -> None:
        """Replace a record's version in one assignment, since `snapshot` reads it without the lock."""
        version, record.version = record.version, successor
        if version:
            version.is_dead, version.stored = True, None
            for budget in self.budgets:
                accounting.drop(budget, version)

    def _make_urgent(self, task: Task) -> None:
        """Put a task ahead of the queue. Its old place is skipped when that is reached."""
        if not task.is_urgent:
            task.is_urgent = True
            if task.phase == "ready":
                self._urgent.append(task)

    def _requeue(self, task: Task) -> None:
        for use in task.uses:
            use.array = None
        self._enqueue(task)

    def _enqueue(self, task: Task) -> None:
        task.phase = "ready"
        if task.uses and not task.is_skipped:
            graph.skip_if_failed(task)
        if task.is_urgent:
            self._urgent.append(task)
            return
        budget = task.place if len(self.budgets) > 1 else self.budgets[0]
        queue = budget.ready if budget else self._anywhere
        if queue and queue[-1].number > task.number:
            bisect.insort(queue, task, key=_number)
        else:
            queue.append(task)

    def _advance(self, budget: DeviceBudget, now: float, begun: list[Task]) -> bool:
        """Start or admit one task, if that can be done."""
        if budget.staged and self._has_worker(budget, 0, lends=True):
            budget.ahead -= 1
            begun.append(self._start(budget, budget.staged.popleft()))
            return True
        task = self._take(budget, now)
        if task is None:
            return False
        family, budget.active_at = task.footprint.family, now
        if family.first_call_at is None and not task.is_skipped:
            family.first_call_at = budget.grew_at = now
            budget.concurrency.reset_for_new_function()
        if accounting.admit(budget, task):
            task.phase = "staging"
            budget.ahead += 1
            begun.append(task)
        elif task.uses:
            budget.ahead += 1
            self.staged(task)
        else:
            begun.append(self._start(budget, task))
        return True

    def _start(self, budget: DeviceBudget, task: Task) -> Task:
        budget.busy += 1
        self.busy += 1
        if budget.busy > budget.workers:
            budget.workers += 1
            budget.is_warming = budget.has_costly_workers and (
                budget.workers == 1 or not budget.is_cost_known
            )
        task.phase, task.concurrent_tasks = "running", len(budget.admitted) - budget.blocked
        task.start_count = budget.starts = budget.starts + 1
        if self.busy > self.peak_running:  # a worker is still busy for a moment after its task
            running = sum(len(each.admitted) - each.ahead - each.blocked for each in self.budgets)
            self.peak_running = max(self.peak_running, running)
        return task

    def _take(self, budget: DeviceBudget, now: float) -> Task | None:
        for task in reversed(self._urgent):  # the newest first, so that a recursion goes deep and not wide
            if task.place in (None, budget):
                if not self._may_start_urgent(budget, task):
                    return None
                self._urgent.remove(task)
                return task
        if budget.waits or (budget.busy >= budget.concurrency.value and not self._has_data):
            return None
        here, anywhere = budget.ready, self._anywhere
        while here and here[0].is_urgent:
            here.popleft()
        while anywhere and anywhere[0].is_urgent:
            anywhere.popleft()
        if not (here or anywhere):
            return None
        if chosen := self._choose(
            budget, heapq.merge(here, anywhere, key=_number) if anywhere else here, now
        ):
            (anywhere if anywhere and chosen.place is None else here).remove(chosen)
        return chosen

    def _may_start_urgent(self, budget: DeviceBudget, task: Task) -> bool:
        need_bytes, active = (
            accounting.need(budget, task),
            len(budget.admitted) - budget.blocked - len(budget.waits),
        )
        if task.is_forced:
            return self.busy - self.blocked < self.max_workers
        if not self._has_worker(budget, need_bytes, lends=True) or budget.must_clear_for(task):
            return False
        return active <= 0 or (need_bytes <= budget.room_bytes and not self._is_at_task_limit(budget, task))

    def _choose(self, budget: DeviceBudget, queued: Iterable[Task], now: float) -> Task | None:
        """Return the oldest task if it fits; else a later one, if the oldest would still fit beside it."""
        later = iter(queued)
        head = next(later)
        if not self._has_place(budget, head, 0) or budget.must_clear_for(head):
            return None
        if head.is_skipped or not (budget.admitted or budget.result_bytes):
            return head
        need_bytes = accounting.need(budget, head)
        if not budget.admitted:
            self.is_holding |= (
                is_held := need_bytes > budget.room_bytes and self._awaits_consumer(budget, now)
            )
            return None if is_held else head
        if self._is_at_task_limit(budget, head):
            return None
        if self._fits(budget, head, need_bytes, now):
            return head
        spare_bytes = budget.ceiling_bytes - need_bytes - budget.data.pinned_bytes
        spare_bytes -= sum(task.reserved_bytes for task in budget.admitted if task.number > head.number)
        for task in itertools.islice(later, _WINDOW if spare_bytes >= 0 else 0):
            if task.is_urgent or task.task_limit:
                continue
            if (need_bytes := accounting.need(budget, task)) <= spare_bytes and self._fits(
                budget, task, need_bytes, now
            ):
                return task
        return None

    def _fits(self, budget: DeviceBudget, task: Task, need_bytes: int, now: float) -> bool:
        if need_bytes > budget.room_bytes:
            return False
        if not task.footprint.family.known and not self._is_safe_to_guess(budget, task, now):
            return False
        return self._has_place(budget, task, need_bytes)

    def _is_safe_to_guess(self, budget: DeviceBudget, task: Task, now: float) -> bool:
        """Return whether a call may start before any call of its function has ended."""
        began_at = task.footprint.family.first_call_at
        if began_at is None or task.declared_bytes is not None:
            return True
        if (
            task.awaits_first_call
            and now - max(began_at, 0.0 if task.may_retry else budget.grew_at) < FIRST_CALL_SECONDS
        ):
            return False
        sizes = {
            each: each.allowed_bytes if each.footprint.varies else each.reserved_bytes
            for each in budget.admitted
        }
        sizes[task] = own_bytes(task)
        return task.may_retry or waiting.leaves_room_to_finish(budget, sizes, now)

    def _is_at_task_limit(self, budget: DeviceBudget, task: Task) -> bool:
        if not (budget.task_limits or task.task_limit or budget.is_yielding):
            return False
        limits = [limit for other, limit in budget.task_limits.items() if not other.awaited]
        limit = 1 if budget.is_yielding else min([*limits, task.task_limit or self.max_workers + MOST_AHEAD])
        return len(budget.admitted) - budget.blocked >= limit

    def _has_place(self, budget: DeviceBudget, task: Task, need_bytes: int) -> bool:
        return budget.ahead < MOST_AHEAD and (
            bool(task.uses) or self._has_worker(budget, need_bytes, lends=False)
        )

    def _has_worker(self, budget: DeviceBudget, need_bytes: int, *, lends: bool) -> bool:
        """Return whether there is, or may be, a worker. If `lends`, one that awaits a task is not counted."""
        busy_here, busy = budget.busy, self.busy
        if lends:
            busy_here, busy = busy_here - budget.blocked, busy - self.blocked
        if busy_here >= budget.concurrency.value or busy >= self.max_workers:
            return False
        if budget.busy < budget.workers or not busy_here:
            return True
        if budget.is_warming or budget.is_yielding:
            return False
        if budget.awaits_a_caller and not self._is_stalled:
            return False
        if not budget.worker_cost_bytes:
            return True
        spare_bytes = self._allowance.spare_bytes(budget, is_stalled=self._is_stalled)
        if budget.worker_cost_bytes > min(spare_bytes, budget.room_bytes - need_bytes):
            return False
        if lends or self._is_stalled:
            return True
        queued = itertools.islice(itertools.chain(budget.ready, self._anywhere), _WINDOW)
        return would_stay_busy(budget, list(queued))

    def _awaits_consumer(self, budget: DeviceBudget, now: float) -> bool:
        """Return whether a `map` should wait for its caller to drop results: only if nobody is waiting."""
        if self._unmapped or self.is_closed or not budget.result_bytes:
            return False
        if any(task.phase != "done" for task in list(self.wanted)):  # its waiter may not have woken yet
            return False
        return now - self.progress_at < CONSUMER_SECONDS
