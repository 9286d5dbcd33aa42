"""The public class, `elbowroom.Executor`."""

from __future__ import annotations

import concurrent.futures
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

from elbowroom._base.units import size_argument
from elbowroom._executor import lifetime, mapping, monitor, trial
from elbowroom._executor.data import put_get, transfer
from elbowroom._executor.device import open_devices
from elbowroom._executor.engine import Engine, Routines
from elbowroom._executor.handle import Handle
from elbowroom._executor.interrupts import deferring_signals
from elbowroom._executor.options import Function, Options, Split, check_max_workers, in_bytes
from elbowroom._executor.submit import Frontend
from elbowroom._executor.worker import Worker
from elbowroom._runtime.arguments import Arguments, name_of
from elbowroom._runtime.callbacks import on_pressure

_P = ParamSpec("_P")
_T = TypeVar("_T")

_WORKERS_PER_GPU = 16
_ROUTINES = Routines(Worker, monitor.run, transfer.stage, transfer.write_back)


class Submitter(concurrent.futures.Executor):
    """An executor with some options set. Shutting it down shuts down the executor."""

    def __init__(self, frontend: Frontend, options: Options) -> None:
        self._frontend, self._options = frontend, options
        self._max_workers = frontend.engine.max_workers  # dask reads it from any executor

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
        return Submitter(self._frontend, self._options.changed(memory, split, fallback, retry))

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Queue `fn(*args, **kwargs)`. It is called when it fits, and by default only once."""
        return self._frontend.submit(self._options, fn, args, kwargs)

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
            future = self._frontend.submit(self._options, fn, positional, {}, is_mapped=True)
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
        engine, prepare = self._frontend.engine, deferring_signals(self._frontend.prepare)
        call = prepare(self._options, fn, args, kwargs)[0]
        if call.declared_bytes is None and call.footprint.known_bytes is None:
            function, arguments = trial.copied(call.name, fn, Arguments(args, kwargs))
            measured, *merges = prepare(self._options, function, *arguments)
            future, measured.is_trial, measured.is_internal = measured.future, True, True
            deferring_signals(engine.submit)(measured)
            future.result()
            del future, merges, function, arguments
        deferring_signals(engine.refresh_capacity)()
        count = engine.count_fitting(call)
        call.drop_references()
        return 1 if call.task_limit else max(1, min(count, engine.max_workers))

    @deferring_signals
    def put(self, array: Any, *, group: Hashable | None = None) -> Handle:
        """A handle to a copy of a NumPy, PyTorch or CuPy array. Those of one `group` stay on one GPU."""
        return Handle(self._frontend, *put_get.put(self._frontend.engine, array, group))

    @deferring_signals
    def stats(self) -> dict[str, int]:
        """What has happened so far, and what is held now. Sizes are summed over the devices."""
        engine = self._frontend.engine
        engine.check_process()
        transfer.collect_arrivals(engine)
        figures, spill = engine.stats(), engine.spill
        tiers = {"pinned": spill.pinned, "pageable": spill.pageable, "disk": spill.disk}
        return figures | {f"{name}_bytes": tier.used_bytes for name, tier in tiers.items()}

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As a thread pool's. Handles can still be read afterwards."""
        engine = self._frontend.engine
        engine.close()
        if cancel_futures:
            engine.cancel()
        if wait:
            if engine.this_thread.worker:
                raise RuntimeError("a task cannot wait for its own executor; call shutdown(wait=False)")
            lifetime.await_end(engine)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self._frontend.engine.abandon()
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
        limit = None if memory is None else size_argument("memory", memory, least_bytes=1)
        devices = open_devices(device)
        if max_workers is None:
            max_workers = (
                _WORKERS_PER_GPU * len(devices) if devices[0].gpu else min(32, (os.cpu_count() or 1) + 4)
            )
        limits_bytes = [
            min(each.total_bytes, in_bytes(limit, each.total_bytes)) if limit else each.total_bytes
            for each in devices
        ]
        engine = Engine(devices, limits_bytes, operator.index(max_workers), _ROUTINES)
        engine.refresh_capacity()
        if devices[0].gpu:
            on_pressure(engine.evict_all)
        lifetime.register(engine)
        super().__init__(Frontend(engine, has_budget=limit is not None), Options())
