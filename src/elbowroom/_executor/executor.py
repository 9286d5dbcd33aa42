"""The public face: `elbowroom.Executor`."""

from __future__ import annotations

import concurrent.futures
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

from elbowroom._executor import lifetime, mapping, trial
from elbowroom._executor.data.handle import Handle
from elbowroom._executor.device import open_venues
from elbowroom._executor.engine import Engine
from elbowroom._executor.interrupts import deferring_signals
from elbowroom._executor.options import Function, Options, Split, check_max_workers, in_bytes, read_size
from elbowroom._executor.policy.device_budget import own_bytes
from elbowroom._executor.policy.model import Mode
from elbowroom._executor.submit import Desk
from elbowroom._executor.worker import this_thread
from elbowroom._runtime.arguments import Arguments, name_of
from elbowroom._runtime.callbacks import on_pressure

_P = ParamSpec("_P")
_T = TypeVar("_T")

_WORKERS_PER_GPU = 16
_COUNTS = ("submitted", "finished", "failed", "cancelled", "waits", "retries", "splits", "fallbacks")


class Submitter(concurrent.futures.Executor):
    """An executor with some options set. Shutting it down shuts down the executor."""

    def __init__(self, desk: Desk, options: Options) -> None:
        self._desk, self._options = desk, options
        self._max_workers = desk.engine.scheduler.max_workers  # dask reads it from any executor

    def options(
        self,
        *,
        memory: int | str | None = None,
        split: Split | None = None,
        fallback: Function | None = None,
        retry: bool | None = None,
    ) -> Submitter:
        """The same executor, with settings for the tasks that are submitted through what this returns.

        `memory` is what one task allocates, in place of what would be learned. With `retry=True`, a task that
        runs out of memory is called again, unless it has changed its arguments. If it does not fit even
        alone, `split` divides its arguments into parts; it is `divide(*args)`, or a pair of that and
        `combine(results)`. Failing that, `fallback` is called in its place. Those two imply `retry=True`.
        """
        return Submitter(self._desk, self._options.changed(memory, split, fallback, retry))

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Queue `fn(*args, **kwargs)`. It is called when it fits, and by default only once."""
        return self._desk.submit(self._options, fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[_T]:
        """As a thread pool's. With `buffersize`, only so many tasks are ahead of the results that have been
        taken, so the iterables may be endless. `progress` shows a bar on stderr."""
        arguments: Iterator[tuple[Any, ...]] = zip(*iterables, strict=False)
        bar = None

        def submit(positional: tuple[Any, ...]) -> Future[_T]:
            future = self._desk.submit(self._options, fn, positional, {}, is_patient=True)
            if bar:
                bar.watch(future)
            return future

        if not progress:
            return mapping.run(submit, arguments, timeout, buffersize)
        from elbowroom._executor.progress import Bar

        bar = Bar(
            name_of(fn), min((len(each) for each in iterables if isinstance(each, Sized)), default=None)
        )
        try:
            return bar.follow(mapping.run(submit, bar.feed(arguments), timeout, buffersize))
        except BaseException:
            bar.stop()
            raise

    def capacity(self, fn: Function, /, *args: Any, **kwargs: Any) -> int:
        """How many such calls would run at once now, which is at least 1 and at most `max_workers`.

        If their size is neither declared nor known yet, this runs one on a copy of the arguments, to measure
        it. Its result is dropped, and so is what it writes to handles.
        """
        engine, prepare = self._desk.engine, deferring_signals(self._desk.prepare)
        call = prepare(self._options, fn, args, kwargs)[0]
        if call.declared_bytes is None and call.footprint.known_bytes is None:
            function, arguments = trial.copied(call.name, fn, Arguments(args, kwargs))
            measured, *merges = prepare(self._options, function, *arguments)
            future, measured.is_trial, measured.is_ours = measured.future, True, True
            deferring_signals(engine.submit)(measured)
            future.result()
            del future, merges, function, arguments
        deferring_signals(engine.monitor.freshen)(always=True)
        read_bytes = sum(use.record.size_bytes for use in call.uses if use.mode is Mode.READ)
        with engine.lock:
            lanes = [call.place] if call.place else engine.lanes
            count = sum(lane.count_fitting(own_bytes(call) + read_bytes) for lane in lanes)
        call.let_go()
        return 1 if call.crowd_limit else max(1, min(count, engine.scheduler.max_workers))

    @deferring_signals
    def put(self, array: Any, *, group: Hashable | None = None) -> Handle:
        """A handle to a copy of a NumPy, PyTorch or CuPy array. Those of one `group` stay on one GPU."""
        return Handle(self._desk, *self._desk.depot.put(array, group))

    @deferring_signals
    def stats(self) -> dict[str, int]:
        """What has happened so far, and what is held now. Sizes are summed over the devices."""
        engine = self._desk.engine
        engine.check_process()
        scheduler, lanes, storeroom = engine.scheduler, engine.lanes, engine.traffic.storeroom
        engine.traffic.tidy()
        with engine.lock:
            engine.mailbox.empty()
            counts = {name: engine.counts[name] for name in _COUNTS}
            running = engine.count_running()
            figures = {
                "running": running,
                "queued": counts["submitted"] - sum(counts[name] for name in _COUNTS[1:4]) - running,
                "peak_running": scheduler.peak_running,
                "workers": sum(lane.workers for lane in lanes),
                "budget_bytes": sum(lane.capacity_bytes for lane in lanes),
                "reserved_bytes": sum(lane.reserved_bytes for lane in lanes),
                "result_bytes": sum(lane.result_bytes for lane in lanes),
                "resident_bytes": sum(lane.data.bytes for lane in lanes),
                "evictions": sum(lane.evictions for lane in lanes),
                "fetched_bytes": engine.counts["fetched_bytes"],
                "written_back_bytes": engine.counts["written_back_bytes"],
            }
        shelves = {"pinned": storeroom.pinned, "pageable": storeroom.pageable, "disk": storeroom.disk}
        return counts | figures | {f"{name}_bytes": shelf.used_bytes for name, shelf in shelves.items()}

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As a thread pool's. Handles can still be read afterwards."""
        engine = self._desk.engine
        engine.close()
        if cancel_futures:
            engine.cancel()
        if wait:
            if (worker := this_thread.worker) and worker.engine is engine:
                raise RuntimeError("a task cannot wait for its own executor; call shutdown(wait=False)")
            lifetime.await_end(engine)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self._desk.engine.abandon()
        else:
            self.shutdown()
        return False


