"""All of `top`'s I/O: the governor's overview, the verbs behind its keys, and the end of a log."""

from __future__ import annotations

import asyncio
import os
import re
import subprocess
import sys

from elbowroom._base.errors import UserError
from elbowroom._base.messages import printable
from elbowroom._diagnose.job.display import gist
from elbowroom._flight import secrets
from elbowroom._platform.tails import read_tail
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import Overview, OverviewJob

LOG_BYTES = 64 << 10
_ANSWER_SECONDS = 10.0
_ESCAPES = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
# Unlike `-m elbowroom`, this imports nothing from the user's directory.
_ELBOWROOM = "import sys; sys.path[:] = filter(None, sys.path); from elbowroom._cli import main; main()"


class Feed:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.is_simulated = bool(client.settings.simulated_gpus)
        self._last_words: dict[int, str] = {}
        self._jobs: dict[int, OverviewJob] = {}

    def overview(self) -> Overview:
        reply = (
            self._ask_again()
            if self._client.socket or self._client.closing
            else self._client.ask(requests.Overview(measure=True))
        )
        self._jobs = {job["id"]: job for job in reply["jobs"]}
        known, self._last_words = self._last_words, {}
        for job in reply["jobs"]:
            if job["state"] == "failed":
                number = job["id"]
                words = known[number] if number in known else self._read_last_words(number)
                job["last_words"] = self._last_words[number] = words
        return reply

    def _ask_again(self) -> Overview:
        """Ask again, restarting a governor that crashed but not one that `shutdown` stopped."""
        client = self._client
        client.closing = True
        try:
            return client.ask(requests.Overview(measure=True), timeout=_ANSWER_SECONDS)
        except UserError:
            if client.socket or not os.path.exists(client.places.socket):
                raise
        client.closing = False
        return client.ask(requests.Overview(measure=True), timeout=_ANSWER_SECONDS)

    async def verb(self, *words: str, width: int) -> str:
        """Run an `elbowroom` command, and return its output. It finishes even if `top` exits first."""
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _ELBOWROOM, *words),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**self._client.environ, "COLUMNS": str(width), "PYTHONIOENCODING": "utf-8"},
                start_new_session=True,
            )
        except OSError as error:
            return f"cannot run `elbowroom {words[0]}`: {error.strerror}"
        output, _ = await process.communicate()
        return printable(output.decode(errors="replace").removeprefix("elbowroom: ").rstrip())

    def log(self, job: int) -> str | None:
        """Return the end of the job's log, or None if it has none."""
        return (text := self._tail(job)) and self._hide(job, text)

    def _tail(self, job: int) -> str | None:
        try:
            data, start = read_tail(self._client.places.log(job), LOG_BYTES)
        except OSError:
            return None
        return f"[`elbowroom logs {job}` has what comes before this]\n" * bool(start) + as_displayed(data)

    def _hide(self, job: int, text: str) -> str:
        return secrets.of_job(self._client.places, self._jobs.get(job, {"id": job})).hide(text)

    def _read_last_words(self, job: int) -> str:
        """Return the diagnosis with which a failed job's log ends, or else its last line."""
        log = self._tail(job) or ""
        last_line = log.rpartition("\n")[2]
        return ". ".join(gist(self._client.places.flight(job), log)) or (
            last_line and f"last output: {self._hide(job, last_line)}"
        )


def as_displayed(output: bytes) -> str:
    """Return the output without colours, and with only the last state of each progress bar."""
    lines = _ESCAPES.sub("", output.decode(errors="replace")).rstrip().split("\n")
    return printable("\n".join(line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines))
