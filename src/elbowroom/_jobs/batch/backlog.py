"""The lines that a batch has read but not yet submitted, because a `wait` stands before them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from elbowroom._jobs.batch.source import Entry


@dataclass
class _Stage:
    entries: list[Entry] = field(default_factory=list)
    # Jobs of a killed batch that are running its other lines.
    survivors: set[int] = field(default_factory=set)


class Backlog:
    def __init__(self) -> None:
        self._stages = deque([_Stage()])  # the first is under way

    @property
    def entries(self) -> list[Entry]:
        return [entry for stage in self._stages for entry in stage.entries]

    @property
    def is_waiting(self) -> bool:
        return len(self._stages) > 1

    def add(self, entry: Entry) -> None:
        self._stages[-1].entries.append(entry)

    def add_survivor(self, job: int) -> None:
        self._stages[-1].survivors.add(job)

    def add_wait(self) -> None:
        self._stages.append(_Stage())

    def release(self, *, is_idle: bool, survivors: Callable[[], Iterable[int]]) -> list[Entry]:
        """Remove and return the lines that may be submitted. `is_idle` says that no submitted job is left."""
        stages = self._stages
        while is_idle and self.is_waiting and not stages[0].entries:
            if stages[0].survivors and stages[0].survivors.intersection(survivors()):
                break
            stages.popleft()
        released, stages[0].entries = stages[0].entries, []
        return released
