"""Turns a function and its arguments into calls for the engine."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from typing import Any

from elbowroom._base.units import Size
from elbowroom._executor import errors, frameworks
from elbowroom._executor.arguments import ONLY_AS_ARGUMENT, Access, Contents
from elbowroom._executor.call import Call, Future
from elbowroom._executor.data.handle import Handle
from elbowroom._executor.data.transfer import Depot
from elbowroom._executor.engine import Engine
from elbowroom._executor.frameworks.base import Framework
from elbowroom._executor.interrupts import deferring_signals
from elbowroom._executor.options import Function, Options, in_bytes
from elbowroom._executor.policy.device_budget import Lane
from elbowroom._executor.policy.model import Mode, Record, Use
from elbowroom._executor.policy.oom_policy import Rung
from elbowroom._executor.worker import this_thread
from elbowroom._executor.worker_stream import mark_callers_streams

_NO_MEMORY = Options(memory=Size(), retry=True)  # for copies and merges, which run no code of the program's


class Desk:
    """The executor, its `options` and its handles share it. When they have all gone, the engine closes."""

    def __init__(self, engine: Engine, *, has_budget: bool) -> None:
        self.engine, self.depot = engine, Depot(engine)
        self._has_budget = has_budget
        self._gpus = [venue.gpu for venue in engine.venues if venue.gpu]
        weakref.finalize(self, engine.close).atexit = False

    @deferring_signals
    def submit(
        self,
        options: Options,
        function: Function,
        positional: tuple[Any, ...],
        named: dict[str, Any],
        *,
        is_patient: bool = False,
    ) -> Future:
        calls = self.prepare(options, function, positional, named)
        future, calls[0].is_patient = calls[0].future, is_patient
        self.engine.submit(*calls)
        return future

    def prepare(
        self, options: Options, function: Function, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> list[Call]:
        """The call itself, and then the merges of its reductions."""
        engine, inner, thorough = self.engine, function, self.depot.is_used
        engine.check_process()
        contents = Contents(positional, thorough=thorough)
        if named:
            contents.add(named.values())
        if contents.has_bare_reduce:
            raise TypeError('a handle\'s reduce has to be called, as in handle.reduce("sum")')
        while type(inner) is functools.partial:
            bound = Contents((*inner.args, *inner.keywords.values()), thorough=thorough)
            if bound.accesses:
                raise TypeError(f"a handle cannot be bound by functools.partial: {ONLY_AS_ARGUMENT}")
            contents.arrays += bound.arrays
            contents.number, inner = max(contents.number, bound.number), inner.func
        size_bytes = 0
        if contents.arrays or contents.accesses:
            size_bytes = sum(framework.size_bytes(array) for framework, array in contents.arrays)
            size_bytes += sum(access.handle.nbytes for access in contents.accesses)
        name = getattr(inner, "__qualname__", None)
        name = name if type(name) is str else type(inner).__name__
        key = name, id(getattr(inner, "__code__", None))
        footprint = engine.footprints.find(key, size_bytes, contents.number)
        call = Call(footprint, options=options, function=function, positional=positional, named=named)
        call.future, call.may_retry = Future(engine, call), options.may_retry
        call.name, call.arrays = name.rpartition("<locals>.")[2], contents.arrays or ()
        if (worker := this_thread.worker) and worker.engine is engine:
            call.parent = worker.call
        merges = self._bind(call, contents.accesses) if contents.accesses else []
        if call.parent:
            assert isinstance(call.parent, Call)
            call.lineage = (*(each for each in call.parent.lineage if each.phase != "done"), call.parent)
            for ancestor in call.lineage if any(use.mode is not Mode.READ for use in call.uses) else ():
                ancestor.has_written = True
        if len(engine.lanes) > 1:
            call.place = self._place(call)
        on_gpus = frameworks.on_gpus() if self._gpus else ()
        if options.memory is not None:
            self._declare(call, options.memory)
        elif not footprint.family.known:
            is_forgiving = call.may_retry or _sees_growth(on_gpus)
            call.is_careful = self._has_budget or frameworks.JAX in on_gpus or not is_forgiving
        if self._gpus and not engine.refusal:
            mark_callers_streams(call, self._gpus, on_gpus)
        return [call, *merges]

    @deferring_signals
    def copy(self, source: Handle, lane: Lane) -> Handle:
        if (both_bytes := 2 * source.nbytes) > (limit_bytes := self._largest_limit_bytes()):
            what = "copies a handle that, with its copy, takes"
            raise errors.too_large("to", what, both_bytes, limit_bytes, "use smaller tiles")
        record = Record(source.nbytes, lane, source._record.layout)
        with self.engine.lock:
            lane.homed_bytes += record.size_bytes
        target = Handle(self, record)
        assign = record.layout.framework.assign
        [call] = self.prepare(_NO_MEMORY, assign, (Access(target, Mode.CREATE), source.read), {})
        call.is_ours, call.name = True, "to"
        self.engine.submit(call)
        return target

    def _bind(self, call: Call, accesses: list[Access]) -> list[Call]:
        uses: dict[Record, Use] = {}
        call.targets, merges = {}, []
        limit_bytes = self._largest_limit_bytes()
        for access in accesses:
            if id(access) in call.targets:
                continue
            handle, record = access.handle, access.handle._record
            if handle._desk is not self:
                raise ValueError(
                    f"{call.name}() was given another executor's handle; put its get() into this one"
                )
            if handle._is_freed:
                raise ValueError(f"{call.name}() was given a handle that has been freed")
            if access.mode is Mode.CONTRIBUTE:
                if (both_bytes := 2 * record.size_bytes) > limit_bytes:
                    what = "reduces into a handle that, with its buffer, takes"
                    raise errors.too_large(call.name, what, both_bytes, limit_bytes, "use smaller tiles")
                scratch = Handle(self, record := Record(record.size_bytes, None, record.layout))
                merges.append(self._merge(access, scratch, may_retry=call.may_retry))
            use = call.targets[id(access)] = uses.setdefault(
                record, Use(record, access.mode, access.identity)
            )
            if access.mode is Mode.WRITE:
                use.mode = Mode.WRITE
        call.uses = tuple(uses.values())
        call.written_bytes = sum(use.record.size_bytes for use in call.uses if use.mode is not Mode.READ)
        needed_bytes = sum(record.size_bytes for record in uses)
        if needed_bytes > limit_bytes:
            raise errors.too_large(
                call.name, "uses handles of", needed_bytes, limit_bytes, "use smaller tiles"
            )
        return merges

    def _largest_limit_bytes(self) -> int:
        return max(lane.limit_bytes for lane in self.engine.lanes)

    def _merge(self, access: Access, scratch: Handle, *, may_retry: bool) -> Call:
        operation, framework = access.operation, access.handle._record.layout.framework
        options = _NO_MEMORY if isinstance(operation, str) else Options(retry=may_retry or None)
        [call] = self.prepare(options, framework.merge, (operation, access.handle.write, scratch.read), {})
        call.is_ours, call.is_merge, call.name = True, True, "reduce"
        return call

    def _place(self, call: Call) -> Lane | None:
        """With the arrays among its arguments, which cannot move; else what it writes; else what it reads."""
        weights: Counter[Lane] = Counter()
        lanes = {
            venue.ordinal: lane for lane, venue in zip(self.engine.lanes, self.engine.venues, strict=True)
        }
        for framework, array in call.arrays:
            if lane := lanes.get(framework.ordinal(array)):
                weights[lane] += framework.size_bytes(array)
        for modes in ((Mode.WRITE, Mode.CREATE), (Mode.READ,)):
            if not weights:
                for use in call.uses:
                    if use.mode in modes and use.record.home:
                        weights[use.record.home] += use.record.size_bytes
        return weights.most_common(1)[0][0] if weights else None

    def _declare(self, call: Call, size: Size) -> None:
        engine, options = self.engine, call.options
        lanes = [call.place] if call.place else engine.lanes
        call.declared_bytes = in_bytes(size, min(engine.venues[lane.index].total_bytes for lane in lanes))
        if call.declared_bytes <= min(lane.capacity_bytes for lane in lanes):
            return
        engine.monitor.freshen(always=True)
        largest = max(lanes, key=lambda lane: lane.capacity_bytes)
        call.place = largest
        if call.declared_bytes <= largest.capacity_bytes:
            return
        if options.divide:
            call.rung, call.crowd_limit = Rung.SPLIT, 1
            call.oversize = call.declared_bytes / max(1, largest.capacity_bytes)
        elif options.fallback:
            call.rung, call.declared_bytes = Rung.FALLBACK, 0
        elif call.declared_bytes > largest.limit_bytes:
            remedy = "give options(split=) or options(fallback=)"
            raise errors.too_large(call.name, "declares", call.declared_bytes, largest.limit_bytes, remedy)


def _sees_growth(on_gpus: tuple[Framework, ...]) -> bool:
    """Return whether every library that a task might use has it ask before it grows."""
    return not frameworks.uses_legacy_stream(on_gpus) and all(each.sees_gpu_growth for each in on_gpus)
