"""The colours of states and jobs, on a dark screen and on a light one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Palette(NamedTuple):
    jobs: tuple[str, ...]
    states: Mapping[str, str]
    faint: str
    foreign: str
    free: str
    chosen: str


DARK = Palette(
    jobs=("#5aa9f0", "#4fc9a4", "#f0a868", "#b79cf5", "#f08fb4", "#b5cf62", "#62cfe0", "#d9b99b"),
    states={
        "running": "#5fd787",
        "blocked": "#ffc94d",
        "parked": "#c9a2ff",
        "queued": "#7cc4ff",
        "failed": "#ff7b72",
        "lost": "#ff7b72",
    },
    faint="#969ea8",
    foreign="#8b929b",
    free="#4a5058",
    chosen="#27374d",
)
LIGHT = Palette(
    jobs=("#1f66b8", "#0c7a5c", "#b05a0c", "#7048c4", "#b83270", "#5c7410", "#0b7285", "#85603f"),
    states={
        "running": "#116b30",
        "blocked": "#8a5a00",
        "parked": "#6f3cc9",
        "queued": "#0a5cb8",
        "failed": "#c0202c",
        "lost": "#c0202c",
    },
    faint="#555d66",
    foreign="#666e77",
    free="#a9afb6",
    chosen="#c2d5ee",
)


def assign(before: Mapping[int, int], numbers: Iterable[int]) -> dict[int, int]:
    """Return each job's slot among the colours. A job keeps its slot, and a new one takes the first free."""
    numbers = list(numbers)
    kept = {number: before[number] for number in numbers if number in before}
    taken = set(kept.values())
    free = (slot for slot in itertools.count() if slot not in taken)
    return {number: kept[number] if number in kept else next(free) for number in numbers}


def colours(palette: Palette, slots: Mapping[int, int]) -> dict[int, str]:
    return {number: palette.jobs[slot % len(palette.jobs)] for number, slot in slots.items()}
