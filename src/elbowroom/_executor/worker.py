"""A long-lived thread with one stream. It runs tasks, and decides what follows when one fails."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import threading
import time
from concurrent.futures import CancelledError
from typing import Any

from elbowroom._base.oom_messages import requested_bytes
from elbowroom._executor import errors, results, splitting
from elbowroom._executor.allocations import Allocations
from elbowroom._executor.arguments import PLAIN
from elbowroom._executor.call import Call
from elbowroom._executor.data import modes, transfer
from elbowroom._executor.engine import Engine
from elbowroom._executor.meters import Measurement
from elbowroom._executor.policy import oom_policy, worker_budget
from elbowroom._executor.policy.model import DeviceBudget, Failure, Mode
from elbowroom._executor.policy.oom_policy import RetryLevel
from elbowroom._executor.worker_stream import GpuWorkerStream, WorkerStream
from elbowroom._runtime import tracebacks
from elbowroom._runtime.arguments import Arguments
from elbowroom._runtime.oom import ErrorKind, classify, lacks_memory, message_of
from elbowroom._runtime.reclaim import reclaim
from elbowroom._runtime.retry.changes import Snapshot

_numbers = itertools.count()


class Worker:
    def __init__(self, engine: Engine, budget: DeviceBudget, first_call: Call, warms: bool) -> None:
        self.engine, self.budget, self.number = engine, budget, next(_numbers)
        self._warms, self._finds_cost = warms, budget.is_warming
        self._first_cache_bytes = worker_budget.first_cache_bytes(budget, first_call)
        self.call: Call | None = None
        self.inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        # A daemon, so that Ctrl-C need not wait for it. Any other exit does: see lifetime.py.
        self.thread = threading.Thread(
            target=self._serve, name=f"elbowroom-worker-{self.number}", daemon=True
        )
        self._device = device = engine.devices[budget.index]
        self._stream = GpuWorkerStream(device, device.gpu, first_call) if device.gpu else WorkerStream()
        self._allocations = Allocations(engine, budget, device, self._stream)
        self._bounds: tuple[int, int] | None = None
        self._had_bytes = 0
        self._cached_bytes = 0  # the most that a task has left in its stream's cache

    def serve_shim(self) -> None:
        self._allocations.serve_shim()

    def _serve(self) -> None:
        self.engine.this_thread.worker = self
        with contextlib.closing(self._stream), self._allocations:
            cost = self._stream.set_up(
                warms=self._warms, finds_cost=self._finds_cost, cache_bytes=self._first_cache_bytes
            )
            if self._warms:
                self.engine.warmed(self, cost)
            while (call := self.inbox.get()) is not None:
                self.call = call
                if self._run(call):
                    self.engine.free_worker(self, call)

    def _run(self, call: Call) -> bool:
        """Run a task and settle its future. Returns False if the task has gone back to the queue."""
        future = call.future
        if not (call.has_begun or call.is_settled):
            call.has_begun = True
            call.is_settled = not future.set_running_or_notify_cancel()
        result = self._bounds = None
        error: BaseException | None = None
        found: list[results.ResultArray] = []
        if call.is_settled:
            error = call.cause.error if call.cause else CancelledError()
        elif call.is_skipped:
            error = call.cause and errors.caused_by_failure(f"{call.name}() did not run", call.cause)
        else:
            try:
                result = self._attempt(call)
                if type(result) not in PLAIN:
                    found = results.find(result, call, self._device.ordinal)
                    self._stream.hand_over(call, result)
            except BaseException as raised:
                result, error = None, raised
            if error is not None and (error := self._handle_failure(call, error)) is None:
                return False
        bounds = self._bounds if error is None else None
        if bounds and found:
            kept_bytes = sum(each.size_bytes for each in found)
            bounds = max(bounds[0], kept_bytes), max(bounds[1], kept_bytes)
        self.engine.finish(call, None if error is None else Failure(call.name, error), bounds, found)
        del found
        call.drop_references()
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
        stream = self._stream
        if call.retiring or call.awaits_room or call.staging_error or call.retry_level:
            self._make_room(call)
        stream.enter(call)
        if self._cached_bytes > call.reserved_bytes and worker_budget.would_waste(
            self.budget, self._cached_bytes, call
        ):
            self._cached_bytes = 0
            stream.empty_cache()
        result, began_at = None, 0.0
        try:
            positional, named = call.positional, call.named
            if call.uses:
                positional, named = transfer.arguments_for(self.engine, call, stream.copier)
            if (call.may_retry or call.options.fallback) and not (
                call.retry_level is RetryLevel.FALLBACK or call.is_merge
            ):
                call.snapshot = Snapshot(call.function, Arguments(call.positional, call.named))
            read_digests = (
                modes.read_digests(call) if call.uses and (call.is_trial or not call.is_internal) else []
            )
            if call.is_measured:
                call.measurement = Measurement(self._device, stream.meters())
            call.is_executing, began_at = True, time.monotonic()
            self._allocations.begin(call)
            try:
                result = self._invoke(call, positional, named)
            finally:
                self._allocations.end()
                if read_digests and (changed := modes.changed_reads(call, read_digests)):
                    failure = Failure(call.name, errors.changed_by_reader(call.name), Mode.READ)
                    self.engine.mark_corrupt(changed, failure)
                    raise failure.error
            if call.uses and not call.is_internal:
                modes.check_nothing_is_lost(call, positional, named)
            if call.uses and result is not None:
                if call.written_bytes and not call.is_trial:
                    modes.check_work_was_written(self.engine, call, result, stream.copier)
                if type(result) not in PLAIN:
                    result = transfer.unshared(result, call)
        finally:
            call.is_executing, ended_at = False, time.monotonic()
            for use in call.uses:
                use.view = None
            if call.reserved_bytes > self._cached_bytes and not call.uses:
                self._cached_bytes = call.reserved_bytes
            try:
                stream.leave(call, result)
                if call.is_executing:
                    ended_at = time.monotonic()
            finally:
                call.is_executing, call.seconds = False, began_at and ended_at - began_at
                call.was_called = bool(began_at)
                if call.measurement:
                    self._stop_measuring(call, call.measurement)
        return result

    def _invoke(self, call: Call, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if not call.retry_level or call.retry_level < RetryLevel.SPLIT:
            return call.function(*positional, **named)
        if call.retry_level is RetryLevel.SPLIT:
            return splitting.run(call, positional, named)
        assert call.options.fallback
        return call.options.fallback(*positional, **named)

    def _make_room(self, call: Call) -> None:
        """Wait for retiring workers and write-backs; for a task that is to run alone, reclaim too."""
        retiring, call.retiring = call.retiring, ()
        for thread in retiring:
            thread.join()
        error, call.staging_error = call.staging_error, None
        if error:
            raise error
        self._stream.enter(call)
        transfer.make_room(self.engine, call, self._stream.copier)
        if call.retry_level >= RetryLevel.ALONE:
            reclaim(call_back=call.retry_level is RetryLevel.ALONE)
            self._had_bytes = self._device.read().available_bytes

    def _stop_measuring(self, call: Call, measurement: Measurement) -> None:
        call.measurement, call.is_measured = None, False
        concurrent_tasks = self.engine.count_concurrent(call)
        bounds = measurement.stop(concurrent_tasks)
        if concurrent_tasks == 1 or not measurement.is_sampled or call.footprint.known_bytes is None:
            self._bounds = bounds

    def _handle_failure(self, call: Call, error: BaseException) -> BaseException | None:
        """Return the error for the task's future, or None if it has been queued again."""
        engine, kind = self.engine, classify(error)
        health = self._device.health()
        if kind is not ErrorKind.OTHER or self._device.gpu or call.uses:
            tracebacks.release(error)
        if kind is ErrorKind.FATAL or health.is_destroyed:
            tracebacks.add_note(error, engine.break_down(error))
            return error
        is_short = lacks_memory(kind, health)
        if kind is ErrorKind.OTHER or (call.retry_level >= RetryLevel.ALONE and not is_short):
            return error
        options, concurrent_tasks = call.options, engine.count_concurrent(call)
        is_a_childs = errors.has_failed_alone(error)  # that has been through the retries already
        was_called = call.retry_level >= RetryLevel.ALONE or call.was_called
        retry_level = oom_policy.after(
            max(call.retry_level, RetryLevel.ALONE) if is_a_childs else call.retry_level,
            concurrent_tasks=concurrent_tasks,
            may_retry=call.may_retry or not was_called,
            may_split=bool(options.divide) and call.may_split,
            has_fallback=bool(options.fallback),
        )
        seen_bytes = (self._bounds[0] if self._bounds else 0) + (requested_bytes(message_of(error)) or 0)
        if retry_level is RetryLevel.FAILED:
            engine.note_out_of_memory(call, concurrent_tasks, seen_bytes)
            if is_a_childs or call.retry_level is RetryLevel.FALLBACK:
                return error
            if kind is ErrorKind.DOUBTFUL or options.retry is False:
                if is_short and not call.may_retry:
                    tracebacks.add_note(error, f"{call.name}() was called once. {errors.CALLED_ONCE}")
                return error
            return self._final_error(call, error, seen_bytes, concurrent_tasks)
        if call.has_written:
            tracebacks.add_note(
                error, f"{call.name}() is not run again, as tasks that it submitted have written to handles"
            )
            return error
        snapshot, call.snapshot = call.snapshot, None
        if snapshot and (change := snapshot.roll_back()):
            return change.error(call.name, error)
        if retry_level < RetryLevel.ALONE:
            reclaim(call_back=False)
        return None if engine.retry(self, call, retry_level, concurrent_tasks, seen_bytes) else error

    def _final_error(
        self, call: Call, cause: BaseException, seen_bytes: int, concurrent_tasks: int
    ) -> MemoryError:
        budget, where = self.budget, self._device.name
        if call.options.divide:
            remedy = "Its smallest part did not fit; give options(fallback=)."
        else:
            remedy, seen_bytes = (
                "Give options(split=) or options(fallback=).",
                max(seen_bytes, call.floor_bytes),
            )
        if call.retry_level < RetryLevel.ALONE:
            self._had_bytes = self._device.read().available_bytes
            seen_bytes *= bool(requested_bytes(message_of(cause)))
            remedy = f"{remedy} {errors.CALLED_ONCE}"
        is_alone = len(budget.admitted) - budget.blocked == 1 and (
            concurrent_tasks == 1 or call.cleared_at == budget.releases
        )
        if is_alone or call.retry_level >= RetryLevel.ALONE or seen_bytes > self._device.total_bytes:
            needed_bytes = max(seen_bytes, call.declared_bytes or 0)
            error = errors.out_of_memory(call.name, needed_bytes, self._had_bytes, budget, where, remedy)
        else:
            error = errors.out_of_memory_beside_others(call.name, where, concurrent_tasks)
        error.__cause__ = cause
        return error
