"""Reads the end of a log."""

import os
import re
from typing import NamedTuple

_LONGEST_CUT_BYTES = 4096


class Tail(NamedTuple):
    data: bytes
    start: int  # its offset in the file


def read_tail(path: str, most_bytes: int, end: int | None = None) -> Tail:
    """Return at most that many bytes before `end`, from the start of a line if one is near.

    A line that is cut could begin with part of a secret, which nothing would recognise.
    """
    with open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size if end is None else end
        start = file.seek(max(0, end - most_bytes))
        data = file.read(max(0, end - start))
    cut = re.match(rb"[^\r\n]{0,%d}[\r\n]?" % _LONGEST_CUT_BYTES, data) if start else None
    return Tail(data[cut.end() :], start + cut.end()) if cut else Tail(data, start)
