"""Which task goes next, and where."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from operator import attrgetter

from elbowroom._executor.policy import graph, oom_policy, waiting
from elbowroom._executor.policy.device_budget import Lane, own_bytes
from elbowroom._executor.policy.model import Answer, Failure, Record, Task, Version, Wait
from elbowroom._executor.policy.oom_policy import Rung
from elbowroom._executor.policy.worker_budget import Outlook, would_stay_busy

MOST_AHEAD = 3  # tasks whose data is fetched before there is a worker for them
PILOT_SECONDS = 0.25  # for which the first call of a function may keep the others back, after it last grew
CONSUMER_SECONDS = 30.0  # for which a map waits for earlier results to be let go
STALL_SECONDS = 1.0  # after which tasks are taken to be waiting for others, in some way that we cannot see
IDLE_GUESS_SECONDS = 5.0  # without CPU use, after which a guessed size keeps no task from starting
_WINDOW = 32
_NOTABLE_GROWTH = 1 / 64  # of the capacity

_number = attrgetter("number")


class Scheduler:
    def __init__(self, lanes: list[Lane], max_workers: int) -> None:
        self.lanes, self.max_workers = lanes, max_workers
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
        self._count = self._impatient = 0
        self._outlook = Outlook()

    def add(self, task: Task, now: float) -> None:
        if not self.unfinished:
            self.progress_at, self._is_stalled = now, False
            self._outlook.clear()
        self._count = task.number = self._count + 1
        self.unfinished[task] = None
        self._impatient += not task.is_patient
        if task.parent:
            self._children[task] = None
        if self.lanes[0].has_costly_workers:
            self._outlook.add(task)
        if task.uses:
            self._has_data = True
            graph.link(task)
        if not task.before:
            self._enqueue(task)

    def dispatch(self, now: float) -> list[Task]:
        """The tasks that are now STAGING or RUNNING, and need a thread."""
        begun: list[Task] = []
        self.is_holding = False
        if len(self.lanes) == 1:
            lane = self.lanes[0]
            while (lane.busy < lane.width.value or self._has_data or self._urgent) and self._advance(
                lane, now, begun
            ):
                pass
        else:
            while any(self._advance(each, now, begun) for each in sorted(self.lanes, key=attrgetter("busy"))):
                pass
        return begun

    def staged(self, task: Task) -> None:
        assert task.lane
        task.phase = "staged"
        bisect.insort(task.lane.staged, task, key=_number)

    def unstart(self, task: Task) -> None:
        """There is no thread to be had for it."""
        assert task.lane
        self.rest(task)
        task.lane.workers -= 1
        task.lane.is_warming = False
        task.lane.ahead += 1
        self.staged(task)

    def finish(self, task: Task, now: float, failure: Failure | None) -> None:
        """Its worker stays busy until `rest`: it has the future's callbacks to run."""
        lane = task.lane
        assert lane
        lane.release(task)
        lane.width.finish(now, task.seconds)
        task.phase = "done"
        self.progress_at = lane.active_at = now
        del self.unfinished[task]
        self._impatient -= not task.is_patient
        if task.parent:
            task.parent = None
            del self._children[task]
        if not task.uses:
            return
        if failure:
            graph.spoil(task, failure)
        for use in task.uses:
            array, use.array = use.array, None
            if array is not None and not failure:
                self._replace(use.record, version := Version(use.record, {lane: array}))
                lane.data.keep(version)
        for later in graph.unlink(task):
            self._enqueue(later)
        for use in task.uses:
            if use.record.is_freed and not use.record.users:
                self._replace(use.record, None)
        task.uses = ()

    def retry(self, task: Task, rung: Rung, crowd: int, seen_bytes: int) -> None:
        lane = task.lane
        assert lane
        lane.release(task)
        lane.width.run_short(crowd)
        task.tried_at = task.cleared_at = task.refused_at = -1
        task.rung, task.crowd_limit = rung, oom_policy.crowd_limit(rung, crowd)
        if rung is Rung.FALLBACK:
            task.declared_bytes = task.floor_bytes = 0
        else:
            task.floor_bytes = max(task.floor_bytes, seen_bytes)
        self._requeue(task)

    def rest(self, task: Task) -> None:
        assert task.lane
        task.lane.busy -= 1
        task.lane.releases += 1
        self.busy -= 1
        while task.awaited:
            self.unblock(task, next(iter(task.awaited)))

    def crowd(self, task: Task) -> int:
        """How many ran with it, and itself. A waiting parent cannot be made to leave, so is not counted."""
        lane = task.lane
        assert lane
        has_had_company = lane.starts != task.start_count
        return max(task.crowd, len(lane.admitted) - lane.blocked, 1 + has_had_company)

    def learn(self, task: Task, least_bytes: int, most_bytes: int) -> None:
        task.footprint.learn(least_bytes, most_bytes)
        self._outlook.revise()

    def glimpse(self, task: Task, seen_bytes: int, now: float) -> None:
        """A call of unknown size is using that much."""
        lane, footprint = task.lane, task.footprint
        assert lane
        if seen_bytes - footprint.family.noted_bytes > _NOTABLE_GROWTH * lane.capacity_bytes:
            footprint.family.noted_bytes, lane.grew_at = seen_bytes, now
        footprint.glimpse(seen_bytes)
        if task.phase == "running":
            lane.reserve(task, max(own_bytes(task), seen_bytes))

    def ran_short(self, task: Task, crowd: int, seen_bytes: int) -> None:
        """A task has failed for lack of memory, and will not run again. Those like it should not fail too."""
        assert task.lane
        task.lane.width.run_short(crowd)
        if crowd > 1 and seen_bytes and task.footprint.family.known:
            self.learn(task, seen_bytes, seen_bytes)
        elif crowd > 1:
            task.footprint.glimpse(seen_bytes)

    def wait(self, wait: Wait) -> None:
        """While any task waits for memory, only those that a running task awaits are admitted."""
        task, lane = wait.task, wait.task.lane
        assert lane
        lane.waits[task] = wait
        if wait.has_failed and task.tried_at == lane.releases:
            lane.retried_at = -1  # it is the next one's turn
        elif wait.has_failed and task.tried_at < 0:
            lane.width.run_short(self.crowd(task))

    def answer_waits(self, lane: Lane, now: float) -> Iterator[tuple[Wait, Answer]]:
        awaits_consumer = self._awaits_consumer(lane, now)
        self.is_holding |= awaits_consumer
        for wait, answer in waiting.answers(lane, now, awaits_consumer=awaits_consumer):
            while answer is Answer.CLEAR and lane.staged:  # their data gives way too
                lane.ahead -= 1
                lane.release(task := lane.staged.pop())
                self._requeue(task)
            yield wait, answer

    def block(self, waiter: Task, awaited: Task) -> bool:
        """The waiter's worker waits for that task. False if it would wait for ever."""
        needed = list(graph.prerequisites(awaited))
        if waiter in needed and waiter.phase != "done":
            return False
        for task in needed:
            self._hurry(task)
        if not waiter.awaited:
            assert waiter.lane
            waiter.awaited = []
            waiter.lane.blocked += 1
            self.blocked += 1
        assert isinstance(waiter.awaited, list)
        waiter.awaited.append(awaited)
        return True

    def unblock(self, waiter: Task, awaited: Task) -> None:
        if awaited in waiter.awaited:
            assert isinstance(waiter.awaited, list) and waiter.lane
            waiter.awaited.remove(awaited)
            if not waiter.awaited:
                waiter.lane.blocked -= 1
                self.blocked -= 1

    def free(self, record: Record) -> None:
        if not record.is_freed:
            record.is_freed = True
            if record.home:
                record.home.homed_bytes -= record.size_bytes
            if not record.users:
                self._replace(record, None)

    def tick(self, now: float) -> None:
        for lane in self.lanes:
            if lane.waits and not lane.blocked:
                lane.width.suspend(now)
            elif {task.is_inside for task in lane.admitted if task.phase == "running"} == {False}:
                lane.width.excuse(now)
            lane.width.tick(now, sum(map(len, (lane.ready, lane.staged, self._anywhere, self._urgent))))
        self._is_stalled = now - self.progress_at >= STALL_SECONDS
        if self._is_stalled:
            for lane in self.lanes:
                if now - lane.active_at >= IDLE_GUESS_SECONDS:
                    self._drop_guesses(lane)
            for task in self._children:
                if task.phase == "ready" and task.parent and task.parent.phase == "running":
                    task.is_forced, self.progress_at = True, now
                    self._hurry(task)
                    break

    def _drop_guesses(self, lane: Lane) -> None:
        """Count tasks of unknown size by what they are seen to use: idle ones may be waiting for the next."""
        if not (queued := [queue[0] for queue in (lane.ready, self._anywhere) if queue]):
            return
        for task in (*lane.admitted, *queued):
            if task.declared_bytes is None and task.footprint.drop_guess() and task in lane.admitted:
                lane.unreserve(task, own_bytes(task))

    def _replace(self, record: Record, successor: Version | None) -> None:
        """In one step: `snapshot` looks without the lock, and would take a gap for an unfilled handle."""
        version, record.version = record.version, successor
        if version:
            version.is_dead, version.stored = True, None
            for lane in self.lanes:
                lane.drop(version)

    def _hurry(self, task: Task) -> None:
        """Its old place in the queue is skipped when that is reached."""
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
        if task.uses and not task.is_void:
            graph.inherit(task)
        if task.is_urgent:
            self._urgent.append(task)
            return
        lane = task.place if len(self.lanes) > 1 else self.lanes[0]
        queue = lane.ready if lane else self._anywhere
        if queue and queue[-1].number > task.number:
            bisect.insort(queue, task, key=_number)
        else:
            queue.append(task)

    def _advance(self, lane: Lane, now: float, begun: list[Task]) -> bool:
        """Start or admit one task, if that can be done."""
        if lane.staged and self._has_worker(lane, 0, lends=True):
            lane.ahead -= 1
            begun.append(self._start(lane, lane.staged.popleft()))
            return True
        task = self._take(lane, now)
        if task is None:
            return False
        family, lane.active_at = task.footprint.family, now
        if family.pilot_began_at is None and not task.is_void:
            family.pilot_began_at = lane.grew_at = now
            lane.width.meet_new_work()
        if lane.admit(task):
            task.phase = "staging"
            lane.ahead += 1
            begun.append(task)
        elif task.uses:
            lane.ahead += 1
            self.staged(task)
        else:
            begun.append(self._start(lane, task))
        return True

    def _start(self, lane: Lane, task: Task) -> Task:
        lane.busy += 1
        self.busy += 1
        if lane.busy > lane.workers:
            lane.workers += 1
            lane.is_warming = lane.has_costly_workers and (lane.workers == 1 or not lane.is_priced)
        task.phase, task.crowd = "running", len(lane.admitted) - lane.blocked
        task.start_count = lane.starts = lane.starts + 1
        if self.busy > self.peak_running:  # a worker is still busy for a moment after its task
            running = sum(len(each.admitted) - each.ahead - each.blocked for each in self.lanes)
            self.peak_running = max(self.peak_running, running)
        return task

    def _take(self, lane: Lane, now: float) -> Task | None:
        for task in reversed(self._urgent):  # the newest first, so that a recursion goes deep and not wide
            if task.place in (None, lane):
                if not self._may_hurry(lane, task):
                    return None
                self._urgent.remove(task)
                return task
        if lane.waits or (lane.busy >= lane.width.value and not self._has_data):
            return None
        here, anywhere = lane.ready, self._anywhere
        while here and here[0].is_urgent:
            here.popleft()
        while anywhere and anywhere[0].is_urgent:
            anywhere.popleft()
        if not (here or anywhere):
            return None
        if chosen := self._choose(lane, heapq.merge(here, anywhere, key=_number) if anywhere else here, now):
            (anywhere if anywhere and chosen.place is None else here).remove(chosen)
        return chosen

    def _may_hurry(self, lane: Lane, task: Task) -> bool:
        need_bytes, active = lane.need(task), len(lane.admitted) - lane.blocked - len(lane.waits)
        if task.is_forced:
            return self.busy - self.blocked < self.max_workers
        if not self._has_worker(lane, need_bytes, lends=True) or lane.must_clear_for(task):
            return False
        return active <= 0 or (need_bytes <= lane.room_bytes and not self._is_crowded(lane, task))

    def _choose(self, lane: Lane, queued: Iterable[Task], now: float) -> Task | None:
        """The oldest; or a later one, if the oldest would still fit beside all that have overtaken it."""
        later = iter(queued)
        head = next(later)
        if not self._has_place(lane, head, 0) or lane.must_clear_for(head):
            return None
        if head.is_void or not (lane.admitted or lane.result_bytes):
            return head
        need_bytes = lane.need(head)
        if not lane.admitted:
            self.is_holding |= (is_held := need_bytes > lane.room_bytes and self._awaits_consumer(lane, now))
            return None if is_held else head
        if self._is_crowded(lane, head):
            return None
        if self._fits(lane, head, need_bytes, now):
            return head
        spare_bytes = lane.ceiling_bytes - need_bytes - lane.data.pinned_bytes
        spare_bytes -= sum(task.reserved_bytes for task in lane.admitted if task.number > head.number)
        for task in itertools.islice(later, _WINDOW if spare_bytes >= 0 else 0):
            if task.is_urgent or task.crowd_limit:
                continue
            if (need_bytes := lane.need(task)) <= spare_bytes and self._fits(lane, task, need_bytes, now):
                return task
        return None

    def _fits(self, lane: Lane, task: Task, need_bytes: int, now: float) -> bool:
        if need_bytes > lane.room_bytes:
            return False
        if not task.footprint.family.known and not self._is_safe_to_guess(lane, task, now):
            return False
        return self._has_place(lane, task, need_bytes)

    def _is_safe_to_guess(self, lane: Lane, task: Task, now: float) -> bool:
        """Return whether a call may start before any call of its function has ended."""
        began_at = task.footprint.family.pilot_began_at
        if began_at is None or task.declared_bytes is not None:
            return True
        if task.is_careful and now - max(began_at, 0.0 if task.may_retry else lane.grew_at) < PILOT_SECONDS:
            return False
        sizes = {
            each: each.allowed_bytes if each.footprint.varies else each.reserved_bytes
            for each in lane.admitted
        }
        sizes[task] = own_bytes(task)
        return task.may_retry or waiting.leaves_room_to_finish(lane, sizes, now)

    def _is_crowded(self, lane: Lane, task: Task) -> bool:
        if not (lane.crowd_limits or task.crowd_limit or lane.is_yielding):
            return False
        limits = [limit for other, limit in lane.crowd_limits.items() if not other.awaited]
        limit = 1 if lane.is_yielding else min([*limits, task.crowd_limit or self.max_workers + MOST_AHEAD])
        return len(lane.admitted) - lane.blocked >= limit

    def _has_place(self, lane: Lane, task: Task, need_bytes: int) -> bool:
        return lane.ahead < MOST_AHEAD and (
            bool(task.uses) or self._has_worker(lane, need_bytes, lends=False)
        )

    def _has_worker(self, lane: Lane, need_bytes: int, *, lends: bool) -> bool:
        """A worker that waits for a task lends its place, but only to tasks that may be in that one's way."""
        busy_here, busy = lane.busy, self.busy
        if lends:
            busy_here, busy = busy_here - lane.blocked, busy - self.blocked
        if busy_here >= lane.width.value or busy >= self.max_workers:
            return False
        if lane.busy < lane.workers or not busy_here:
            return True
        if lane.is_warming or lane.is_yielding:
            return False
        if lane.awaits_a_caller and not self._is_stalled:
            return False
        if not lane.worker_cost_bytes:
            return True
        spare_bytes = self._outlook.spare_bytes(lane, is_stalled=self._is_stalled)
        if lane.worker_cost_bytes > min(spare_bytes, lane.room_bytes - need_bytes):
            return False
        if lends or self._is_stalled:
            return True
        queued = itertools.islice(itertools.chain(lane.ready, self._anywhere), _WINDOW)
        return would_stay_busy(lane, list(queued))

    def _awaits_consumer(self, lane: Lane, now: float) -> bool:
        """Only results stand in its way, and nobody is waiting for anything."""
        if self._impatient or self.is_closed or not lane.result_bytes:
            return False
        if any(task.phase != "done" for task in list(self.wanted)):  # its waiter may not have woken yet
            return False
        return now - self.progress_at < CONSUMER_SECONDS
