"""Moves the handles' data as the scheduler has decided: on the movers' threads, ahead of the tasks."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from elbowroom._executor.arguments import Access, replaced
from elbowroom._executor.call import Call
from elbowroom._executor.cuda_context import Gpu
from elbowroom._executor.data.spill import Storeroom
from elbowroom._executor.data.tiers import Route
from elbowroom._executor.interrupts import deferring_signals
from elbowroom._executor.policy.device_budget import Lane
from elbowroom._executor.policy.model import Mode, Use, Version
from elbowroom._executor.policy.scheduler import MOST_AHEAD
from elbowroom._runtime import tracebacks

if TYPE_CHECKING:
    from elbowroom._executor.engine import Engine


@contextlib.contextmanager
def borrow_route(gpu: Gpu | None) -> Iterator[Route]:
    if gpu is None:
        yield Route()
        return
    with gpu:
        stream = gpu.take_stream()
        try:
            yield Route(gpu, stream)
        finally:
            gpu.spare_streams.append(stream)


def copy_array(target: int, target_gpu: Gpu | None, source: int, route: Route, size_bytes: int) -> None:
    """On a route of the source's GPU. The driver goes through the host if the two have no link."""
    if route.gpu and target_gpu not in (None, route.gpu) and size_bytes:
        assert target_gpu
        ends = (target, target_gpu.context, source, route.gpu.context)
        route.gpu.cuda.call("cuMemcpyPeerAsync", *ends, size_bytes, route.stream)
    else:
        route.copy(target, source, size_bytes)


