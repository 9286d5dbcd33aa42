"""Copies the logs of a job or a batch to stdout, as they are or as they grow."""

from __future__ import annotations

import os
import time
from typing import BinaryIO

from elbowroom._base.errors import UserError
from elbowroom._base.messages import printable, say
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import LogIndex

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 1.0
_CHUNK_BYTES = 1 << 16
_HEADING_CHARACTERS = 200


class _Printer:
    def __init__(self, client: Client, out: BinaryIO) -> None:
        self._places, self._out = client.places, out
        self._offsets: dict[int, int] = {}
        self._latest: int | None = None  # whose output was the last
        self._ends_a_line = True

    def catch_up(self, job: int, heading: str | None) -> bool:
        """Print a job's log up to its present end, and return whether it has one."""
        path = self._places.log(job)
        try:
            log = open(path, "rb")  # noqa: SIM115 - only its opening may be blamed on the log
        except FileNotFoundError:
            return False
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        with log:
            size = os.fstat(log.fileno()).st_size
            offset = self._offsets.get(job, 0)
            log.seek(0 if size < offset else offset)  # somebody has emptied it to make room
            while log.tell() < size and (data := log.read(_CHUNK_BYTES)):
                if heading and job != self._latest:
                    gap = "" if self._latest is None else "\n" if self._ends_a_line else "\n\n"
                    self._out.write(f"{gap}==> {heading} <==\n".encode())
                self._out.write(data)
                self._latest, self._ends_a_line = job, data.endswith(b"\n")
            self._offsets[job] = log.tell()
        self._out.flush()
        return True


def show(client: Client, number: int | None, out: BinaryIO, *, follow: bool) -> None:
    printer, above, has_any = _Printer(client, out), 0, False
    pending: dict[int, str] = {}  # commands, by job
    while True:
        began = time.monotonic()
        reply = client.ask(requests.Logs(job=number, above=above))
        asking_seconds = time.monotonic() - began
        number, live, running = reply["id"], set(reply["live"]), set(reply["running"])
        pending.update(reply["new"])
        above = max(above, *pending, 0)
        for job in [job for job in pending if job in running or job not in live]:
            command = printable(" ".join(pending[job].split()))[:_HEADING_CHARACTERS]
            has_any |= printer.catch_up(job, f"job {job}: {command}" if reply["is_batch"] else None)
            if job not in live:
                del pending[job]
        if reply["has_more"]:
            continue
        if reply["is_over"] or not follow:
            break
        time.sleep(min(max(_PAUSE_SECONDS, 20 * asking_seconds), _LONGEST_PAUSE_SECONDS))
    if not has_any:
        say(f"{reply['title']} {_why_none(reply, has_jobs=above > 0)}.")


def _why_none(reply: LogIndex, *, has_jobs: bool) -> str:
    if not reply["is_over"]:
        return "has not started yet; with -f, this waits for its output"
    if reply["is_batch"] and not has_jobs:
        return "had no jobs, so it has no log"
    if reply["state"] == "finished" or not reply["reason"]:
        return "has no log; it may have been deleted"
    return f"has no log: {reply['reason']}"
