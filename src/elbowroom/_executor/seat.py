"""A worker's place on its device: its stream, and the frameworks' view of that."""

from __future__ import annotations

import contextlib
from typing import Any

from elbowroom._executor import frameworks
from elbowroom._executor.call import Call
from elbowroom._executor.card import Card
from elbowroom._executor.driver import LEGACY_STREAM
from elbowroom._executor.frameworks.base import Framework, Meter
from elbowroom._executor.results import Found
from elbowroom._executor.shelves import Route
from elbowroom._executor.venues import Venue

_MOST_WORKER_BYTES = 256 << 20  # more than that is the libraries' own code, or somebody else's doing


class Seat:
    """On the host there is nothing to arrange."""

    route = Route()

    def warm(self, call: Call) -> int:
        return 0

    def enter(self, call: Call) -> None:
        pass

    def meters(self) -> list[Meter]:
        return []

    def leave(self, call: Call, result: Any) -> None:
        """If there is a wait, the call is marked as being inside again."""

    def hand_over(self, call: Call, found: list[Found]) -> None:
        pass

    def close(self) -> None:
        pass


class GpuSeat(Seat):
    def __init__(self, venue: Venue, card: Card) -> None:
        self._venue, self._card = venue, card
        self._bound: tuple[Framework, ...] = ()
        self._is_warm = False
        self._undo = contextlib.ExitStack()

    def warm(self, call: Call) -> int:
        """Returns what a worker costs. The first's figure includes the libraries' code, and is not kept.

        The most of the later ones is: PyTorch hands on an ended thread's handles, which then seem free.
        """
        card, cost_bytes = self._card, _MOST_WORKER_BYTES
        with contextlib.suppress(Exception):
            before = self._venue.read()
            self._bind()
            meters = self.meters()
            self._make_handles(call)
            workspace_bytes = sum(meter.stop()[0] for meter in meters)
            outside_bytes = self._venue.read().outside_pools_bytes - before.outside_pools_bytes
            cost_bytes = min(cost_bytes, max(0, outside_bytes) + workspace_bytes)
            if card.has_had_worker:
                card.worker_bytes = max(card.worker_bytes, cost_bytes)
        card.has_had_worker = True
        return max(card.worker_bytes, cost_bytes)

    def _make_handles(self, call: Call) -> None:
        """For the frameworks that the call seems to use. If that fails so will the call, which retries."""
        self._is_warm = True
        with contextlib.suppress(Exception):
            if (reading := self._venue.read()).free_bytes < _MOST_WORKER_BYTES < reading.available_bytes:
                self._venue.trim()
            used = {framework for framework, _ in call.arrays}
            used.update(use.record.layout.framework for use in call.uses)
            holding = [each for each in self._bound if each.pool(self._card.ordinal).held_bytes]
            for framework in [each for each in self._bound if each in used] or holding or self._bound:
                framework.warm(self._card)
            self._card.drain(self.route.stream)

    def enter(self, call: Call) -> None:
        self._bind()
        if not self._is_warm:
            self._make_handles(call)
        for mark in call.marks:
            mark.wait()
        for framework, array in call.arrays:
            if span := framework.span(array):
                self._card.attract(*span, self.route.stream)

    def meters(self) -> list[Meter]:
        meters = (each.meter(self._card.ordinal, self.route.stream) for each in self._bound)
        return [each for each in meters if each]

    def leave(self, call: Call, result: Any) -> None:
        """A task has ended when its stream has. It may have changed streams, or imported a framework."""
        card, own, on_gpus = self._card, self.route.stream, frameworks.on_gpus()
        streams = [LEGACY_STREAM, own] if frameworks.uses_legacy_stream(on_gpus) else [own]
        for framework in on_gpus:
            if framework.has_streams and (stream := framework.current_stream(card.ordinal)[1]) != own:
                streams.append(stream)
                self._bound = tuple(each for each in self._bound if each is not framework)
        card.use()
        for stream in streams:
            if card.is_busy(stream):
                call.is_inside = True
                card.drain(stream)
        if frameworks.JAX in on_gpus:
            call.is_inside = True
            frameworks.JAX.await_result(result)

    def hand_over(self, call: Call, found: list[Found]) -> None:
        for each in found:
            if (
                call.streams
                and (stream := call.streams.get((each.framework, self._card.ordinal))) is not None
            ):
                each.framework.hand_over(each.array, self._card, self.route.stream, stream)

    def close(self) -> None:
        self._undo.close()
        if self.route.card:
            self._card.spare_streams.append(self.route.stream)

    def _bind(self) -> None:
        self._card.use()
        if not self.route.card:
            self.route = Route(self._card, self._card.take_stream())
        if (on_gpus := frameworks.on_gpus()) != self._bound:
            for framework in on_gpus:
                if framework not in self._bound:
                    framework.bind(self._card, self.route.stream, self._undo)
            self._bound = on_gpus


def mark_callers_streams(call: Call, cards: list[Card], on_gpus: tuple[Framework, ...]) -> None:
    """On the thread that submits: whatever it has launched so far comes before the task."""
    call.streams = {}
    for card in cards:
        streams = {0} if frameworks.uses_legacy_stream(on_gpus) else set()
        with card:
            for framework in on_gpus:
                if framework.has_streams:
                    call.streams[framework, card.ordinal], stream = framework.current_stream(card.ordinal)
                    streams.add(stream)
            for stream in streams:
                if mark := card.mark(stream):
                    call.marks += (mark,)
