"""A process that asks a question which may hang or crash it. It answers in lines of JSON, as it learns."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from elbowroom._doctor.facts import SILENCE

MARK = "elbowroom-fact:"  # libraries and site hooks print on stdout too
_TAIL_BYTES = 1 << 20


class Throwaway:
    """Starts at once. Its output goes to a file, so that one which is stuck holds no pipe of anybody's."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str], seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._fault: str | None = None
        self._files = contextlib.ExitStack()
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
                # An alarm outlasts `exec`, and ends it even if we have been killed.
                preexec_fn=lambda: signal.alarm(int(seconds) + 5),
            )
        except OSError as error:
            self._fault = f"could not be started ({error.strerror})"

    def answer(self) -> dict[str, Any]:
        """All that it has said, and as `fault`, how it came to stop short."""
        if self._process is None:
            return {"fault": self._fault}
        try:
            status = self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        self._output.seek(max(os.fstat(self._output.fileno()).st_size - _TAIL_BYTES, 0))
        lines = self._output.read(_TAIL_BYTES).decode(errors="replace").splitlines()
        self.close()
        said: dict[str, Any] = {}
        for line in lines:
            with contextlib.suppress(ValueError):
                said |= json.loads(line.partition(MARK)[2])
        if status is None or status == -signal.SIGALRM:
            return said | {"fault": f"{SILENCE} in {self._seconds:.0f} s"}
        if status < 0:
            return said | {"fault": f"crashed ({signal.strsignal(-status)})"}
        if status:
            last = next((line for line in reversed(lines) if line.strip() and MARK not in line), None)
            return said | {"fault": f"failed ({last.strip()[:300] if last else f'exit status {status}'})"}
        return said

    def close(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.returncode = -signal.SIGKILL  # it may be stuck in the kernel: do not wait for it
        self._files.close()
