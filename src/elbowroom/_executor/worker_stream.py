"""A worker's CUDA stream, and making it the frameworks' current one."""

from __future__ import annotations

import contextlib
from typing import Any

from elbowroom._cuda.context import Copier, Gpu
from elbowroom._cuda.driver import LEGACY_STREAM
from elbowroom._executor import results
from elbowroom._executor.call import Call
from elbowroom._executor.device import Device
from elbowroom._executor.policy.worker_budget import WorkerCost
from elbowroom._runtime import frameworks
from elbowroom._runtime.frameworks.base import Framework, Meter

_MOST_WORKER_BYTES = 256 << 20  # more than that is the libraries' own code, or somebody else's doing
_LEAST_HANDLE_BYTES = 4 << 20


class WorkerStream:
    """The host's version, in which every step does nothing."""

    copier = Copier()

    def set_up(self, *, warms: bool, finds_cost: bool, cache_bytes: int) -> WorkerCost | None:
        return None

    def enter(self, call: Call) -> None:
        pass

    def meters(self) -> list[Meter]:
        return []

    def empty_cache(self) -> None:
        pass

    def leave(self, call: Call, result: Any) -> None:
        """Wait for the task's GPU work. If there is any, `call.is_executing` is set again."""

    def hand_over(self, call: Call, result: Any) -> None:
        pass

    def correct_held_bytes(self, held_bytes: int) -> int:
        """Return what the task holds, given what its hooks have counted, which may leave out frees."""
        return held_bytes

    def close(self) -> None:
        pass


class GpuWorkerStream(WorkerStream):
    def __init__(self, device: Device, gpu: Gpu, first_call: Call) -> None:
        self._device, self._gpu = device, gpu
        self._used = {framework for framework, _ in first_call.arrays}
        self._used.update(use.record.layout.framework for use in first_call.uses)
        self._bound: tuple[Framework, ...] = ()
        self._undo = contextlib.ExitStack()

    def set_up(self, *, warms: bool, finds_cost: bool, cache_bytes: int) -> WorkerCost | None:
        """Prepare the frameworks that the first call seems to use, and return the cost if `finds_cost`.

        Errors are ignored: the call will meet them too.
        """
        with contextlib.suppress(Exception):
            self._bind()
            if (reading := self._device.read()).free_bytes < _MOST_WORKER_BYTES < reading.available_bytes:
                self._device.trim()
            holding = [each for each in self._bound if each.pool(self._gpu.ordinal).held_bytes]
            chosen = [each for each in self._bound if each in self._used] or holding or list(self._bound)
            for framework in chosen:
                framework.prime(0)
            if finds_cost:
                return self._find_cost(chosen) if chosen else WorkerCost(0)
            for framework in chosen if warms else ():
                for make in framework.handle_makers(self._gpu):
                    make()
                # Beside busy tasks, the driver can keep an allocation waiting for as long as they go on.
                framework.prime(cache_bytes)
        return WorkerCost(_MOST_WORKER_BYTES) if finds_cost else None

    def _find_cost(self, chosen: list[Framework]) -> WorkerCost:
        """Make this thread's library handles, and measure the memory that they take.

        PyTorch reuses an ended thread's handles. Those seem to cost nothing, but the next worker's may.
        """
        gpu, is_hidden = self._gpu, False
        before = level = self._device.read().outside_pools_bytes
        meters = self.meters()
        try:
            for framework in chosen:
                for make in framework.handle_makers(gpu):
                    make()
                    gpu.synchronize(self.copier.stream)
                    last, level = level, self._device.read().outside_pools_bytes
                    is_hidden |= framework is frameworks.TORCH and level - last < _LEAST_HANDLE_BYTES
        finally:
            workspace_bytes = sum(meter.stop()[0] for meter in meters)
        taken_bytes = max(0, level - before) + workspace_bytes
        cost_bytes = min(_MOST_WORKER_BYTES, taken_bytes)
        if is_hidden:
            cost_bytes = gpu.worker_bytes or _MOST_WORKER_BYTES
        elif frameworks.TORCH in chosen:
            gpu.worker_bytes = cost_bytes
        return WorkerCost(cost_bytes, taken_bytes, level, max(0.1, 1 - workspace_bytes / max(1, cost_bytes)))

    def enter(self, call: Call) -> None:
        self._bind()
        for event in call.caller_events:
            event.wait()
        call.awaits_caller = False
        for framework, array in call.arrays:
            if span := framework.span(array):
                self._gpu.prefetch_managed(*span, self.copier.stream)

    def meters(self) -> list[Meter]:
        meters = (each.meter(self._gpu.ordinal, self.copier.stream) for each in self._bound)
        return [each for each in meters if each]

    def empty_cache(self) -> None:
        for framework in self._bound:
            framework.empty_cache(self.copier.stream)

    def leave(self, call: Call, result: Any) -> None:
        """Wait for the task's streams. It may have changed streams, or imported a framework."""
        gpu, own, on_gpus = self._gpu, self.copier.stream, frameworks.on_gpus()
        streams = [LEGACY_STREAM, own] if frameworks.uses_legacy_stream(on_gpus) else [own]
        for framework in on_gpus:
            if framework.has_streams and (stream := framework.current_stream(gpu.ordinal)[1]) != own:
                streams.append(stream)
                self._bound = tuple(each for each in self._bound if each is not framework)
        gpu.use()
        for stream in streams:
            if gpu.is_busy(stream):
                call.is_executing = True
                gpu.synchronize(stream)
        if frameworks.JAX in on_gpus:
            call.is_executing = True
            frameworks.JAX.await_result(result)

    def hand_over(self, call: Call, result: Any) -> None:
        ordinal = self._gpu.ordinal
        for framework, array in results.to_hand_over(result) if call.streams else ():
            stream = call.streams.get((framework, ordinal)) if call.streams else None
            if stream is not None and framework.ordinal(array) == ordinal:
                framework.hand_over(array, self._gpu, self.copier.stream, stream)

    def correct_held_bytes(self, held_bytes: int) -> int:
        live = [each.live_bytes(self._gpu.ordinal, self.copier.stream) for each in self._bound]
        return min([held_bytes, *(each for each in live if each)])

    def close(self) -> None:
        self._undo.close()
        if self.copier.gpu:
            self._gpu.spare_streams.append(self.copier.stream)

    def _bind(self) -> None:
        self._gpu.use()
        if not self.copier.gpu:
            self.copier = Copier(self._gpu, self._gpu.take_stream())
        if (on_gpus := frameworks.on_gpus()) != self._bound:
            for framework in on_gpus:
                if framework not in self._bound:
                    framework.bind(self._gpu, self.copier.stream, self._undo)
            self._bound = on_gpus


def record_callers_streams(call: Call, gpus: list[Gpu], on_gpus: tuple[Framework, ...]) -> None:
    """Record events on the submitting thread's streams, so that the task follows what it has launched."""
    call.streams = {}
    for gpu in gpus:
        streams = {0} if frameworks.uses_legacy_stream(on_gpus) else set()
        with gpu:
            for framework in on_gpus:
                if framework.has_streams:
                    call.streams[framework, gpu.ordinal], stream = framework.current_stream(gpu.ordinal)
                    streams.add(stream)
            for stream in streams:
                if event := gpu.record_event(stream):
                    call.caller_events += (event,)
