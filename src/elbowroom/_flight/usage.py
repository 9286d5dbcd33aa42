"""Reads the notes of what fills a process's GPU memory, which native/shim/record/usage.c writes.

`memory-N.v1` is from its latest shortage, and `usage-N.v1` from when it was last asked. After a line with the
pid and the time, each has a JSON object for each GPU, and then `end`.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Literal, NamedTuple

import msgspec

_MOST_BYTES = 4 << 20


class Birth(NamedTuple):
    """When a part of what a line holds was allocated."""

    bytes: int
    since_bytes: (
        int  # how much the process has allocated since. Unlike time, that stands still while it waits
    )
    age_microseconds: int


class Line(msgspec.Struct, frozen=True):
    """The live allocations that one line of Python has made. Small ones are estimated from a sample."""

    file: str  # empty for those that no line made
    function: str
    line: int
    cell: int  # of a notebook, or 0
    births: list[Birth]  # oldest first
    blocks: int
    visits: int  # how many runs of the line they come from, apart from those that recorded a graph
    passes: int  # how many of autograd's backward passes the others come from
    graph_bytes: int  # recorded for a backward pass that has not yet ended

    @property
    def bytes(self) -> int:
        return sum(birth.bytes for birth in self.births)


class Usage(msgspec.Struct, frozen=True):
    """One process's allocations on one GPU."""

    uuid: str  # in hexadecimal
    bytes: int  # all that it has from the driver, wherever that is
    swapped_bytes: int = 0
    overflow_bytes: int = 0
    overflow_limit_bytes: int = 0
    pools: dict[str, tuple[int, int] | None] = {}  # live and reserved bytes; None if it does not tell
    reported_torch: tuple[int, int] = (0, 0)  # the same, for when PyTorch could not be asked
    growing_bytes: int = 0  # what an expandable segment had got of the request that failed
    latest_pool: str = ""  # the last to allocate
    traced_bytes: int = 0
    usual_bytes: int = 0  # the highest `traced_bytes` below which it has worked for a while
    since_peak_bytes: int = 0  # how much it has allocated since `traced_bytes` last reached a new height
    lines: list[Line] = []  # the largest first
    threads_bytes: list[int] = []  # what each living thread has allocated and not freed, the largest first
    own_and_main_bytes: tuple[int, int] | None = None  # of those: the failing one's, and else the main one's
    callers: list[str] = []  # the user's functions on the failing thread's stack, innermost first


class Note(NamedTuple):
    pid: int
    at: float
    gpus: list[Usage]
    is_evaluating: bool = False  # the exception that ended it passed only models in evaluation mode


def read(folder: str, kind: Literal["memory", "usage"]) -> list[Note]:
    """Return the notes of refused allocations, or those that were asked for. A torn one is skipped."""
    found = []
    with contextlib.suppress(OSError):
        for name in filter(re.compile(rf"{kind}-\d+\.v1").fullmatch, os.listdir(folder)):
            with (
                contextlib.suppress(OSError, ValueError, OverflowError, msgspec.MsgspecError),
                open(f"{folder}/{name}", "rb") as file,
            ):
                head, *lines = file.read(_MOST_BYTES).splitlines()
                pid, milliseconds, *_ = map(int, head.split())
                gpus = [msgspec.json.decode(line, type=Usage) for line in lines[: lines.index(b"end")]]
                found.append(Note(pid, milliseconds / 1000, gpus, b"eval" in lines))
    return sorted(found, key=lambda note: note.at)