class Executor(Submitter):
    """A `concurrent.futures.Executor` that runs as many tasks at once as fit in memory, and queues the rest.

    `device` is "cpu", a GPU such as "cuda:1", a list of GPUs, or "all"; by default the current GPU, or the
    CPU where there is none. `memory` is a budget for each device, in bytes or as "2G" or "50%"; by default,
    whatever is available. An allocation that does not fit waits for other tasks to end. No task is called
    twice, unless `options` allows it.
    """

    def __init__(
        self, max_workers: int | None = None, *, device: object = None, memory: int | str | None = None
    ) -> None:
        check_max_workers(max_workers)
        budget = None if memory is None else read_size(memory, least_bytes=1)
        venues = open_venues(device)
        if max_workers is None:
            max_workers = (
                _WORKERS_PER_GPU * len(venues) if venues[0].gpu else min(32, (os.cpu_count() or 1) + 4)
            )
        limits_bytes = [
            min(venue.total_bytes, in_bytes(budget, venue.total_bytes)) if budget else venue.total_bytes
            for venue in venues
        ]
        engine = Engine(venues, limits_bytes, operator.index(max_workers))
        engine.monitor.freshen(always=True)
        if venues[0].gpu:
            on_pressure(engine.traffic.relieve)
        lifetime.adopt(engine)
        super().__init__(Desk(engine, has_budget=budget is not None), Options())
