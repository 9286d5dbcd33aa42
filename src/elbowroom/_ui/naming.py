"""Short forms of a job, a duration and a time of day, for `top` and `report`."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from elbowroom._base.messages import printable
from elbowroom._model.reasons import job_title
from elbowroom._protocol.schema import JobRecord

_INTERPRETER = re.compile(r"^(\S*/)?python[\d.]* +(?=[^-\s])")


def one_line(text: str, most: int = 2000) -> str:
    return printable(" ".join(text[:most].split())) + "…" * (len(text) > most)


def name(job: JobRecord) -> str:
    return one_line(job["label"] or job["name"], 60)


def title(job: JobRecord) -> str:
    return str(job_title(job["id"], None, name(job)))


def short_command(job: JobRecord) -> str:
    """Return the command without its interpreter, whose path is long and the same for every job."""
    return one_line(_INTERPRETER.sub("", job["command"]))


def captions(jobs: Sequence[JobRecord]) -> dict[int, str]:
    """Return each job's label, or else its program and the words that differ from its other jobs'."""
    words = {job["id"]: short_command(job).split() for job in jobs if not job["label"]}
    shared: dict[str, set[str]] = {}
    for job in jobs:
        if job["id"] in words:
            shared.setdefault(job["name"], set(words[job["id"]])).intersection_update(words[job["id"]])

    def distinctive(job: JobRecord) -> Iterator[str]:
        own, common = words.get(job["id"], []), shared.get(job["name"], set())
        for word, following in itertools.zip_longest(own, own[1:]):
            is_its_flag = (
                word.startswith("-") and following and not (following in common or following[0] == "-")
            )
            if is_its_flag or word not in common:
                yield word

    return {job["id"]: " ".join([name(job), *distinctive(job)]) for job in jobs}


def fitted(text: str, width: int) -> str:
    """Shorten the text to `width` cells by cutting its middle: the jobs of a sweep differ at their ends."""
    if cell_len(text) <= width:
        return text
    head = set_cell_size(text, max(0, width - 1) * 2 // 5)
    return f"{head}…{set_cell_size(text[::-1], max(0, width - 1 - cell_len(head)))[::-1]}"


def span(seconds: float) -> str:
    """Return a duration in at most six characters, as long as it is under a hundred days."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def moment(at: float, now: float) -> str:
    then = time.localtime(at)
    is_today = then[:3] == time.localtime(now)[:3]
    return time.strftime("%H:%M" if is_today else "%a %H:%M" if now - at < 6 * 86400 else "%d %b %H:%M", then)
