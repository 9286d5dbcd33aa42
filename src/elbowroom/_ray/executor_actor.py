"""A cluster Executor's actor. It has one GPU from Ray, and a local Executor that decides what runs on it."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any

import elbowroom

_LONGEST_PAUSE_SECONDS = 0.05


class ExecutorActor:
    def __init__(self, max_workers: int | None, memory: int | str | None, *, on_gpu: bool) -> None:
        if on_gpu:
            elbowroom.guard()
        self._executor = elbowroom.Executor(max_workers, device="cuda:0" if on_gpu else "cpu", memory=memory)
        self._on_gpu = on_gpu
        self._futures: dict[int, concurrent.futures.Future[Any]] = {}

    async def size_bytes(self) -> int:
        """Return the memory budget, or 0 on a CPU, whose memory is not ours alone."""
        return self._executor.stats()["budget_bytes"] if self._on_gpu else 0

    async def begin(
        self, number: int, options: dict[str, Any], fn: Callable[..., Any], kwargs: dict[str, Any], *args: Any
    ) -> None:
        """Submit a task and return once it is admitted, which means that there may be room for another."""
        future = self._futures[number] = self._executor.options(**options).submit(fn, *args, **kwargs)
        pause_seconds = 0.0002
        while not (future.running() or future.done()):
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)

    async def result(self, number: int) -> Any:
        future, loop, done = self._futures.pop(number), asyncio.get_running_loop(), asyncio.Event()
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
        await done.wait()
        if isinstance(error := future.exception(), Exception | None) and not isinstance(error, StopIteration):
            return future.result()
        raise RuntimeError(f"the task raised {error!r}") from error  # as it is, it would end this actor
