"""Lets a later command hide a job's secrets, although an attached job's environment is not stored.

`secrets.v1` is a JSON array of checksums, each with the fields of `Digest`.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from elbowroom._base.secrets import Digest, Secrets
from elbowroom._flight import exit_record
from elbowroom._platform.paths import Places
from elbowroom._platform.tails import read_tail

FILE = "secrets.v1"
_MOST_SEARCHED_BYTES = 1 << 20


def write_digests(folder: str, environ: Mapping[str, str]) -> None:
    """Store a digest of each secret variable of a job that is about to write a log."""
    _write(folder, [Digest.of(*each) for each in Secrets.of(environ).values.items()])


def trim_digests(folder: str, log: str) -> None:
    """Remove the digests of what the job never wrote, since a weak password can be guessed from one."""
    with contextlib.suppress(OSError):
        if (digests := _read(folder)) and not (tail := read_tail(log, _MOST_SEARCHED_BYTES)).start:
            text = tail.data.decode(errors="replace")
            _write(folder, [each for each in digests if each.find(text)])


def _write(folder: str, digests: Sequence[Digest]) -> None:
    path = f"{folder}/{FILE}"
    with contextlib.suppress(OSError):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(digests, file)
        os.replace(f"{path}.new", path)


def _read(folder: str) -> list[Digest] | None:
    """Return None if the file is missing or damaged."""
    try:
        with open(f"{folder}/{FILE}", "rb", buffering=0) as file:
            return [Digest(str(a), str(b), int(c), str(d), str(e)) for a, b, c, d, e, *_ in json.load(file)]
    except (OSError, ValueError, TypeError):
        return None


def of_submission(places: Places, command: str, ticket: str | None) -> Secrets:
    """Return the secrets of a command, of its stored environment if it has one, and of this process's."""
    written = Secrets.of({}, command).values if command else {}
    return Secrets({**written, **_in_environments(places, ticket)})


@functools.lru_cache(maxsize=16)  # the jobs of a batch share their ticket
def _in_environments(places: Places, ticket: str | None) -> dict[str, str]:
    stored = {}
    if ticket:
        with (
            contextlib.suppress(OSError, ValueError, LookupError, TypeError),
            open(places.ticket(ticket)) as file,
        ):
            stored = dict(json.load(file)["environ"])
    return {**Secrets.of(os.environ).values, **Secrets.of(stored).values}


def of_job(places: Places, job: Mapping[str, Any]) -> Secrets:
    """Return all that can be known of the secrets in a job's output. `job` is as a governor lists it."""
    folder = places.flight(job["id"])
    known = of_submission(places, job.get("true_command") or "", job.get("ticket"))
    if (digests := _read(folder)) is not None:
        return known._replace(digests=tuple(digests))
    return Secrets({**dict(_hidden_in_tail(folder, places.log(job["id"]))), **known.values})


def _hidden_in_tail(folder: str, log: str) -> Iterator[tuple[str, str]]:
    """Yield each piece of the log that the flight record's copy has replaced, with its replacement."""
    try:
        copy = read_tail(f"{folder}/{exit_record.LOG_TAIL}", _MOST_SEARCHED_BYTES)
        original = read_tail(log, 4 * exit_record.LOG_TAIL_BYTES, exit_record.read(folder).log_bytes)
    except OSError:
        return
    lines = (reversed(each.data.decode(errors="replace").splitlines()) for each in (original, copy))
    for written, kept in zip(*lines, strict=False):
        if written != kept:
            same = _shared_start(written, kept)
            if not kept.startswith("$", same):  # a value of several lines has put the two out of step
                return
            end = _shared_start(written[same:][::-1], kept[same + 1 :][::-1])
            if len(value := written[same : len(written) - end]) > 3:
                yield value, kept[same : len(kept) - end]


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - these are not paths
