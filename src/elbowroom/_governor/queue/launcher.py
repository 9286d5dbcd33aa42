"""Starts the supervisors of detached jobs, and the watchdog that runs while those jobs are queued.

A supervisor asks before it begins. Only one is allowed to, and only once the start is on the disk, so
whatever goes wrong before then leaves the job queued, and no job runs twice.
"""

from __future__ import annotations

import subprocess
import sys
import time

from elbowroom._governor.connection import Connection
from elbowroom._platform import procfs
from elbowroom._protocol.governor_config import GovernorConfig
from elbowroom._protocol.notifications import Closing

_LONGEST_BACKOFF_SECONDS = 60.0
_WATCHDOG_SECONDS = 5.0  # between tries to start one


class Launcher:
    def __init__(self, config: GovernorConfig) -> None:
        self._config = config
        self._children: list[subprocess.Popen[bytes]] = []
        self._starting: dict[int, subprocess.Popen[bytes] | None] = {}  # supervisors that have yet to report
        self._backoff_seconds = self._retry_at = self._watchdog_due = 0.0
        self.holdup: str | None = None  # why no detached job can start
        self.watchdog: Connection | None = None
        self._watchdog_starting: subprocess.Popen[bytes] | None = None

    def _spawn(self, *arguments: str) -> subprocess.Popen[bytes] | None:
        command = [sys.executable, "-m", procfs.SUPERVISOR_MODULE, self._config.encode(), *arguments]
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        except OSError:
            return None
        self._children.append(child)
        return child

    def launch(self, job: int) -> None:
        self._starting[job] = self._spawn(str(job))

    def expects(self, job: int, pid: int) -> bool:
        supervisor = self._starting.get(job)
        return supervisor is not None and supervisor.pid == pid

    def has_begun(self, job: int) -> None:
        del self._starting[job]
        self.holdup, self._backoff_seconds = None, 0.0

    def abort(self, job: int) -> None:
        """Kill the job's supervisor if it has not reported yet. Until then it runs nothing."""
        if supervisor := self._starting.pop(job, None):
            supervisor.kill()

    def reap(self) -> list[int]:
        """Return the jobs whose supervisors ended before they reported."""
        self._children = [child for child in self._children if child.poll() is None]
        return [
            job
            for job, supervisor in self._starting.items()
            if supervisor is None or supervisor.returncode is not None
        ]

    @property
    def is_backing_off(self) -> bool:
        return time.monotonic() < self._retry_at

    def back_off(self, holdup: str) -> None:
        """Start no detached job for a while, since whatever kept one from starting would fail them all."""
        self.holdup = holdup
        if not self.is_backing_off:
            self._backoff_seconds = min(2 * self._backoff_seconds or 0.25, _LONGEST_BACKOFF_SECONDS)
            self._retry_at = time.monotonic() + self._backoff_seconds

    def set_watchdog(self, *, is_needed: bool) -> None:
        if self.watchdog and not is_needed:
            self.watchdog.notify(Closing())
            self.watchdog = None
        elif is_needed and not self.watchdog and time.monotonic() >= self._watchdog_due:
            self._watchdog_due = time.monotonic() + _WATCHDOG_SECONDS
            if self._watchdog_starting not in self._children:
                self._watchdog_starting = self._spawn()

    def register_watchdog(self, client: Connection) -> None:
        if self.watchdog:
            client.notify(Closing())
        else:
            self.watchdog, self._watchdog_starting, self._watchdog_due = client, None, 0.0