class Traffic:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.storeroom = Storeroom(engine.venues[0].gpu)
        self.arriving: dict[Version, Lane] = {}  # pinned, until the copy that `put` began has ended
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._movers: list[threading.Thread] = []

    # Under the engine's lock.

    def bring(self, call: Call) -> bool:
        return self._delegate(functools.partial(self._stage, call))

    def send_off(self, lane: Lane, versions: tuple[Version, ...]) -> bool:
        return not versions or self._delegate(functools.partial(self._write_back_quietly, lane, versions))

    def _delegate(self, errand: Callable[[], None]) -> bool:
        if self._engine.monitor.is_over:
            return False
        if len(self._movers) < MOST_AHEAD * len(self._engine.lanes):
            mover = threading.Thread(target=self._serve, name="elbowroom-mover", daemon=True)
            with contextlib.suppress(RuntimeError):  # at a limit on threads
                mover.start()
                self._movers.append(mover)
        if self._movers:
            self._errands.put(errand)
        return bool(self._movers)

    # Without it.

    def stop(self) -> list[threading.Thread]:
        for _ in self._movers:
            self._errands.put(None)
        return self._movers

    def tidy(self) -> None:
        self.storeroom.tidy()
        if self.arriving:
            with self._engine.lock:
                arriving = [(version, version.ready) for version in self.arriving]
            arrived, held_up = [], set()
            for version, ready in arriving:  # oldest first, so one that is held up speaks for its stream
                if (ready.gpu, ready.stream) not in held_up and ready.is_passed():
                    arrived.append(version)
                else:
                    held_up.add((ready.gpu, ready.stream))
            with self._engine.lock:
                for version in arrived:
                    if lane := self.arriving.pop(version, None):
                        version.ready = None
                        lane.unpin(version)

    @deferring_signals
    def relieve(self) -> None:
        """Somebody has run out of GPU memory: all that no task is using leaves."""
        if self._engine.is_inherited:
            return
        for lane in self._engine.lanes:
            with self._engine.lock:
                self._engine.mailbox.empty()
                leaving = lane.make_room(everything=True)
            self.write_back(lane, leaving)

    def clear_for(self, call: Call, route: Route) -> None:
        assert call.lane
        leaving, call.awaits_room = call.awaits_room, ()
        for version in leaving:
            self._write_back(call.lane, version, route)

    def write_back(self, lane: Lane, versions: tuple[Version, ...]) -> None:
        if versions:
            with borrow_route(self._gpu(lane)) as route:
                for version in versions:
                    self._write_back(lane, version, route)

    def lend(self, call: Call, route: Route) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments, with arrays for the handles."""
        assert call.lane
        arrays = {use: self._provide(use, call.lane, route) for use in call.uses}
        for use, array in arrays.items():
            framework = use.record.layout.framework
            if use.mode is Mode.CONTRIBUTE:
                framework.fill(array, use.identity)
            if route.gpu and (span := framework.span(array)):
                route.gpu.attract(span[0], span[1], route.stream)
            arrays[use] = use.view = (
                framework.for_reading(array) if use.mode is Mode.READ else framework.for_writing(array)
            )
        targets = call.targets or {}

        def substitute(value: Any) -> Any:
            return arrays[targets[id(value)]] if type(value) is Access else value

        positional = tuple(replaced(value, substitute) for value in call.positional)
        return positional, {name: replaced(value, substitute) for name, value in call.named.items()}

    def unshared(self, result: Any, call: Call) -> Any:
        """A result may outlive a handle, or be changed, so a view of a handle's array is copied."""
        assert call.lane
        owners = []
        for use in call.uses:
            framework = use.record.layout.framework
            array = use.pinned.arrays[call.lane] if use.pinned and use.array is None else use.array
            owners.append((framework, framework.owner(array)[0]))

        def detach(value: Any) -> Any:
            for framework, owner in owners:
                if framework.owns(type(value)) and framework.owner(value)[0] is owner:
                    return framework.clone(value)
            return value

        return replaced(result, detach)

    def source(self, version: Version, lane: Lane | None) -> Callable[[int, Route], None]:
        """Under the engine's lock. What it returns copies the version to an address, come what may."""
        record, ready = version.record, version.ready
        holder = lane if lane in version.arrays else next(iter(version.arrays), None)
        if holder is None or (lane is None and version.stored):
            return version.stored.slot.read  # type: ignore[no-any-return]
        array, gpu = version.arrays[holder], self._gpu(holder)

        def read(address: int, route: Route) -> None:
            if ready:
                ready.wait()
            route.drain()  # the target may have been freed by work that is still on this stream
            with contextlib.nullcontext(route) if route.gpu is gpu else borrow_route(gpu) as there:
                copy_array(
                    address, route.gpu, record.layout.framework.address(array), there, record.size_bytes
                )
                there.drain()

        return read

    def _serve(self) -> None:
        while (errand := self._errands.get()) is not None:
            errand()
            del errand

    def _stage(self, call: Call) -> None:
        assert call.lane
        try:
            with borrow_route(self._gpu(call.lane)) as route:
                self.clear_for(call, route)
                for use in call.uses:
                    if use.mode is Mode.READ or (use.mode is Mode.WRITE and not use.pinned):
                        self._provide(use, call.lane, route)
        except Exception as error:
            tracebacks.release(error)
            call.staging_error = error
        self._engine.staged(call)

    def _provide(self, use: Use, lane: Lane, route: Route) -> Any:
        version = use.pinned or use.record.version
        if use.mode is not Mode.READ:
            if use.array is None:
                use.array = (
                    self._load(version, lane, route) if version else use.record.layout.allocate(route.gpu)
                )
            return use.array
        assert version
        if ready := version.ready:
            ready.wait()
        if lane not in version.arrays:
            with self._turn(version):
                if lane not in version.arrays:
                    array = self._load(version, lane, route)
                    with self._engine.lock:
                        version.arrays[lane] = array
        return version.arrays[lane]

    def _load(self, version: Version, lane: Lane, route: Route) -> Any:
        layout = version.record.layout
        array = layout.allocate(route.gpu)
        with self._engine.lock:
            read = self.source(version, lane)
            if lane not in version.arrays:
                self._engine.counts["fetched_bytes"] += version.record.size_bytes
        read(layout.framework.address(array), route)
        return array

    def _write_back_quietly(self, lane: Lane, versions: tuple[Version, ...]) -> None:
        with contextlib.suppress(
            Exception
        ):  # the data stays, and whoever needs the room next will be told why
            self.write_back(lane, versions)

    def _write_back(self, lane: Lane, version: Version, route: Route) -> None:
        engine, record = self._engine, version.record
        with self._turn(version):
            with engine.lock:
                is_dirty = version in lane.data.leaving and version.stored is None
                array = version.arrays[lane] if is_dirty else None
            stored = None
            try:
                if array is not None:
                    if ready := version.ready:
                        ready.wait()
                    stored = self.storeroom.save(record, record.layout.framework.address(array), route)
            finally:
                del array
                with engine.lock:
                    if stored and not version.is_dead:
                        version.stored = stored
                        engine.counts["written_back_bytes"] += record.size_bytes
                    lane.see_off(version)

    def _turn(self, version: Version) -> Any:
        with self._engine.lock:
            version.turn = version.turn or threading.Lock()
        return version.turn

    def _gpu(self, lane: Lane) -> Gpu | None:
        return self._engine.venues[lane.index].gpu
