"""Reads the notes that a job's processes write as they fail, from the shim and its Python helper.

A note is named KIND-N.v1, where N is the pid modulo 64. Its first line has the pid, milliseconds since 1970,
and the numbers of its class below. The texts follow. `first`, `latest` and `sticky` are a process's first
failed call, its latest, and the first that ended its context; each of their texts is one line.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

_NAME = re.compile(r"(first|latest|sticky|signal|exception|exit)-\d+\.v1")
_MOST_BYTES = 256 << 10


class Call(NamedTuple):
    """A driver call that failed."""

    pid: int
    at: float
    code: int
    wanted_bytes: int  # these three are 0 unless it ran out of memory
    own_bytes: int  # explicit allocations
    total_bytes: int
    name: str
    error: str
    library: str
    where: str  # as in "train.py:88"; empty if there is no Python line
    is_sticky: bool  # it ended the context


class Signal(NamedTuple):
    pid: int
    at: float
    number: int
    sender: int  # the pid that sent it; 0 if the process caused it itself
    stacks: str


class Raised(NamedTuple):
    """An exception that nothing caught."""

    pid: int
    at: float
    traceback: str


class Exit(NamedTuple):
    """An exit with an error status, by a process whose last allocation was refused."""

    pid: int
    at: float
    status: int


Fatal = Call | Signal | Raised | Exit


class Notes(NamedTuple):
    """Each list is oldest first."""

    calls: list[Call]
    signals: list[Signal]
    raised: list[Raised]
    exits: list[Exit]

    def fatal(self) -> list[Fatal]:
        """Return the first note of each process that failed for good, oldest first."""
        found: list[Fatal] = [
            *(call for call in self.calls if call.is_sticky),
            *self.signals,
            *self.raised,
            *self.exits,
        ]
        first: dict[int, Fatal] = {}
        for note in sorted(found, key=lambda note: note.at):
            first.setdefault(note.pid, note)
        return list(first.values())


def read(folder: str) -> Notes:
    """Return the notes in a flight record. One that is incomplete is skipped."""
    notes = Notes([], [], [], [])
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if match := _NAME.fullmatch(name):
                with (
                    contextlib.suppress(OSError, ValueError, OverflowError),
                    open(f"{folder}/{name}", "rb") as file,
                ):
                    _add(notes, match[1], file.read(_MOST_BYTES).decode(errors="replace"))
    for kind in notes:
        kind.sort(key=lambda note: note.at)
    return notes


def _add(notes: Notes, kind: str, text: str) -> None:
    head, body = text.split("\n", 1)
    pid, milliseconds, *figures = map(int, head.split())
    at = milliseconds / 1000
    if kind == "exception":
        notes.raised.append(Raised(pid, at, body))
    elif kind == "exit":
        [status] = figures
        notes.exits.append(Exit(pid, at, status))
    elif kind == "signal":
        number, sender, *_ = figures
        notes.signals.append(Signal(pid, at, number, sender, body))
    else:
        code, wanted, own, total, *_ = figures
        name, error, library, where, _rest = body.split("\n", 4)
        notes.calls.append(
            Call(pid, at, code, wanted, own, total, name, error, library, where, kind == "sticky")
        )
