"""Runs a probe in a process of its own, since it may hang or crash. It reports in lines of JSON."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from elbowroom._platform import mps, procfs

MARK = "elbowroom-fact:"  # libraries and site hooks print on stdout too
_TAIL_BYTES = 1 << 20
_IS_POSIX = os.name == "posix"


class ProbeProcess:
    """A running probe. Its output goes to a file, so that it holds no pipe open if it gets stuck."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str], seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._fault: str | None = None
        self._files = contextlib.ExitStack()
        self._under_mps = sys.platform == "linux" and mps.has_daemon(environ)
        self._spared: int | None = None  # its pid, if it could not be killed safely
        # An alarm outlasts `exec`, and ends it even if we have been killed. No MPS client may die so.
        has_alarm = _IS_POSIX and not self._under_mps
        try:
            self._output = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                cwd="/",
                env=environ,
                start_new_session=True,
                preexec_fn=(lambda: signal.alarm(int(seconds) + 5)) if has_alarm else None,
            )
        except OSError as error:
            self._fault = f"could not be started ({error.strerror})"

    def answer(self) -> dict[str, Any]:
        """Wait for it, and return the facts that it has reported, with a `fault` if it did not finish."""
        if self._process is None:
            return {"fault": self._fault}
        try:
            status = self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        self._output.seek(max(os.fstat(self._output.fileno()).st_size - _TAIL_BYTES, 0))
        lines = self._output.read(_TAIL_BYTES).decode(errors="replace").splitlines()
        self.close()
        reported: dict[str, Any] = {}
        for line in lines:
            with contextlib.suppress(ValueError):
                reported |= json.loads(line.partition(MARK)[2])
        if status is None or (_IS_POSIX and status == -signal.SIGALRM):
            fault = f"gave no answer in {self._seconds:.0f} s"
            if self._spared:
                fault += f" (pid {self._spared} is left running, since MPS did not end its context)"
            return reported | {"fault": fault, "timed_out": True}
        if status < 0:
            return reported | {"fault": f"crashed ({signal.strsignal(-status)})"}
        if status:
            last = next((line for line in reversed(lines) if line.strip() and MARK not in line), None)
            return reported | {"fault": f"failed ({last.strip()[:300] if last else f'exit status {status}'})"}
        return reported

    def close(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(OSError):
                if self._under_mps and not mps.release(_session(self._process.pid)):
                    self._spared = self._process.pid
                elif _IS_POSIX:
                    os.killpg(self._process.pid, signal.SIGKILL)
                else:
                    self._process.kill()
            self._process.returncode = -1  # it may be stuck in the kernel: do not wait for it
        self._files.close()


def _session(leader: int) -> list[int]:
    return [each.pid for each in procfs.table().values() if each.session == leader]
