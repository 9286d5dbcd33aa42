"""Tells whether this command was given input. Under cron or ssh, stdin is an empty pipe that stays open."""

from __future__ import annotations

import contextlib
import io
import os
import re
import select
import stat
import sys
from collections.abc import Sequence

from elbowroom._base.errors import UserError

_LOG_SECONDS = 2.0  # for the first bytes of a log from a writer that cannot be seen


def has_log() -> bool:
    """Return whether there is text for `explain` to read."""
    if sys.stdin is None or stat.S_ISCHR(os.fstat(0).st_mode):
        return False
    try:
        if sys.platform == "linux" and not (_is_ready(_LOG_SECONDS) or _has_writer() or _is_ready(0)):
            return False
        return not isinstance(sys.stdin.buffer, io.BufferedReader) or bool(sys.stdin.buffer.peek(1))
    except OSError:
        return False


def refuse_input_to_detached(argv: Sequence[str]) -> None:
    """Refuse input that a detached job would never get, since it inherits no open file."""
    if _has_unread_input():
        raise UserError(
            "a detached job cannot read this command's stdin; redirect it inside the job, as in"
            " `bash -c 'COMMAND < FILE'`, or add `< /dev/null` if the job needs none"
        )
    for match in re.finditer(r"/(?:dev|proc/self)/fd/([0-9]+)", " ".join(argv)):
        if int(match[1]) > 2 and os.path.exists(match[0]):
            raise UserError(
                f"a detached job cannot open this command's {match[0]}; name a file, or put the `<(...)`"
                " inside the job, as in `bash -c 'COMMAND <(...)'`"
            )


def _has_unread_input() -> bool:
    import fcntl
    import termios

    try:
        mode = os.fstat(0).st_mode
        if stat.S_ISCHR(mode) or (stat.S_ISREG(mode) and os.lseek(0, 0, os.SEEK_CUR)):
            return False  # a terminal, or the file of a `while read` loop
        # In this order, a writer that ends meanwhile is seen by one or the other.
        return (stat.S_ISFIFO(mode) and _has_writer()) or any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _is_ready(seconds: float) -> bool:
    return bool(select.select([0], [], [], seconds)[0])


def _has_writer() -> bool:
    """Return whether our stdin is the stdout of another command of our pipeline, or of a `< <(...)`."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(os.getppid()).children(recursive=True):
            with contextlib.suppress(OSError):
                if process.pid != os.getpid() and os.path.samefile(
                    f"/proc/{process.pid}/fd/1", "/proc/self/fd/0"
                ):
                    return True
    return False
