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
from elbowroom._ray.executor_actor import Outpost

_TICK_SECONDS = 0.5
_IDLE_SECONDS = 30.0
_HOPE_SECONDS = 60.0  # for Ray to lend a larger GPU than those that a task has outgrown
_MOST_STARTING = 8
_LARGER = 1.1  # GPUs of one kind differ a little
_MANY = 100_000  # calls under way at one actor
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_Outpost = ray.remote(Outpost)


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
        """It may be what kills its workers, so it runs alone."""
        return self.reruns > 1


@dataclass(eq=False)
class _Post:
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


class Pool:
    def __init__(self, max_workers: int | None, memory: int | str | None) -> None:
        self._resource = "GPU" if ray.cluster_resources().get("GPU") else "CPU"
        self._arguments = max_workers if self._resource == "GPU" else 1, memory
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._waiting: deque[Task] = deque()
        self._outgrown: list[Task] = []
        self._unsettled: set[Future[Any]] = set()
        self._posts: list[_Post] = []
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
                self._hand_out()
                self._grow()
        except Exception as error:  # Ray has been shut down under us, for one
            self._fail_all(gist(error))
        finally:
            for post in list(self._posts):
                self._dismiss(post)

    def _is_done(self) -> bool:
        with self._lock:
            while self._waiting and self._waiting[0].future.cancelled():
                self._waiting.popleft().future.set_running_or_notify_cancel()
            is_busy = self._waiting or self._outgrown or any(post.tasks for post in self._posts)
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
            len(self._posts) < self._total and sum(post.size_bytes is None for post in self._posts) < wanted
        ):
            on_gpu = self._resource == "GPU"
            resources = {"num_gpus": int(on_gpu), "num_cpus": int(not on_gpu)}
            actor = _Outpost.options(max_concurrency=_MANY, **resources).remote(
                *self._arguments, on_gpu=on_gpu
            )
            self._posts.append(post := _Post(actor, used_at=now))
            self._when_done(actor.size_bytes.remote(), self._started, post)
        for task in list(self._outgrown):
            sizes = [post.size_bytes for post in self._posts if post.size_bytes is not None]
            is_late = len(sizes) >= self._total or now - task.outgrown_at > _HOPE_SECONDS
            if is_late and max(sizes, default=0) < task.least_bytes:
                self._outgrown.remove(task)
                task.future.set_exception(task.error)

    def _started(self, post: _Post, outcome: Future[int]) -> None:
        if post not in self._posts:
            return
        if not (error := outcome.exception()):
            post.size_bytes, post.used_at, self._failed_starts = outcome.result(), time.monotonic(), 0
            return
        self._dismiss(post)
        self._failed_starts += 1
        if self._failed_starts > MOST_RERUNS and all(post.size_bytes is None for post in self._posts):
            self._fail_all(f"no worker starts: {gist(error)}")

    def _give_back_idle(self) -> None:
        for post in list(self._posts):
            is_stale = time.monotonic() - post.used_at > _IDLE_SECONDS
            if is_stale and not (post.tasks or self._waiting or self._outgrown):
                self._dismiss(post)

    def _dismiss(self, post: _Post) -> None:
        self._posts.remove(post)
        if ray.is_initialized():
            ray.kill(post.actor)

    def _hand_out(self) -> None:
        for post in sorted(self._posts, key=lambda post: len(post.tasks)):
            if post.is_broken and not post.tasks:
                self._dismiss(post)
            while post.is_open and (task := self._next(post)):
                number = next(self._numbers)
                try:
                    call = post.actor.begin.remote(number, task.options, task.fn, task.kwargs, *task.args)
                except Exception as error:  # it cannot be pickled
                    task.future.set_exception(error)
                else:
                    post.has_queue = True
                    post.tasks.add(task)
                    self._when_done(call, self._begun, post, task, number)

    def _next(self, post: _Post) -> Task | None:
        size_bytes = post.size_bytes or 0
        if task := next((task for task in self._outgrown if size_bytes >= task.least_bytes), None):
            self._outgrown.remove(task)
            return task
        while self._waiting and not (self._waiting[0].is_suspect and post.tasks):
            with self._lock:
                task = self._waiting.popleft()
            if task.future.running() or task.future.set_running_or_notify_cancel():
                return task
        return None

    def _begun(self, post: _Post, task: Task, number: int, outcome: Future[None]) -> None:
        post.has_queue = False
        if outcome.exception():
            self._ended(post, task, outcome, has_run=False)
        elif task in post.tasks:
            self._when_done(post.actor.result.remote(number), self._ended, post, task)

    def _ended(self, post: _Post, task: Task, outcome: Future[Any], *, has_run: bool = True) -> None:
        if task not in post.tasks:
            return
        post.tasks.remove(task)
        post.used_at = time.monotonic()
        if not (error := outcome.exception()):
            task.future.set_result(outcome.result())
            return
        if isinstance(error, ray.exceptions.RayTaskError):  # the task's own, with its traceback as the cause
            error, remote_traceback = error.cause, _COLOURS.sub("", str(error))
            error.__cause__ = RuntimeError(remote_traceback)
        elif isinstance(error, ray.exceptions.RayActorError):
            self._lose(post, [task, *post.tasks], error)
            return
        post.is_broken |= isinstance(error, BrokenExecutor)  # a task has destroyed the context
        if isinstance(error, BrokenExecutor) and not has_run:
            self._put_back(task)
        elif isinstance(error, MemoryError) and post.size_bytes and (task.may_retry or not has_run):
            task.error, task.least_bytes, task.outgrown_at = error, post.size_bytes * _LARGER, post.used_at
            self._outgrown.append(task)
        else:
            task.future.set_exception(error)

    def _lose(self, post: _Post, tasks: list[Task], error: BaseException) -> None:
        """Its node or its process has died."""
        post.tasks.clear()
        post.is_broken = True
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
        for post in self._posts:
            post.tasks.clear()
        for future in self._unsettled.union(cancelled):
            if future.running() or future.set_running_or_notify_cancel():
                future.set_exception(BrokenExecutor(f"the executor has stopped: {why}"))
