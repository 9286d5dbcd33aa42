"""Reads the sizes in an out-of-memory message, in whichever form its library prints them."""

from __future__ import annotations

import re
from typing import NamedTuple

from elbowroom._base.oom_messages import SIZE, parse_bytes, requested_bytes
from elbowroom._diagnose.log.transcript import compact_regex

_REACH, _LONGEST_SIZE = 1500, 12


class OomSizes(NamedTuple):
    """The sizes in one message, in bytes. Whatever it does not give is None."""

    request: int | None = None
    total: int | None = None
    free: int | None = None
    live: int | None = None  # allocated from the pool, and in use
    reserved: int | None = None  # the whole pool
    spare: int | None = None  # reserved, and not in use
    own: int | None = None  # the whole process
    used: int | None = None  # the whole GPU
    cap: int | None = None  # a limit that the program set itself
    processes: tuple[int, ...] = ()  # listed by pid, perhaps with this one among them


# For each figure, the ways in which it is printed.
_FORMS = {
    "total": (
        "; # total capacity",  # PyTorch before 2.1
        "total capaci?ty of #",
        "device limit : #",
        r"gpu memory usage: [\d.]+% \( [\d.]+[a-z]+ / #",  # CUDA.jl
    ),
    "free": ("; # free", "of which # is free", r"free \(according to cuda\) : #"),
    "live": (
        "; # already allocated",
        "allocated memory # is allocated",
        "currently allocated : #",
        "pool usage: #",
    ),
    "reserved": ("; # reserved in total", r"pool usage: [\d.]+[a-z]+ \( # reserved", "allocated so far: #"),
    "spare": ("; # cached", "and # is reserved by pytorch but unallocated"),
    "own": ("this process has #", "this process holds #"),
    "used": (r"gpu memory usage: [\d.]+% \( #",),
    "cap": ("[;.] # allowed", "limit set to: #"),
}
_REGEXES = {
    name: [compact_regex(form.replace("#", SIZE)) for form in forms] for name, forms in _FORMS.items()
}
# With the spaces gone, only "has" parts a pid from its figure.
_PROCESS = compact_regex(rf"process \d+ has {SIZE} memory in use")
_NEXT_MESSAGE = compact_regex("(?:tried|trying) to allocate | memory allocating")
_AT_LIBRARY_FAILURE = compact_regex(f"memory usage: {SIZE} free, {SIZE} total")
_ARENA = compact_regex(r"limit: (\d{1,15}) inuse: (\d{1,15}) maxinuse")
_GRANTED = compact_regex(r"/device:gpu:\d{1,2} with (\d{1,7}mb) memory")
_IN_SMI_TABLE = compact_regex(r"\| (\d{1,7}mib) / (\d{1,7}mib) \|")
_AT_STARTUP = compact_regex(
    rf"totalmemory: {SIZE} freememory: {SIZE}|total memory: {SIZE} free memory: {SIZE}"
)


def read(compact: str, start: int) -> OomSizes:
    """Return the sizes in the message at an offset."""
    text = compact[start : start + _REACH]
    if text.startswith("totalcapacity"):  # its figure may come before it
        text = compact[max(start - _LONGEST_SIZE, 0) : start] + text
    if len(messages := list(_NEXT_MESSAGE.finditer(text))) > 1:
        text = text[: messages[1].start()]
    sizes = {name: _first(patterns, text) for name, patterns in _REGEXES.items()}
    processes = tuple(map(parse_bytes, _PROCESS.findall(text)))
    return OomSizes(request=requested_bytes(text), **sizes, processes=processes)


def at_startup(compact: str, end: int, opening_end: int) -> tuple[int, int] | None:
    """Return the size of the emptiest GPU, and what was free on it before the program allocated.

    TensorFlow prints that. So does a job script that opens with nvidia-smi; a later table may show the
    program's own memory.
    """
    gpus = [tuple(map(parse_bytes, filter(None, sizes))) for sizes in _AT_STARTUP.findall(compact, 0, end)]
    for used, total in _IN_SMI_TABLE.findall(compact, 0, min(end, opening_end)):
        gpus.append((parse_bytes(total), parse_bytes(total) - parse_bytes(used)))
    return max(((total, free) for total, free in gpus), key=lambda gpu: gpu[1], default=None)


def arena(compact: str, start: int) -> tuple[int, int] | None:
    """Return the limit of TensorFlow's pool and its bytes in use, which end a long dump."""
    match = _ARENA.search(compact, start)
    return (int(match[1]), int(match[2])) if match else None


def granted(compact: str, end: int) -> int | None:
    """Return what TensorFlow took at its start, which is nearly all that was free."""
    return max(map(parse_bytes, _GRANTED.findall(compact, 0, end)), default=None)


def at_library_failure(compact: str, start: int) -> tuple[int, int] | None:
    """Return the GPU's size and what was free on it, which XLA prints when cuDNN refuses it a handle."""
    match = _AT_LIBRARY_FAILURE.search(compact, start, start + _REACH)
    return (parse_bytes(match[2]), parse_bytes(match[1])) if match else None


def _first(patterns: list[re.Pattern[str]], text: str) -> int | None:
    matches = [match for pattern in patterns if (match := pattern.search(text))]
    return parse_bytes(min(matches, key=re.Match.start)[1]) if matches else None
