"""Lays out the drawing of what filled a job's GPU memory."""

from __future__ import annotations

from typing import NamedTuple

from elbowroom._diagnose.memory import wording
from elbowroom._diagnose.memory.analysis import Breakdown, Holder

_STYLES = ("c0", "c2", "c1", "c3", "c6", "foreign", "free")  # for each of `wording.parts`


class Part(NamedTuple):
    name: str
    style: str
    bytes: int
    percent: float


class Line(NamedTuple):
    place: str
    bytes: int
    rate: str
    path: str


class Drawing(NamedTuple):
    parts: list[Part]
    lines: list[Line]
    seconds: float  # since the oldest of their blocks was allocated


def draw(found: Breakdown) -> Drawing:
    parts = [*zip(wording.parts(found).items(), _STYLES, strict=True)]
    parts.append((("short by", found.shortfall_bytes or 0), "short"))
    whole_bytes = sum(count for (_, count), _ in parts)
    oldest = max((birth.age_microseconds for each in found.lines for birth in each.births), default=0) + 1
    most_bytes = max((each.bytes for each in found.lines), default=0) + 1
    return Drawing(
        [Part(name, style, n, round(100 * n / whole_bytes, 2)) for (name, n), style in parts if n],
        [
            Line(
                wording.place(each),
                each.bytes,
                wording.rate(each.growth_bytes_per_second) if each.growth_bytes_per_second else "",
                _steps(each, oldest, most_bytes),
            )
            for each in found.lines
        ],
        oldest / 1e6,
    )


def _steps(holder: Holder, oldest: int, most_bytes: int) -> str:
    """Return an SVG path, 100 by 100, of how much of what the line holds had been allocated at each time."""
    path, held_bytes = "M0 100", 0
    for birth in sorted(holder.births, key=lambda each: -each.age_microseconds):
        held_bytes += birth.bytes
        path += f"H{99 - 99 * birth.age_microseconds / oldest:.1f}V{98 - 98 * held_bytes / most_bytes:.1f}"
    return f"{path}H100V100Z"
