"""Where arrays become handles' data, and the other way round."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable
from typing import Any

from elbowroom._executor import errors
from elbowroom._executor.cuda_context import Gpu, open_gpu
from elbowroom._executor.data import layout
from elbowroom._executor.data.prefetch import copy_array
from elbowroom._executor.data.tiers import Route
from elbowroom._executor.engine import Engine
from elbowroom._executor.interrupts import deferring_signals
from elbowroom._executor.policy.device_budget import Lane
from elbowroom._executor.policy.model import Record, Version
from elbowroom._executor.worker import this_thread
from elbowroom._runtime.oom import Verdict, classify
from elbowroom._runtime.reclaim import reclaim

FREED = "this handle has been freed"
_PARTIAL = "(partial=True) gives the total of the parts that succeeded"
_WORTH_PINNING_BYTES = 4 << 20  # pinning more memory takes milliseconds, which a small `put` should not
_OVERSHOOT = 0.25  # of the budget, by which `put` may run ahead of the write-backs


class Group:
    def __init__(self, home: Lane) -> None:
        self.home = home


class Depot:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.is_used = engine, False
        self._groups: weakref.WeakValueDictionary[Hashable, Group] = weakref.WeakValueDictionary()

    def put(self, array: Any, group_name: Hashable | None) -> tuple[Record, Group | None]:
        engine, self.is_used = self._engine, True
        engine.check_process()
        try:
            hash(group_name)
        except TypeError:
            raise TypeError(
                f"group must be a name, such as a string or a tuple, not {group_name!r}"
            ) from None
        if (numpy := sys.modules.get("numpy")) and isinstance(array, numpy.generic):
            array = numpy.asarray(array)
        found = layout.describe(array, for_gpu=engine.venues[0].gpu is not None)
        ordinal, size_bytes = found.origin.ordinal(array), found.origin.size_bytes(array)
        if size_bytes > (limit_bytes := max(lane.limit_bytes for lane in engine.lanes)):
            raise errors.too_large("put", "was given", size_bytes, limit_bytes, "put it in tiles")
        if not engine.scheduler.unfinished:
            engine.monitor.freshen()
        with engine.lock:
            engine.mailbox.empty()
            home, group = self._choose_home(ordinal), None
            if group_name is not None:
                home = (group := self._groups.setdefault(group_name, Group(home))).home
            if not engine.scheduler.is_closed:
                engine.monitor.wake()
        record = Record(size_bytes, home, found)
        version, gpu = Version(record), engine.venues[home.index].gpu
        if gpu and ordinal is None:
            packed = found.origin.packed(array)
            may_pin_more = size_bytes >= _WORTH_PINNING_BYTES
            save = engine.traffic.storeroom.save
            version.stored = save(record, found.origin.address(packed), Route(), may_pin_more=may_pin_more)
        else:
            self._make_room(home, size_bytes)
            self._copy_in(version, home, array, gpu, None if ordinal is None else open_gpu(ordinal))
        with engine.lock:
            record.version = version
            home.homed_bytes += size_bytes
            if version.ready and not engine.monitor.is_over:
                engine.traffic.arriving[version] = home
                home.data.pin(version)
            elif version.arrays:
                home.data.keep(version)
        return record, group

    @deferring_signals
    def export(self, record: Record, *, is_snapshot: bool, is_partial: bool) -> Any:
        engine, found, home = self._engine, record.layout, record.home
        assert home
        gpu = engine.venues[home.index].gpu
        with engine.lock:
            engine.mailbox.empty()
            if record.is_freed:
                raise ValueError(FREED)
            is_recoverable = record.version and not record.version.is_corrupt
            if record.failure and not (is_snapshot and is_recoverable):
                cure = "; put(handle.snapshot()) recovers the last good ones" * bool(is_recoverable)
                if record.omission and is_recoverable:
                    cure = f"; snapshot{_PARTIAL}"
                raise errors.spoilt("this handle has no valid contents", record.failure, cure)
            if record.omission and not is_partial:
                raise errors.spoilt("this total is incomplete", record.omission, f"; get{_PARTIAL}")
            assert record.version
            read = engine.traffic.source(record.version, None if found.is_from_host else home)
        if gpu is None or found.is_from_host:
            array = found.origin.empty(found.shape, found.origin_dtype, None)
            read(found.origin.address(array), Route())
            return array
        with gpu:
            array = found.origin.empty(found.shape, found.origin_dtype, gpu)
            gpu.drain(gpu.data_stream)
            read(found.origin.address(array), Route(gpu, found.origin.current_stream(gpu.ordinal)[1]))
        return array

    def _choose_home(self, ordinal: int | None) -> Lane:
        engine, worker = self._engine, this_thread.worker
        for lane, venue in zip(engine.lanes, engine.venues, strict=True):
            if venue.ordinal == ordinal:
                return lane
        if worker and worker.engine is engine:
            return worker.lane
        return min(engine.lanes, key=lambda lane: lane.homed_bytes / lane.limit_bytes)

    def _make_room(self, lane: Lane, size_bytes: int) -> None:
        """On a GPU that is left to the movers, unless they have fallen far behind."""
        engine, traffic = self._engine, self._engine.traffic
        while True:
            traffic.tidy()
            with engine.lock:
                leaving = lane.make_room(extra_bytes=size_bytes)
                excess_bytes = lane.data.idle_bytes + lane.data.leaving_bytes + size_bytes - lane.room_bytes
                is_far_behind = excess_bytes > _OVERSHOOT * lane.capacity_bytes
                if engine.venues[lane.index].gpu and not is_far_behind and traffic.send_off(lane, leaving):
                    return
                arriving = next(
                    (version.ready for version, at in traffic.arriving.items() if at is lane), None
                )
            traffic.write_back(lane, leaving)
            if leaving or not (arriving and is_far_behind):
                return
            arriving.wait()

    def _copy_in(self, version: Version, home: Lane, array: Any, gpu: Gpu | None, source: Gpu | None) -> None:
        found, size_bytes = version.record.layout, version.record.size_bytes
        version.arrays[home] = copy = self._allocate(found, gpu)
        if source is None:
            packed = found.origin.packed(array)
            Route().copy(found.framework.address(copy), found.origin.address(packed), size_bytes)
            return
        with source:
            packed = found.origin.packed(array)
            route = Route(source, found.origin.current_stream(source.ordinal)[1])
            copy_array(found.framework.address(copy), gpu, found.origin.address(packed), route, size_bytes)
            if self._engine.scheduler.is_closed:  # there may be no monitor to see it arrive
                route.drain()
            version.ready = source.mark(route.stream)

    def _allocate(self, found: layout.Layout, gpu: Gpu | None) -> Any:
        try:
            return found.allocate(gpu)
        except Exception as error:
            if classify(error) is not Verdict.NO_MEMORY:
                raise
        self._engine.traffic.relieve()
        reclaim(call_back=True)
        return found.allocate(gpu)
