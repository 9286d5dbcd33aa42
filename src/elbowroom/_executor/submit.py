"""Turns a function and its arguments into calls for the engine."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from typing import Any

from elbowroom._base.units import Size
from elbowroom._executor import errors
from elbowroom._executor.arguments import ONLY_AS_ARGUMENT, Access, Contents, RecordOwner
from elbowroom._executor.call import Call, Future
from elbowroom._executor.engine import Engine
from elbowroom._executor.interrupts import deferring_signals
from elbowroom._executor.options import Function, Options, in_bytes
from elbowroom._executor.policy.model import DeviceBudget, HandleRecord, Mode, Use
from elbowroom._executor.policy.oom_policy import RetryLevel
from elbowroom._executor.worker_stream import record_callers_streams
from elbowroom._runtime import frameworks
from elbowroom._runtime.frameworks.base import Framework

_NO_MEMORY = Options(memory=Size(), retry=True)  # for copies and merges, which run no code of the program's


class Frontend:
    """What an executor, its `options` and its handles share. When they have all gone, the engine closes."""

    def __init__(self, engine: Engine, *, has_budget: bool) -> None:
        self.engine, self._has_budget = engine, has_budget
        self._gpus = [device.gpu for device in engine.devices if device.gpu]
        weakref.finalize(self, engine.close).atexit = False

    @deferring_signals
    def submit(
        self,
        options: Options,
        function: Function,
        positional: tuple[Any, ...],
        named: dict[str, Any],
        *,
        is_mapped: bool = False,
    ) -> Future:
        calls = self.prepare(options, function, positional, named)
        future, calls[0].is_mapped = calls[0].future, is_mapped
        self.engine.submit(*calls)
        return future

    def prepare(
        self, options: Options, function: Function, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> list[Call]:
        """Return the call for a function, followed by those that merge its reductions."""
        engine, inner, thorough = self.engine, function, self.engine.has_handles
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
            size_bytes += sum(access.handle._record.size_bytes for access in contents.accesses)
        name = getattr(inner, "__qualname__", None)
        name = name if type(name) is str else type(inner).__name__
        key = name, id(getattr(inner, "__code__", None))
        footprint = engine.footprints.find(key, size_bytes, contents.number)
        call = Call(footprint, options=options, function=function, positional=positional, named=named)
        call.future, call.may_retry = Future(engine, call), options.may_retry
        call.name, call.arrays = name.rpartition("<locals>.")[2], contents.arrays or ()
        if worker := engine.this_thread.worker:
            call.parent = worker.call
        merges = self._bind(call, contents.accesses) if contents.accesses else []
        if call.parent:
            assert isinstance(call.parent, Call)
            call.ancestors = (*(each for each in call.parent.ancestors if each.phase != "done"), call.parent)
            for ancestor in call.ancestors if any(use.mode is not Mode.READ for use in call.uses) else ():
                ancestor.has_written = True
        if len(engine.budgets) > 1:
            call.place = self._place(call)
        on_gpus = frameworks.on_gpus() if self._gpus else ()
        if options.memory is not None:
            self._declare(call, options.memory)
        elif not footprint.family.known:
            is_forgiving = call.may_retry or _sees_growth(on_gpus)
            call.awaits_first_call = self._has_budget or frameworks.JAX in on_gpus or not is_forgiving
        if self._gpus and not engine.refusal:
            record_callers_streams(call, self._gpus, on_gpus)
        return [call, *merges]

    def copy(self, source: RecordOwner, target: RecordOwner) -> None:
        """Queue a task that gives a new handle the contents of another."""
        accesses = Access(target, Mode.CREATE), Access(source, Mode.READ)
        [call] = self.prepare(_NO_MEMORY, source._record.layout.framework.assign, accesses, {})
        call.is_internal, call.name = True, "to"
        self.engine.submit(call)

    def _bind(self, call: Call, accesses: list[Access]) -> list[Call]:
        """Set the handles that a call uses, and return the calls that merge its reductions."""
        uses: dict[HandleRecord, Use] = {}
        call.targets, merges = {}, []
        limit_bytes = self.engine.largest_limit_bytes
        for access in accesses:
            if id(access) in call.targets:
                continue
            handle, record = access.handle, access.handle._record
            if handle._frontend is not self:
                raise ValueError(
                    f"{call.name}() was given another executor's handle; put its get() into this one"
                )
            if handle._is_freed:
                raise ValueError(f"{call.name}() was given a handle that has been freed")
            if access.mode is Mode.CONTRIBUTE:
                what = "reduces into a handle that, with its buffer, takes"
                errors.check_fits(call.name, what, 2 * record.size_bytes, limit_bytes)
                record = HandleRecord(record.size_bytes, None, record.layout)
                scratch = RecordOwner(self, record, self.engine.free)
                merges.append(self._merge(access, scratch, may_retry=call.may_retry))
            use = call.targets[id(access)] = uses.setdefault(
                record, Use(record, access.mode, access.identity)
            )
            if access.mode is Mode.WRITE:
                use.mode = Mode.WRITE
        call.uses = tuple(uses.values())
        call.written_bytes = sum(use.record.size_bytes for use in call.uses if use.mode is not Mode.READ)
        needed_bytes = sum(record.size_bytes for record in uses)
        errors.check_fits(call.name, "uses handles of", needed_bytes, limit_bytes)
        return merges

    def _merge(self, access: Access, scratch: RecordOwner, *, may_retry: bool) -> Call:
        operation, framework = access.operation, access.handle._record.layout.framework
        options = _NO_MEMORY if isinstance(operation, str) else Options(retry=may_retry or None)
        arguments = operation, Access(access.handle, Mode.WRITE), Access(scratch, Mode.READ)
        [call] = self.prepare(options, framework.merge, arguments, {})
        call.is_internal, call.is_merge, call.name = True, True, "reduce"
        return call

    def _place(self, call: Call) -> DeviceBudget | None:
        """Choose the device of its array arguments, which cannot move; else of what it writes; else reads."""
        weights: Counter[DeviceBudget] = Counter()
        budgets = {self.engine.devices[each.index].ordinal: each for each in self.engine.budgets}
        for framework, array in call.arrays:
            if budget := budgets.get(framework.ordinal(array)):
                weights[budget] += framework.size_bytes(array)
        for modes in ((Mode.WRITE, Mode.CREATE), (Mode.READ,)):
            if not weights:
                for use in call.uses:
                    if use.mode in modes and use.record.home:
                        weights[use.record.home] += use.record.size_bytes
        return weights.most_common(1)[0][0] if weights else None

    def _declare(self, call: Call, size: Size) -> None:
        """Apply `options(memory=)`. A task that is too large goes straight to its split or fallback."""
        engine, options = self.engine, call.options
        budgets = [call.place] if call.place else engine.budgets
        call.declared_bytes = in_bytes(size, min(engine.devices[each.index].total_bytes for each in budgets))
        if call.declared_bytes <= min(budget.capacity_bytes for budget in budgets):
            return
        engine.refresh_capacity()
        largest = max(budgets, key=lambda budget: budget.capacity_bytes)
        call.place = largest
        if call.declared_bytes <= largest.capacity_bytes:
            return
        if options.divide:
            call.retry_level, call.task_limit = RetryLevel.SPLIT, 1
            call.oversize = call.declared_bytes / max(1, largest.capacity_bytes)
        elif options.fallback:
            call.retry_level, call.declared_bytes = RetryLevel.FALLBACK, 0
        else:
            remedy = "give options(split=) or options(fallback=)"
            errors.check_fits(call.name, "declares", call.declared_bytes, largest.limit_bytes, remedy)


def _sees_growth(on_gpus: tuple[Framework, ...]) -> bool:
    """Return whether every library that a task might use makes it ask before it allocates more."""
    return not frameworks.uses_legacy_stream(on_gpus) and all(each.sees_gpu_growth for each in on_gpus)
