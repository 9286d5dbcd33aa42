"""Faults and notes on the lines of a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._base.messages import count

_SHOWN_FAULTS = 20


class Remark(NamedTuple):
    place: str
    text: str


def grouped(remarks: list[Remark]) -> list[str]:
    """Return one message for each distinct text. A bad flag or a broken driver affects every line alike."""
    places: dict[str, list[str]] = {}
    for place, text in remarks:
        places.setdefault(text, []).append(place)
    return [
        first + f" and {count(len(more), 'more line')}" * bool(more) + f": {text}"
        for text, (first, *more) in places.items()
    ]


def refusal(faults: list[Remark], source: str, say: Callable[[str], None]) -> UserError:
    """Return the error that refuses a whole file. If there are several faults, print those first."""
    lines = grouped(faults)
    if len(lines) == 1:
        return UserError(lines[0])
    for line in lines[:_SHOWN_FAULTS]:
        say(line)
    return UserError(f"{len(faults)} lines of {source} cannot run, so nothing was started")
