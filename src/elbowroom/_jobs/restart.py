"""What a supervisor does between two attempts at a job, when it has no process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import stat
from collections.abc import Sequence

from elbowroom._base.errors import REFUSED, UserError
from elbowroom._base.messages import say
from elbowroom._jobs import signals
from elbowroom._jobs.outcome import TERMINATED, ForcedEnd, cancelled_by
from elbowroom._jobs.signals import SignalQueue
from elbowroom._model.reasons import from_text
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.notifications import SHUT_DOWN, Closing, Notice, Over, Start, StateChanged


def interrupted(number: int) -> ForcedEnd:
    """Return the end of a job that a signal cancelled, with that signal's status and not the job's."""
    return ForcedEnd("cancelled", cancelled_by(number), 128 + number)


class Inputs:
    """A job's stdin, and the `<(...)` in its command. No later attempt may take their rest for the whole."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._offsets: dict[int, int] = {}  # of the files
        self._pipes: list[int] = []
        named = map(int, re.findall(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", " ".join(argv)))
        for descriptor in {0, *named} - {1, 2}:
            with contextlib.suppress(OSError):
                mode, is_readable = os.fstat(descriptor).st_mode, _is_readable(descriptor)
                if is_readable and stat.S_ISREG(mode):
                    self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
                elif is_readable and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
                    self._pipes.append(descriptor)

    def rewind(self) -> bool:
        """Rewind the files, and make each read of a pipe fail. Return whether there was a pipe."""
        for descriptor, offset in self._offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)
        for descriptor in self._pipes:
            with socket.socket(socket.AF_UNIX) as unconnected:  # which cannot be opened by name either
                os.dup2(unconnected.fileno(), descriptor)
        return bool(self._pipes)


def _is_readable(descriptor: int) -> bool:
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    return access != os.O_WRONLY and os.get_inheritable(descriptor)


def await_next_turn(
    client: Client, signal_queue: SignalQueue, job: int, *, attached: bool, alone: bool
) -> ForcedEnd | None:
    """Queue the job again. Return None once it may start, or else why it never will."""
    try:
        client.ask(requests.Requeue(job=job, alone=alone))
    except UserError as error:
        return ForcedEnd("cancelled", from_text(f"it could not be queued again: {error}"), REFUSED)
    is_queued = False  # a "start" from before that is a new governor's greeting
    while True:
        client.wait(None, signal_queue.descriptor)
        for number in signal_queue.take():
            if number in signals.ENDINGS - signal_queue.ignored:
                return interrupted(number)
            if attached and number in signals.STOPS:
                signals.stop_like(number)
        news = client.news()
        for position, message in enumerate(news):
            match message:
                case StateChanged(state="queued"):
                    is_queued = True
                case Notice(reason=reason):
                    say(str(reason))
                case Over(result=result):
                    return ForcedEnd(
                        "cancelled", result["reason"] or SHUT_DOWN, result["exit_code"] or TERMINATED
                    )
                case Closing():
                    return ForcedEnd("cancelled", SHUT_DOWN, TERMINATED)
                case Start() if is_queued:
                    client.put_back(news[position + 1 :])
                    return None
