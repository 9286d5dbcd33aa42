"""The thread behind a cluster Executor. It asks Ray for GPUs while tasks wait, and gives back idle ones."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, field
from typing import Any

import ray

from elbowroom._executor.errors import CALLED_ONCE
from elbowroom._executor.interrupts import deferring_signals
from elbowroom._executor.options import Options
from elbowroom._ray.connection import gist
from elbowroom._ray.dispatch import MOST_RERUNS
from elbowroom._ray.executor_actor import ExecutorActor

_TICK_SECONDS = 0.5
_IDLE_SECONDS = 30.0
_LARGER_GPU_SECONDS = 60.0  # for Ray to lend a larger GPU than those that a task has outgrown
_MOST_STARTING = 8
_LARGER = 1.1  # GPUs of one kind differ a little
_MOST_CALLS = 100_000  # calls under way at one actor
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_ExecutorActor = ray.remote(ExecutorActor)


def _nothing() -> None:
    """An event that only wakes the thread."""


@dataclass(eq=False)
class Task:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    future: Future[Any] = field(default_factory=Future)
    reruns: int = 0
    least_bytes: float = 0  # of a GPU, once it has outgrown one
    outgrown_at: float = 0.0
    error: BaseException | None = None  # from then

    @property
    def may_retry(self) -> bool:
        return Options().changed(**self.options).may_retry

    @property
    def is_suspect(self) -> bool:
        """Return whether it may be what kills its workers, and so has to run alone."""
        return self.reruns > 1


@dataclass(eq=False)
class _Worker:
    actor: Any
    size_bytes: int | None = None  # once it has started
    has_queue: bool = False  # one task at most waits at a GPU, so the rest go wherever room comes first
    tasks: set[Task] = field(default_factory=set)
    used_at: float = 0.0
    is_broken: bool = False

    @property
    def is_open(self) -> bool:
        is_taken = self.has_queue or self.is_broken or any(task.is_suspect for task in self.tasks)
        return self.size_bytes is not None and not is_taken


class ActorPool:
    def __init__(self, max_workers: int | None, memory: int | str | None) -> None:
        self._resource = "GPU" if ray.cluster_resources().get("GPU") else "CPU"
        self._arguments = max_workers if self._resource == "GPU" else 1, memory
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._waiting: deque[Task] = deque()
        self._outgrown: list[Task] = []
        self._unsettled: set[Future[Any]] = set()
        self._workers: list[_Worker] = []
        self._numbers = itertools.count()
        self._failed_starts = 0
        self._total, self._counted_at = 0, -_TICK_SECONDS
        self._lock = threading.Lock()
        self._is_closed = False
        self.thread = threading.Thread(target=self._serve, name="elbowroom-ray", daemon=True)
        self.thread.start()

    @deferring_signals
    def submit(self, task: Task) -> None:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._waiting.append(task)
            self._unsettled.add(task.future)
        task.future.add_done_callback(self._unsettled.discard)
        self._events.put(_nothing)

    def close(self, *, cancel: bool, abandon: bool = False) -> None:
        with self._lock:
            self._is_closed = True
            waiting = list(self._waiting) if cancel else []
        for task in waiting:
            task.future.cancel()
        self._events.put(functools.partial(self._fail_all, "it was interrupted") if abandon else _nothing)

    def _serve(self) -> None:
        try:
            while not self._is_done():
                with contextlib.suppress(queue.Empty):
                    self._events.get(timeout=_TICK_SECONDS)()
                self._give_back_idle()
                self._assign()
                self._grow()
        except Exception as error:  # Ray has been shut down under us, for one
            self._fail_all(gist(error))
        finally:
            for worker in list(self._workers):
                self._remove(worker)

    def _is_done(self) -> bool:
        with self._lock:
            while self._waiting and self._waiting[0].future.cancelled():
                self._waiting.popleft().future.set_running_or_notify_cancel()
            is_busy = self._waiting or self._outgrown or any(worker.tasks for worker in self._workers)
            return self._is_closed and not is_busy

    def _when_done(self, reference: Any, then: Callable[..., None], *arguments: object) -> None:
        reference.future().add_done_callback(
            lambda outcome: self._events.put(functools.partial(then, *arguments, outcome))
        )

    def _grow(self) -> None:
        now = time.monotonic()
        if now - self._counted_at >= _TICK_SECONDS and (self._waiting or self._outgrown):
            self._total, self._counted_at = int(ray.cluster_resources().get(self._resource, 0)), now
        wanted = min(len(self._waiting) + len(self._outgrown), _MOST_STARTING)
        while (
            len(self._workers) < self._total
            and sum(worker.size_bytes is None for worker in self._workers) < wanted
        ):
            on_gpu = self._resource == "GPU"
            resources = {"num_gpus": int(on_gpu), "num_cpus": int(not on_gpu)}
            actor = _ExecutorActor.options(max_concurrency=_MOST_CALLS, **resources).remote(
                *self._arguments, on_gpu=on_gpu
            )
            self._workers.append(worker := _Worker(actor, used_at=now))
            self._when_done(actor.size_bytes.remote(), self._started, worker)
        for task in list(self._outgrown):
            sizes = [worker.size_bytes for worker in self._workers if worker.size_bytes is not None]
            is_late = len(sizes) >= self._total or now - task.outgrown_at > _LARGER_GPU_SECONDS
            if is_late and max(sizes, default=0) < task.least_bytes:
                self._outgrown.remove(task)
                task.future.set_exception(task.error)

    def _started(self, worker: _Worker, outcome: Future[int]) -> None:
        if worker not in self._workers:
            return
        if not (error := outcome.exception()):
            worker.size_bytes, worker.used_at, self._failed_starts = outcome.result(), time.monotonic(), 0
            return
        self._remove(worker)
        self._failed_starts += 1
        if self._failed_starts > MOST_RERUNS and all(worker.size_bytes is None for worker in self._workers):
            self._fail_all(f"no worker starts: {gist(error)}")

    def _give_back_idle(self) -> None:
        for worker in list(self._workers):
            is_stale = time.monotonic() - worker.used_at > _IDLE_SECONDS
            if is_stale and not (worker.tasks or self._waiting or self._outgrown):
                self._remove(worker)

    def _remove(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        if ray.is_initialized():
            ray.kill(worker.actor)

    def _assign(self) -> None:
        for worker in sorted(self._workers, key=lambda worker: len(worker.tasks)):
            if worker.is_broken and not worker.tasks:
                self._remove(worker)
            while worker.is_open and (task := self._next(worker)):
                number = next(self._numbers)
                try:
                    call = worker.actor.begin.remote(number, task.options, task.fn, task.kwargs, *task.args)
                except Exception as error:  # it cannot be pickled
                    task.future.set_exception(error)
                else:
                    worker.has_queue = True
                    worker.tasks.add(task)
                    self._when_done(call, self._begun, worker, task, number)

    def _next(self, worker: _Worker) -> Task | None:
        size_bytes = worker.size_bytes or 0
        if task := next((task for task in self._outgrown if size_bytes >= task.least_bytes), None):
            self._outgrown.remove(task)
            return task
        while self._waiting and not (self._waiting[0].is_suspect and worker.tasks):
            with self._lock:
                task = self._waiting.popleft()
            if task.future.running() or task.future.set_running_or_notify_cancel():
                return task
        return None

    def _begun(self, worker: _Worker, task: Task, number: int, outcome: Future[None]) -> None:
        worker.has_queue = False
        if outcome.exception():
            self._ended(worker, task, outcome, has_run=False)
        elif task in worker.tasks:
            self._when_done(worker.actor.result.remote(number), self._ended, worker, task)

    def _ended(self, worker: _Worker, task: Task, outcome: Future[Any], *, has_run: bool = True) -> None:
        if task not in worker.tasks:
            return
        worker.tasks.remove(task)
        worker.used_at = time.monotonic()
        if not (error := outcome.exception()):
            task.future.set_result(outcome.result())
            return
        if isinstance(error, ray.exceptions.RayTaskError):  # the task's own, with its traceback as the cause
            error, remote_traceback = error.cause, _COLOURS.sub("", str(error))
            error.__cause__ = RuntimeError(remote_traceback)
        elif isinstance(error, ray.exceptions.RayActorError):
            self._lose(worker, [task, *worker.tasks], error)
            return
        worker.is_broken |= isinstance(error, BrokenExecutor)  # a task has destroyed the context
        if isinstance(error, BrokenExecutor) and not has_run:
            self._put_back(task)
        elif isinstance(error, MemoryError) and worker.size_bytes and (task.may_retry or not has_run):
            task.error, task.least_bytes, task.outgrown_at = (
                error,
                worker.size_bytes * _LARGER,
                worker.used_at,
            )
            self._outgrown.append(task)
        else:
            task.future.set_exception(error)

    def _lose(self, worker: _Worker, tasks: list[Task], error: BaseException) -> None:
        """Retry or fail the tasks of a worker whose node or process has died."""
        worker.tasks.clear()
        worker.is_broken = True
        for task in tasks:
            task.reruns += 1
            if task.may_retry and task.reruns <= MOST_RERUNS:
                self._put_back(task)
            else:
                hint = "" if task.may_retry else f". {CALLED_ONCE}"
                why = f"the task was lost with its worker: {gist(error)}{hint}"
                task.future.set_exception(BrokenExecutor(why))

    def _put_back(self, task: Task) -> None:
        with self._lock:
            self._waiting.appendleft(task)

    def _fail_all(self, why: str) -> None:
        with self._lock:
            self._is_closed = True
            cancelled = [task.future for task in self._waiting if task.future.cancelled()]
            self._waiting.clear()
        self._outgrown.clear()
        for worker in self._workers:
            worker.tasks.clear()
        for future in self._unsettled.union(cancelled):
            if future.running() or future.set_running_or_notify_cancel():
                future.set_exception(BrokenExecutor(f"the executor has stopped: {why}"))
