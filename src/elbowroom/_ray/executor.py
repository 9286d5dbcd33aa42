"""`elbowroom.ray.Executor`."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

import ray

from elbowroom._base.errors import UserError
from elbowroom._base.units import size_argument
from elbowroom._executor import mapping
from elbowroom._executor.options import Function, Options, Split, check_max_workers
from elbowroom._ray import connection
from elbowroom._ray.executor_pool import ActorPool, Task

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Submitter(concurrent.futures.Executor):
    """An executor with some options set. Shutting it down shuts down the executor."""

    def __init__(self, pool: ActorPool, options: dict[str, Any], connection: contextlib.ExitStack) -> None:
        self._pool, self._options, self._connection = pool, options, connection

    def options(
        self,
        *,
        memory: int | str | None = None,
        split: Split | None = None,
        fallback: Function | None = None,
        retry: bool | None = None,
    ) -> Submitter:
        """As `elbowroom.Executor.options`. With `retry=True`, a task whose worker died runs again too."""
        Options().changed(memory, split, fallback, retry)  # a mistake is raised here, not on a node
        given = {"memory": memory, "split": split, "fallback": fallback, "retry": retry}
        changes = {name: value for name, value in given.items() if value is not None}
        return Submitter(self._pool, self._options | changes, self._connection)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Queue `fn(*args, **kwargs)` for whichever of the cluster's GPUs has room first."""
        self._pool.submit(task := Task(fn, args, kwargs, self._options))
        return task.future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """As a thread pool's. With `buffersize`, the iterables may be endless."""
        return mapping.run(
            lambda args: self.submit(fn, *args), zip(*iterables, strict=False), timeout, buffersize
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As a thread pool's. The GPUs go back to Ray when the last task has ended."""
        self._pool.close(cancel=cancel_futures)
        if wait:
            self._pool.thread.join()
            self._connection.close()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self._pool.close(cancel=True, abandon=True)
        self.shutdown()
        return False


class Executor(Submitter):
    """`elbowroom.Executor` over the GPUs of a Ray cluster. Functions, arguments and results are pickled.

    `address` is the head's "HOST:PORT", "auto" or "local". Leave it out after a `ray.init()` of your own.
    `max_workers` and `memory` are for each GPU.
    """

    def __init__(
        self, address: str | None = None, *, max_workers: int | None = None, memory: int | str | None = None
    ) -> None:
        check_max_workers(max_workers)
        if memory is not None:
            size_argument("memory", memory, least_bytes=1)
        undo = contextlib.ExitStack()
        if not ray.is_initialized():
            try:
                undo.enter_context(connection.connected("auto" if address is None else address))
            except UserError as error:
                raise ConnectionError(str(error)) from None
        elif address is not None:
            raise ValueError(
                f"this process has joined a Ray cluster already; leave out the address {address!r}"
            )
        super().__init__(ActorPool(max_workers, memory), {}, undo)
        atexit.register(self.shutdown)  # after Ray's own, so it is called first
        undo.callback(atexit.unregister, self.shutdown)
