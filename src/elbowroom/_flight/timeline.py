"""The timeline: what the governor observed of one job.

Each line is a JSON array: a kind, and then the fields of its class below. At 256 KiB the file is halved.
Times are seconds since 1970. A reading is written when it changes, so each holds until the next of its kind.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import typing
from collections.abc import Iterable
from typing import NamedTuple

FILE = "timeline.v1"
_MOST_READ_BYTES = 4 << 20  # many times what is ever written


class Began(NamedTuple):
    at: float
    submitted_at: float  # tells it from a job that had the same id in an earlier, lost store
    boot: str


class Sample(NamedTuple):
    """Who held one GPU's memory."""

    at: float
    uuid: str
    gpu: int  # its number in nvidia-smi
    own_bytes: int  # jobs nested in this one included
    sibling_bytes: int  # Elbowroom's other jobs
    foreign_bytes: int
    total_bytes: int


class Moved(NamedTuple):
    """How much of the job's GPU memory was in host RAM. Before the first of these, none was."""

    at: float
    swapped_bytes: int
    overflow_bytes: int  # mapped, so that the job ran on


class Contexts(NamedTuple):
    """The part of the job's memory on one GPU that it did not allocate: contexts, and the code in them."""

    at: float
    uuid: str
    number: int
    bytes: int
    usable_bytes: int  # of the GPU, without what the driver keeps


class Neighbours(NamedTuple):
    at: float
    gpu: int
    text: str  # the largest of the other holders, in words; empty if there are none


class Change(NamedTuple):
    at: float
    state: str  # running, blocked or parked; queued if it is to be run again
    reason: str | None


class Rescue(NamedTuple):
    at: float
    library: str
    place: str  # as in "train.py:88"; empty if there is no Python line
    bytes: int  # reclaimed; the most, if it stands for several
    times: int = 1


class Health(NamedTuple):
    at: float
    gpu: int
    celsius: int | None
    watts: int | None
    throttling: str  # the reasons, in words; empty if there are none


class Ram(NamedTuple):
    at: float
    own_bytes: int
    available_bytes: int  # on the host, within the cgroup's limit


class OomKills(NamedTuple):
    """The machine's count of OOM kills has risen."""

    at: float
    total: int


class Xid(NamedTuple):
    at: float
    gpu: int
    code: int


class Denial(NamedTuple):
    """The governor let a call fail as out of memory."""

    at: float
    gpu: int
    wanted_bytes: int  # 0 if the call has no size
    own_bytes: int  # with what is swapped or has overflowed
    others_bytes: int
    usable_bytes: int
    why: str | None  # None if it would have failed alone too
    code: str | None = None  # the name of that reason's `Code`; release 0.1.0 wrote none


class Ended(NamedTuple):
    at: float
    boot: str  # differs from `Began.boot` if the machine restarted meanwhile


Entry = (
    Began
    | Sample
    | Contexts
    | Moved
    | Neighbours
    | Change
    | Rescue
    | Health
    | Ram
    | OomKills
    | Xid
    | Denial
    | Ended
)
_KINDS: dict[str, type[Entry]] = {
    "began": Began,
    "sample": Sample,
    "contexts": Contexts,
    "moved": Moved,
    "neighbours": Neighbours,
    "change": Change,
    "rescue": Rescue,
    "health": Health,
    "ram": Ram,
    "oom-kills": OomKills,
    "xid": Xid,
    "denial": Denial,
    "ended": Ended,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_E = typing.TypeVar("_E", bound=Entry)


class Timeline:
    """Each list is in the order of its writing. All are empty for a job that has no record."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = list(entries)
        self.samples, self.changes, self.rescues = self.of(Sample), self.of(Change), self.of(Rescue)
        self.began = next(iter(self.of(Began)), None)
        self.ended = next(reversed(self.of(Ended)), None)

    def of(self, kind: type[_E]) -> list[_E]:
        return [entry for entry in self.entries if isinstance(entry, kind)]


def read(folder: str) -> Timeline:
    """Return the timeline. A line that is incomplete, or of an unknown kind, is skipped."""
    return Timeline(filter(None, map(_decode, _bytes_of(folder).splitlines())))


def read_states(folder: str) -> Timeline:
    """Return only its start, its end and its changes of state, which is far quicker."""
    lines = re.findall(rb'\["(?:began|change|ended)".*', _bytes_of(folder))
    return Timeline(filter(None, map(_decode, lines)))


def _bytes_of(folder: str) -> bytes:
    try:
        with open(f"{folder}/{FILE}", "rb", buffering=0) as file:
            return file.read(min(os.fstat(file.fileno()).st_size, _MOST_READ_BYTES))
    except OSError:
        return b""


def encode(entries: Iterable[Entry]) -> bytes:
    """Return the entries as lines. Each begins with its newline, so a torn one cannot spoil the next."""
    rows = ([_NAMES[type(entry)], round(entry.at, 3), *entry[1:]] for entry in entries)
    return "".join("\n" + json.dumps(row, separators=(",", ":")) for row in rows).encode()


@functools.cache
def _types(name: str) -> list[typing.Any]:
    return list(typing.get_type_hints(_KINDS[name]).values())


def _decode(line: bytes) -> Entry | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        name, *values = json.loads(line.rstrip(b"\0").decode())  # a crash can leave zeros where data was due
        values = values[: len(types := _types(name))]
        if all(map(isinstance, values, types)) and math.isfinite((entry := _KINDS[name](*values)).at):
            return entry
    return None
