"""How long the same jobs would have taken with one at a time on each GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from elbowroom._ui.report.runs import Run, is_long_lived


class Saving(NamedTuple):
    actual_seconds: float
    serial_seconds: float
    gpus: int


def estimate(runs: Sequence[Run]) -> Saving | None:
    """Replay the jobs in order, each from its submission and for as long as it ran, less waits and parks.

    A job that shares a GPU runs more slowly than it would alone, so this overstates the saving.
    """
    numbers = {run.job["id"] for run in runs}
    counted = [
        run
        for run in runs
        if run.seconds("running") and not is_long_lived(run.job) and run.job["parent"] not in numbers
    ]
    if len(counted) < 2:
        return None
    start = min(run.job["submitted_at"] for run in counted)
    gpus = [start] * len({index for run in counted for index in run.job["devices"]})
    processor = [start]  # jobs without a GPU take turns among themselves
    for run in counted:
        free_at, needed = (gpus, len(run.job["devices"])) if run.job["devices"] else (processor, 1)
        free_at.sort()
        free_at[:needed] = [
            max(free_at[needed - 1], run.job["submitted_at"]) + run.seconds("running")
        ] * needed
    return Saving(max(run.end for run in counted) - start, max(gpus + processor) - start, len(gpus))
