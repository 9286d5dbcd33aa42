"""A long-lived thread with one stream. It runs attempts, and sees each failure onto the next rung."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import threading
import time
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from elbowroom._executor import errors, results, splitting
from elbowroom._executor.allocations import Allocations
from elbowroom._executor.arguments import PLAIN
from elbowroom._executor.call import Call
from elbowroom._executor.data import modes
from elbowroom._executor.device import Venue
from elbowroom._executor.meters import Measurement
from elbowroom._executor.policy import oom_policy
from elbowroom._executor.policy.device_budget import Lane
from elbowroom._executor.policy.model import Failure, Mode, Use
from elbowroom._executor.policy.oom_policy import Rung
from elbowroom._executor.worker_stream import GpuSeat, Seat
from elbowroom._runtime import tracebacks
from elbowroom._runtime.arguments import Arguments
from elbowroom._runtime.oom import Verdict, classify
from elbowroom._runtime.reclaim import reclaim
from elbowroom._runtime.retry.attempts import has_room
from elbowroom._runtime.retry.changes import Snapshot

if TYPE_CHECKING:
    from elbowroom._executor.engine import Engine

_numbers = itertools.count()


class _ThisThread(threading.local):
    worker: Worker | None = None


this_thread = _ThisThread()


class Worker:
    def __init__(self, engine: Engine, lane: Lane, venue: Venue, first_call: Call, *, warms: bool) -> None:
        self.engine, self.lane, self.number = engine, lane, next(_numbers)
        self.warms, self._finds_cost = warms, lane.is_warming
        self._first_cache_bytes = lane.first_cache_bytes(first_call)
        self.call: Call | None = None
        self.inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        # A daemon, so that Ctrl-C need not wait for it. Any other exit does: see lifetime.py.
        self.thread = threading.Thread(
            target=self._serve, name=f"elbowroom-worker-{self.number}", daemon=True
        )
        self._venue = venue
        self._seat = GpuSeat(venue, venue.gpu, first_call) if venue.gpu else Seat()
        self.allocations = Allocations(engine, lane, venue, self._seat)
        self._bounds: tuple[int, int] | None = None
        self._had_bytes = 0
        self._cached_bytes = 0  # the most that a task has left in its stream's cache

    def _serve(self) -> None:
        this_thread.worker = self
        with contextlib.closing(self._seat), self.allocations:
            cost = self._seat.set_up(
                warms=self.warms, finds_cost=self._finds_cost, cache_bytes=self._first_cache_bytes
            )
            if self.warms:
                self.engine.warmed(self, cost)
            while (call := self.inbox.get()) is not None:
                self.call = call
                if self._run(call):
                    self.engine.rest(self, call)

    def _run(self, call: Call) -> bool:
        """False if it has gone back to the queue."""
        future = call.future
        if not (call.has_begun or call.is_settled):
            call.has_begun = True
            call.is_settled = not future.set_running_or_notify_cancel()
        result = self._bounds = None
        error: BaseException | None = None
        found: list[results.Found] = []
        if call.is_settled:
            error = call.cause.error if call.cause else CancelledError()
        elif call.is_void:
            error = call.cause and errors.spoilt(f"{call.name}() did not run", call.cause)
        else:
            try:
                result = self._attempt(call)
                if type(result) not in PLAIN:
                    found = results.find(result, call, self._venue.ordinal)
                    self._seat.hand_over(call, result)
            except BaseException as raised:
                result, error = None, raised
            if error is not None and (error := self._climb(call, error)) is None:
                return False
        bounds = self._bounds if error is None else None
        if bounds and found:
            kept_bytes = sum(each.size_bytes for each in found)
            bounds = max(bounds[0], kept_bytes), max(bounds[1], kept_bytes)
        self.engine.finish(call, None if error is None else Failure(call.name, error), bounds, found)
        del found
        call.let_go()
        try:
            if call.is_settled:
                pass
            elif error is None:
                future.set_result(result)
            else:
                future.set_exception(error)
        except BaseException:  # a callback raised what a future does not catch
            logging.getLogger("concurrent.futures").critical("Exception in worker", exc_info=True)
        finally:
            del future, result, error  # this frame is in the error's traceback
        return True

    def _attempt(self, call: Call) -> Any:
        seat, traffic = self._seat, self.engine.traffic
        if call.leavers or call.awaits_room or call.staging_error or call.rung:
            self._clear_the_way(call)
        seat.enter(call)
        if self._cached_bytes > call.reserved_bytes and self.lane.would_waste(self._cached_bytes, call):
            self._cached_bytes = 0
            seat.empty_cache()
        result, began_at = None, 0.0
        try:
            positional, named = call.positional, call.named
            if call.uses:
                positional, named = traffic.lend(call, seat.route)
            if (call.may_retry or call.options.fallback) and not (
                call.rung is Rung.FALLBACK or call.is_merge
            ):
                call.snapshot = Snapshot(call.function, Arguments(call.positional, call.named))
            read_digests = (
                modes.read_digests(call) if call.uses and (call.is_trial or not call.is_ours) else []
            )
            if call.is_measured:
                call.measurement = Measurement(self._venue, seat.meters())
            call.is_inside, began_at = True, time.monotonic()
            self.allocations.begin(call)
            try:
                result = self._invoke(call, positional, named)
            finally:
                self.allocations.end()
                if read_digests and (changed := modes.changed_reads(call, read_digests)):
                    raise self._spoil_reads(call, changed)
            if call.uses and not call.is_ours:
                modes.check_nothing_is_lost(call, positional, named)
            if call.uses and result is not None:
                if call.written_bytes and not call.is_trial:
                    modes.check_work_was_written(self.engine, call, result, seat.route)
                if type(result) not in PLAIN:
                    result = traffic.unshared(result, call)
        finally:
            call.is_inside, ended_at = False, time.monotonic()
            for use in call.uses:
                use.view = None
            if call.reserved_bytes > self._cached_bytes and not call.uses:
                self._cached_bytes = call.reserved_bytes
            try:
                seat.leave(call, result)
                if call.is_inside:
                    ended_at = time.monotonic()
            finally:
                call.is_inside, call.seconds = False, began_at and ended_at - began_at
                if call.measurement:
                    self._stop_measuring(call, call.measurement)
        return result

    def _invoke(self, call: Call, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if not call.rung or call.rung < Rung.SPLIT:
            return call.function(*positional, **named)
        if call.rung is Rung.SPLIT:
            return splitting.run(call, positional, named)
        assert call.options.fallback
        return call.options.fallback(*positional, **named)

    def _spoil_reads(self, call: Call, changed: list[Use]) -> RuntimeError:
        """A reader has changed the only copy of these handles' contents that is sure to exist."""
        error = errors.changed_by_reader(call.name)
        with self.engine.lock:
            for use in changed:
                assert use.pinned
                use.pinned.is_corrupt = True
                use.record.failure = use.record.failure or Failure(call.name, error, Mode.READ)
        return error

    def _clear_the_way(self, call: Call) -> None:
        leavers, call.leavers = call.leavers, ()
        for thread in leavers:
            thread.join()
        error, call.staging_error = call.staging_error, None
        if error:
            raise error
        self._seat.enter(call)
        self.engine.traffic.clear_for(call, self._seat.route)
        if call.rung >= Rung.ALONE:
            reclaim(call_back=call.rung is Rung.ALONE)
            self._had_bytes = self._venue.read().available_bytes

    def _stop_measuring(self, call: Call, measurement: Measurement) -> None:
        call.measurement, call.is_measured = None, False
        crowd = self.engine.scheduler.crowd(call)
        bounds = measurement.stop(crowd)
        if crowd == 1 or not measurement.is_sampled or call.footprint.known_bytes is None:
            self._bounds = bounds

    def _climb(self, call: Call, error: BaseException) -> BaseException | None:
        """Returns the error for its future, or None if it is to be tried again."""
        engine, verdict = self.engine, classify(error)
        health = self._venue.health()
        if verdict is not Verdict.OTHER or self._venue.gpu or call.uses:
            tracebacks.release(error)
        if verdict is Verdict.FATAL or health.is_destroyed:
            _note(error, engine.destroy(error))
            return error
        is_in_doubt = verdict is Verdict.DOUBTFUL
        if verdict is Verdict.OTHER or (
            is_in_doubt and call.rung >= Rung.ALONE and has_room(health.free_bytes, health.total_bytes)
        ):
            return error
        options, crowd = call.options, engine.scheduler.crowd(call)
        is_a_childs = errors.has_failed_alone(error)  # that has been through the retries already
        was_called = call.rung >= Rung.ALONE or call.seconds
        rung = oom_policy.after(
            max(call.rung, Rung.ALONE) if is_a_childs else call.rung,
            crowd=crowd,
            may_retry=call.may_retry or not was_called,
            may_split=bool(options.divide) and call.may_split,
            has_fallback=bool(options.fallback),
        )
        seen_bytes = (self._bounds[0] if self._bounds else 0) + errors.requested_bytes(error)
        if rung is Rung.FAILED:
            with engine.lock:
                engine.scheduler.ran_short(call, crowd, seen_bytes)
            if is_a_childs or call.rung is Rung.FALLBACK:
                return error
            if is_in_doubt or options.retry is False:
                if not (call.may_retry or (is_in_doubt and has_room(health.free_bytes, health.total_bytes))):
                    _note(error, f"{call.name}() was called once. {errors.CALLED_ONCE}")
                return error
            return self._final_error(call, error, seen_bytes, crowd)
        if call.has_written:
            _note(
                error, f"{call.name}() is not run again, as tasks that it submitted have written to handles"
            )
            return error
        snapshot, call.snapshot = call.snapshot, None
        if snapshot and (change := snapshot.roll_back()):
            return change.error(call.name, error)
        if rung < Rung.ALONE:
            reclaim(call_back=False)
        return None if engine.retry(self, call, rung, crowd, seen_bytes) else error

    def _final_error(self, call: Call, cause: BaseException, seen_bytes: int, crowd: int) -> MemoryError:
        lane, where = self.lane, self._venue.name
        if call.options.divide:
            remedy = "Its smallest part did not fit; give options(fallback=)."
        else:
            remedy, seen_bytes = (
                "Give options(split=) or options(fallback=).",
                max(seen_bytes, call.floor_bytes),
            )
        if call.rung < Rung.ALONE:
            self._had_bytes = self._venue.read().available_bytes
            seen_bytes *= bool(errors.requested_bytes(cause))
            remedy = f"{remedy} {errors.CALLED_ONCE}"
        is_alone = len(lane.admitted) - lane.blocked == 1 and (crowd == 1 or call.cleared_at == lane.releases)
        if is_alone or call.rung >= Rung.ALONE or seen_bytes > self._venue.total_bytes:
            needed_bytes = max(seen_bytes, call.declared_bytes or 0)
            error = errors.out_of_memory(call.name, needed_bytes, self._had_bytes, lane, where, remedy)
        else:
            error = errors.among_others(call.name, where, crowd)
        error.__cause__ = cause
        return error


def _note(error: BaseException, text: str) -> None:
    vars(error).setdefault("__notes__", []).append(f"elbowroom: {text}")
