"""Holds the scheduler under a lock, and hands its decisions to threads."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import cast

from elbowroom._executor import errors
from elbowroom._executor.allocations import Request
from elbowroom._executor.call import Call
from elbowroom._executor.data.prefetch import Traffic
from elbowroom._executor.deferred_calls import Mailbox
from elbowroom._executor.device import Venue
from elbowroom._executor.interrupts import deferring_signals
from elbowroom._executor.monitor import Monitor
from elbowroom._executor.policy.device_budget import Cost, Lane
from elbowroom._executor.policy.footprints import Footprints
from elbowroom._executor.policy.model import Answer, Failure, Record
from elbowroom._executor.policy.oom_policy import Rung
from elbowroom._executor.policy.scheduler import Scheduler
from elbowroom._executor.results import Found, Results
from elbowroom._executor.worker import Worker, this_thread
from elbowroom._executor.worker_pool import Crew

_COUNTED_AS = {Rung.SPLIT: "splits", Rung.FALLBACK: "fallbacks"}


class Engine:
    """Its threads refer to it, and not to the Executor, so that dropping that shuts it down."""

    def __init__(self, venues: list[Venue], limits_bytes: list[int], max_workers: int) -> None:
        self.venues = venues
        self.lanes = [
            Lane(index, limit, max_workers, bool(venues[0].gpu)) for index, limit in enumerate(limits_bytes)
        ]
        self.scheduler = Scheduler(self.lanes, max_workers)
        self.footprints = Footprints()
        self.lock = threading.Lock()
        self.mailbox = Mailbox()
        self.counts: dict[str, int] = defaultdict(int)
        self.refusal: Callable[[], BaseException] | None = None  # of further tasks
        self.crews = [Crew(lane) for lane in self.lanes]
        # With no cycle, pinned memory and the spill file go as soon as the last handle does.
        self.traffic = Traffic(weakref.proxy(self))
        self.monitor = Monitor(weakref.ref(self))
        self._results = Results(self.mailbox)
        self.is_broken = self.is_inherited = False

    # From the program's threads.

    def check_process(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                "an executor and its handles cannot be used after a fork;"
                " pass arrays, and make a new Executor in the child"
            )

    def disown(self) -> None:
        """In a forked child. The threads were not copied, the locks may be held, and the file is shared."""
        self.is_inherited, self.lock = True, threading.Lock()
        self.close()
        self.monitor.forget_thread()
        self.traffic.storeroom.disk.close()

    def submit(self, *calls: Call) -> None:
        now = time.monotonic()
        if not self.scheduler.unfinished:
            self.monitor.freshen()
        with self.lock:
            if self.refusal:
                raise self.refusal()
            if calls[0].uses:
                self.mailbox.empty()
                if any(use.record.is_freed for call in calls for use in call.uses):
                    raise ValueError(f"{calls[0].name}() was given a handle that has been freed")
            self.monitor.wake()
            for call in calls:
                self.counts["submitted"] += not call.is_ours
                if call.rung:
                    self.counts[_COUNTED_AS[call.rung]] += 1
                self.scheduler.add(call, now)
            self.dispatch(now)

    def free(self, record: Record) -> None:
        """It never waits for the lock, so a finalizer may call it. The monitor does what is left."""
        if self.is_inherited:
            return
        self.mailbox.post(functools.partial(self.scheduler.free, record))
        if self.monitor.is_over:
            self.catch_up()

    @deferring_signals
    def catch_up(self) -> None:
        if not self.is_inherited and self.lock.acquire(blocking=False):
            try:
                self.mailbox.empty()
            finally:
                self.lock.release()
            if self.monitor.is_over:  # or it would do this
                self.traffic.storeroom.tidy(may_wait=False)

    def begin_waiting(self, call: Call) -> Callable[[], None] | None:
        """Returns what to call afterwards."""
        worker, scheduler = this_thread.worker, self.scheduler
        if worker is None or worker.engine is not self or (waiter := worker.call) is None:
            scheduler.wanted.add(call)
            if scheduler.is_holding:
                self.mailbox.ring()
            return functools.partial(scheduler.wanted.discard, call)
        with self.lock:
            self.mailbox.empty()
            if call.phase == "done":
                return None
            if not scheduler.block(waiter, call):
                raise RuntimeError(
                    f"{waiter.name}() would wait for ever for {call.name}(), which comes after it;"
                    " use the array that the task was given, and not its handle"
                )
            self.dispatch(time.monotonic())
        return functools.partial(
            self.mailbox.errands.append, functools.partial(scheduler.unblock, waiter, call)
        )

    def await_writer(self, record: Record) -> None:
        with self.lock:
            if (writer := cast("Call | None", record.writer)) is None:
                return
            ended = threading.Lock()  # not an Event, which Ctrl-C can leave locked
            ended.acquire()
            writer.gates = (*writer.gates, ended)
        stop = self.begin_waiting(writer)
        try:
            ended.acquire()
        finally:
            if stop:
                stop()

    def close(self, why: str = "shutdown") -> None:
        """A finalizer may call it."""
        self.refusal = self.refusal or functools.partial(
            RuntimeError, f"cannot schedule new futures after {why}"
        )
        self.scheduler.is_closed = True
        self.mailbox.ring()

    def cancel(self) -> None:
        with self.lock:
            queued = (call for call in self._unfinished() if not self._is_running(call))
            futures = [call.future for call in queued if not call.is_ours]
        for future in futures:
            future.cancel()

    def abandon(self) -> None:
        """After Ctrl-C. A task that waits to be run again cannot be cancelled, so it fails."""
        self.close()
        self.cancel()
        self._fail_pending(functools.partial(CancelledError, "the executor was interrupted"))

    # From the workers.

    def finish(
        self, call: Call, failure: Failure | None, bounds: tuple[int, int] | None, found: list[Found]
    ) -> None:
        assert call.lane
        ending = "finished" if not failure else "cancelled" if call.future.cancelled() else "failed"
        with self.lock:
            if found:
                self.mailbox.empty()
            if bounds:
                self.scheduler.learn(call, *bounds)
            self.counts[ending] += not call.is_ours
            if call.is_trial:
                failure = None
                for use in call.uses:
                    use.array = None
            self.scheduler.finish(call, time.monotonic(), failure)
            for gate in call.gates:
                gate.release()
            for each in found:
                self._results.count(each, call.lane)

    def post(self, request: Request) -> None:
        """An allocation waits. It is answered now or by a later `dispatch`."""
        with self.lock:
            self.scheduler.wait(request)
            self.dispatch(time.monotonic())
            self.counts["waits"] += request.answer is None

    def rest(self, worker: Worker, call: Call) -> None:
        with self.lock:
            self._rest(worker, call)
            self.dispatch(time.monotonic())

    def retry(self, worker: Worker, call: Call, rung: Rung, crowd: int, seen_bytes: int) -> bool:
        with self.lock:
            if self.is_broken:
                return False
            if rung is not call.rung or rung is not Rung.SPLIT:
                self.counts[_COUNTED_AS.get(rung, "retries")] += 1
            self._rest(worker, call)
            self.scheduler.retry(call, rung, crowd, seen_bytes)
            self.dispatch(time.monotonic())
        return True

    def staged(self, call: Call) -> None:
        with self.lock:
            self.scheduler.staged(call)
            self.dispatch(time.monotonic())

    def warmed(self, worker: Worker, cost: Cost | None) -> None:
        """`cost` comes from one that was to measure it."""
        lane = worker.lane
        if cost:
            with self.lock:
                lane.price_workers(cost)
            self.monitor.freshen(always=True)
        with self.lock:
            lane.is_warming &= not cost
            self.crews[lane.index].warmed(worker)
            self.dispatch(time.monotonic())

    def destroy(self, cause: BaseException) -> str:
        """The context has gone. Returns what to say of it."""
        with self.lock:
            names = [call.name for call in self._unfinished() if self._is_running(call) and not call.is_void]
            if self.is_broken and self.refusal:
                return str(self.refusal())
            self.refusal = refusal = functools.partial(errors.broken, names, cause)
        self._fail_pending(refusal)
        return str(refusal())

    # Under the lock.

    def dispatch(self, now: float) -> None:
        if self.mailbox.errands:
            self.mailbox.empty()
        is_settled = False
        while not is_settled:
            is_settled = True
            for call in cast("list[Call]", self.scheduler.dispatch(now)):
                if call.phase == "running":
                    self._hand_over(call, now)
                elif call.crowd_limit == 1 or not self.traffic.bring(call):  # then its worker will
                    self.scheduler.staged(call)
                    is_settled = False
        for crew in self.crews:
            if crew.unclaimed:
                crew.deal(now)
        for lane in self.lanes:
            if lane.waits:
                self._answer_waits(lane, now)

    def _answer_waits(self, lane: Lane, now: float) -> None:
        for request, answer in self.scheduler.answer_waits(lane, now):
            assert isinstance(request, Request)
            if answer is Answer.CLEAR:
                request.leavers = self.crews[lane.index].retire()
            if answer is not Answer.REFUSE:
                request.leaving = lane.make_room(everything=request.has_failed)
            request.answer = answer
            request.answered.set()

    def count_running(self) -> int:
        admitted = (cast(Call, task) for lane in self.lanes for task in lane.admitted)
        return sum(self._is_running(call) and not call.is_ours for call in admitted)

    def _is_running(self, call: Call) -> bool:
        return call.phase == "running" and not any(call in crew.unclaimed for crew in self.crews)

    def _hand_over(self, call: Call, now: float) -> None:
        lane = call.lane
        assert lane
        crew, worker = self.crews[lane.index], None
        if crew.is_short and (worker := self._hire(lane, call)) is None:
            return
        if call.declared_bytes is None:
            call.is_measured = call.rung <= Rung.ALONE if call.rung else call.footprint.count_run()
        needs_all = call.crowd_limit == 1 or (lane.worker_cost_bytes and lane.room_bytes < 0)
        if needs_all and len(lane.admitted) == 1 + lane.blocked:
            call.leavers = crew.retire()
        if worker:
            crew.add(worker, call, now)
        else:
            crew.unclaimed.append(call)

    def _hire(self, lane: Lane, call: Call) -> Worker | None:
        # Where room is short, a handle that the tasks never use would keep one of them out.
        warms = lane.has_costly_workers and (lane.is_warming or not lane.is_tight)
        worker = Worker(self, lane, self.venues[lane.index], call, warms=warms)
        try:
            worker.thread.start()
        except RuntimeError:  # at a limit on threads, or as Python 3.12 exits: it waits for one that there is
            self.scheduler.unstart(call)
            return None
        return worker

    def _rest(self, worker: Worker, call: Call) -> None:
        worker.call = None
        self.scheduler.rest(call)
        self.crews[worker.lane.index].rest(worker)
        if self.scheduler.is_closed and not self.scheduler.unfinished:
            self.mailbox.ring()

    def _unfinished(self) -> list[Call]:
        return cast("list[Call]", list(self.scheduler.unfinished))

    def _fail_pending(self, make_error: Callable[[], BaseException]) -> None:
        """They go on through the queue, as if cancelled, to release what they hold."""
        with self.lock:
            self.is_broken = True
            pending = []
            for call in self._unfinished():
                if not (self._is_running(call) or call.is_settled):
                    call.is_void = call.is_settled = True
                    call.cause = Failure(call.name, make_error())
                    pending.append((call.future, call.has_begun, call.cause.error))
        for future, has_begun, error in pending:
            with contextlib.suppress(BaseException):  # from a callback: the others must still be told
                if has_begun or future.set_running_or_notify_cancel():
                    future.set_exception(error)
