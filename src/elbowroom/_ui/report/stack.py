"""One GPU's memory over time, as bands that lie on top of each other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from elbowroom._ui.report.runs import Run

FOREIGN, OTHERS = -2, -1  # beneath the jobs, whose bands go by their ids
COLUMNS = 900

Shares = dict[int, int]  # bytes, by band


class Step(NamedTuple):
    left: int  # in columns
    right: int
    low_bytes: float
    high_bytes: float


def columns(runs: Sequence[Run], others: Sequence[Run], gpu: int, start: float, end: float) -> list[Shares]:
    """Return the shares at each column's fullest moment, so that peaks are neither averaged nor added up."""
    other_numbers = {run.job["id"] for run in others}
    held: Shares = {}
    foreign_bytes, done = 0, 0.0
    found: list[Shares] = [{}] * COLUMNS
    fullest = [-1] * COLUMNS
    moments = itertools.groupby(sorted(_readings([*runs, *others], gpu)), key=lambda reading: reading[0])
    for at, readings in itertools.chain(moments, [(end, iter(()))]):
        until = min(max((at - start) / (end - start) * COLUMNS, 0), COLUMNS)
        total_bytes = sum(held.values()) + foreign_bytes
        shares = {FOREIGN: foreign_bytes, **held}
        if until > done:
            for column in range(int(done), math.ceil(until)):
                if total_bytes > fullest[column]:
                    found[column], fullest[column] = shares, total_bytes
            done = until
        for _, number, own_bytes, beside_bytes in readings:
            if own_bytes < 0:
                held.pop(number, None)
            else:
                held[number], foreign_bytes = own_bytes, beside_bytes
        foreign_bytes *= bool(held)  # with no job there, nothing was recorded
    return [_merged(shares, other_numbers) for shares in found]


def _readings(runs: Sequence[Run], gpu: int) -> Iterator[tuple[float, int, int, int]]:
    """Yield the time, job, own bytes and foreign bytes of each sample. Own bytes of -1 mark a job's end."""
    for run in runs:
        samples = [sample for sample in run.samples if sample.gpu == gpu and sample.at < run.end]
        yield from ((each.at, run.job["id"], each.own_bytes, each.foreign_bytes) for each in samples)
        if samples:
            yield run.end, run.job["id"], -1, 0


def _merged(shares: Shares, others: set[int]) -> Shares:
    merged = {band: count for band, count in shares.items() if band not in others}
    merged[OTHERS] = sum(count for band, count in shares.items() if band in others)
    return {band: merged[band] for band in sorted(merged) if merged[band]}


def bands(found: Sequence[Shares], total_bytes: int) -> dict[int, list[Step]]:
    steps: dict[int, list[Step]] = {}
    for column, shares in enumerate(found):
        # Jobs are recorded at moments of their own, so memory that changes hands can show in both.
        scale, low = min(1, total_bytes / (sum(shares.values()) or 1)), 0.0
        for band, count in shares.items():
            own, high = steps.setdefault(band, []), low + count * scale
            if own and own[-1][1:] == (column, low, high):
                own[-1] = own[-1]._replace(right=column + 1)
            else:
                own.append(Step(column, column + 1, low, high))
            low = high
    return steps
