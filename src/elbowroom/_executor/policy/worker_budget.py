"""How much memory workers may take from the tasks in sight. Some of a worker's never comes back."""

from __future__ import annotations

import math

from elbowroom._executor.policy.device_budget import Lane, own_bytes
from elbowroom._executor.policy.footprints import Footprint
from elbowroom._executor.policy.model import Task

_CAUTIOUS_SHARE, _SLIGHT_SHARE = 0.25, 1 / 16


def would_stay_busy(lane: Lane, queued: list[Task]) -> bool:
    """Whether one more worker would find room for tasks like these, and not only for the small ones."""
    count, cost_bytes = lane.workers + 1, lane.worker_cost_bytes
    return (
        lane.worker_bytes + cost_bytes <= _SLIGHT_SHARE * lane.capacity_bytes
        or count * _typical_bytes(queued) + cost_bytes <= lane.room_bytes
        or count * _typical_bytes([*lane.admitted, *queued]) + cost_bytes <= lane.ceiling_bytes
    )


def _typical_bytes(tasks: list[Task]) -> float:
    """The root mean square, since it is the large ones that wait for room."""
    return math.hypot(*map(own_bytes, tasks)) / math.sqrt(len(tasks) or 1)


class Outlook:
    """Of the tasks that have come since the queue was last empty."""

    def __init__(self) -> None:
        self._footprints: set[Footprint] = set()
        self._declared_bytes = self._expected_bytes = 0
        self._has_data = self._has_unknowns = False

    def clear(self) -> None:
        self._footprints.clear()
        self._declared_bytes = self._expected_bytes = 0
        self._has_data = self._has_unknowns = False

    def add(self, task: Task) -> None:
        if task.uses:
            self._has_data = True
        if task.declared_bytes is not None:
            self._declared_bytes = max(self._declared_bytes, task.declared_bytes)
        elif task.footprint not in self._footprints:
            self._footprints.add(task.footprint)
            self._consider(task.footprint)

    def revise(self) -> None:
        """Something has been learned."""
        self._expected_bytes, self._has_unknowns = 0, False
        for footprint in self._footprints:
            self._consider(footprint)

    def spare_bytes(self, lane: Lane, *, is_stalled: bool) -> int:
        """Where handles could use the room, or a task may be of any size, they get a share only.

        That does not hold when nothing finishes, since the tasks may be waiting for each other.
        Workers count in full here: any of them may yet make the handles that it has done without.
        """
        spare_bytes = lane.ceiling_bytes - max(self._declared_bytes, self._expected_bytes)
        if (self._has_data or self._has_unknowns) and not is_stalled:
            spare_bytes = min(spare_bytes, int(_CAUTIOUS_SHARE * lane.capacity_bytes) - lane.worker_bytes)
        return spare_bytes - lane.unspent_bytes

    def _consider(self, footprint: Footprint) -> None:
        family = footprint.family
        if footprint.known_bytes is not None or family.is_sized_in_bytes or len(family.known) > 1:
            self._expected_bytes = max(self._expected_bytes, footprint.estimate())
        else:
            self._has_unknowns = True
