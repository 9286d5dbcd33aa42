"""Faults and notes on the lines of a batch."""

from __future__ import annotations

from typing import NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._base.messages import count, say

_SHOWN_FAULTS = 20


class LineMessage(NamedTuple):
    place: str
    text: str

    def __str__(self) -> str:
        return f"{self.place}: {self.text}"


def grouped(messages: list[LineMessage]) -> list[str]:
    """Return one message for each distinct text. A bad flag or a broken driver affects every line alike."""
    places: dict[str, list[str]] = {}
    for place, text in messages:
        places.setdefault(text, []).append(place)
    return [
        first + f" and {count(len(more), 'more line')}" * bool(more) + f": {text}"
        for text, (first, *more) in places.items()
    ]


def refusal(faults: list[LineMessage], source: str) -> UserError:
    """Return the error that refuses a whole file. If there are several faults, print those first."""
    lines = grouped(faults)
    if len(lines) == 1:
        return UserError(lines[0])
    for line in lines[:_SHOWN_FAULTS]:
        say(line)
    return UserError(f"{len(faults)} lines of {source} cannot run, so nothing was started")
