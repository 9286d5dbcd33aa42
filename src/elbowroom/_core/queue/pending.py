"""The jobs that are not in the queue yet: they wait for another job, or stand too far back to start.

Admission goes through the whole queue at every look. It is shown only the front of each lane of like jobs,
so a look costs the same with ten thousand waiting as with a hundred.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from elbowroom._model.events import Spec
from elbowroom._model.reasons import Code, Reason

WINDOW = 32  # jobs of one lane in the queue


@dataclass
class _Lane:
    behind: list[tuple[int, int, int]] = field(default_factory=list)  # a heap: stage, -priority, id
    queued: dict[int, int] = field(default_factory=dict)  # priorities, by job
    opened_at: float = 0.0  # when its present stage began


def _lane_of(number: int, spec: Spec) -> Hashable:
    if spec.batch is not None:
        return spec.batch
    if not spec.ticket:  # each has a process of its own, so there cannot be many
        return number
    sizes = spec.vram_bytes.bit_length(), round(spec.vram_fraction, 1), spec.ram_bytes.bit_length()
    return spec.allowed, spec.num_gpus, spec.alone, spec.share, sizes


class Lineup:
    def __init__(self) -> None:
        self._specs: dict[int, Spec] = {}  # of every live job
        self._stages: dict[int, OrderedDict[int, int]] = {}  # by batch: how many are live in each
        self._awaited: dict[int, set[int]] = {}
        self._dependents: dict[int, set[int]] = {}
        self._ready_at: dict[int, float] = {}  # of those that are behind in a lane
        self._lanes: dict[Hashable, _Lane] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._ready_at or number in self._awaited

    def enter(self, number: int, spec: Spec) -> None:
        """Every job, in the order of their ids, and also one that has started: it holds up later stages."""
        self._specs[number] = spec
        if spec.batch is not None:
            stages = self._stages.setdefault(spec.batch, OrderedDict())
            stages[spec.stage] = stages.get(spec.stage, 0) + 1

    def line_up(self, number: int, now: float, awaited: Iterable[int] = ()) -> None:
        """`awaited` are the live jobs and batches that have to succeed first."""
        if unmet := set(awaited):
            self._awaited[number] = unmet
            for other in unmet:
                self._dependents.setdefault(other, set()).add(number)
            return
        spec, self._ready_at[number] = self._specs[number], now
        lane = self._lanes.setdefault(_lane_of(number, spec), _Lane())
        heapq.heappush(lane.behind, (spec.stage, -spec.priority, number))

    def release(self, now: float, *, detached: bool = True) -> Iterator[tuple[int, float]]:
        """Those that join the queue now, each with how long nothing but its turn has held it."""
        for key, lane in list(self._lanes.items()):
            while lane.behind:
                number = lane.behind[0][2]
                if number in self._ready_at:
                    spec = self._specs[number]
                    has_place = len(lane.queued) < WINDOW or spec.priority > max(lane.queued.values())
                    if not has_place or self._is_early(spec) or (spec.ticket and not detached):
                        break
                    lane.queued[number] = spec.priority
                    yield number, now - max(self._ready_at.pop(number), lane.opened_at)
                heapq.heappop(lane.behind)
            if not (lane.behind or lane.queued):
                del self._lanes[key]

    def _is_early(self, spec: Spec) -> bool:
        return spec.batch is not None and spec.stage > next(iter(self._stages[spec.batch]))

    def dequeue(self, number: int) -> None:
        """It has left the queue, so the next in its lane may join."""
        if number in self._specs and (lane := self._lanes.get(_lane_of(number, self._specs[number]))):
            lane.queued.pop(number, None)

    def leave(self, number: int, now: float, *, succeeded: bool) -> list[int]:
        """A job or a batch has ended. Returns the jobs that can never start now, and have to be ended too."""
        self.dequeue(number)
        self._ready_at.pop(number, None)
        for other in self._awaited.pop(number, ()):
            self._dependents.get(other, set()).discard(number)
        if (spec := self._specs.pop(number, None)) and spec.batch is not None:
            self._leave_stage(spec.batch, spec.stage, now)
        dependents = sorted(self._dependents.pop(number, ()))
        if not succeeded:
            return dependents
        for other in dependents:
            self._awaited[other].remove(number)
            if not self._awaited[other]:
                del self._awaited[other]
                self.line_up(other, now)
        return []

    def _leave_stage(self, batch: int, stage: int, now: float) -> None:
        stages = self._stages[batch]
        stages[stage] -= 1
        if stages[stage]:
            return
        if stage == next(iter(stages)) and batch in self._lanes:
            self._lanes[batch].opened_at = now
        del stages[stage]
        if not stages:
            del self._stages[batch]

    def reason(self, number: int) -> Reason | None:
        """None if it waits only for its turn."""
        if awaited := self._awaited.get(number):
            names = [f"{'job' if each in self._specs else 'batch'} {each}" for each in sorted(awaited)]
            return Reason(Code.AFTER_ALL if names[1:] else Code.AFTER_ONE, awaited=" and ".join(names))
        return Reason(Code.EARLIER_STAGE) if self._is_early(self._specs[number]) else None
