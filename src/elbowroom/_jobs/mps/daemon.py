"""The private MPS daemon of one GPU. The first job that wants it starts it, and its keeper ends it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

from elbowroom._jobs import tree
from elbowroom._jobs.mps import keeper
from elbowroom._platform import mps, native, procfs

_START_SECONDS = 20.0
_HANDOVER_SECONDS = 0.05  # in which a waiting keeper takes its lock


class PrivateDaemon:
    """One supervisor's hold on the daemon. Making one raises OSError if MPS does not start."""

    def __init__(self, runtime: str, gpu: str, environ: Mapping[str, str]) -> None:
        self._environ = native.without_shim(environ) | {"CUDA_VISIBLE_DEVICES": gpu}
        self._users, self._log_bytes = -1, 0
        link = f"{runtime}/mps-{gpu}"
        with open(f"{link}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):
                self._enter(os.readlink(link))
                if self._await_server() and not self.has_faulted():
                    self._keep()
                    return
            self._unlock()  # one that has had a fault is left to its clients and its keeper
            try:
                self._start(tempfile.mkdtemp(prefix="mps-", dir=runtime))
            except OSError:
                self.leave()
                raise
            with contextlib.suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(self.folder, link)

    def _enter(self, folder: str) -> None:
        self.folder = folder
        self._environ |= {mps.PIPE_VARIABLE: folder, mps.LOG_VARIABLE: folder}
        self.control = mps.Daemon(self._environ)
        self._users = os.open(f"{folder}/{keeper.USERS}", os.O_RDONLY | os.O_CREAT, 0o600)
        fcntl.flock(self._users, fcntl.LOCK_SH)
        self._log_bytes = 0

    def _start(self, folder: str) -> None:
        self._enter(folder)
        self._keep()  # first, so that no daemon is ever without one
        if not self.control.start():
            raise OSError(f"{mps.CONTROL} does not start")
        self.control.ask(f"start_server -uid {os.geteuid()}")
        if not self._await_server():
            raise OSError("the MPS server does not start, perhaps because another user has one")

    def _keep(self) -> None:
        """Start a keeper, unless the daemon has one."""
        tree.adopt_orphans(False)
        with open(f"{self.folder}/keeper", "w") as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if subprocess.call(
                [sys.executable, "-m", keeper.__name__],
                stdin=lock,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=self._environ,
                cwd="/",
                start_new_session=True,
            ):
                raise OSError("the process that would end its daemon does not start")

    def _await_server(self) -> bool:
        deadline = time.monotonic() + _START_SECONDS
        while (servers := self.control.servers()) and time.monotonic() < deadline:
            self._server = servers[0]
            if (status := self.control.status(self._server)) != "INITIALIZING":
                return status == "ACTIVE"
            time.sleep(0.05)
        return False

    def has_faulted(self) -> bool:
        """Return whether the server has died, or has logged a fatal fault. Its status soon forgets one."""
        with contextlib.suppress(OSError), open(f"{self.folder}/server.log", "rb") as log:
            log.seek(self._log_bytes)
            if b"fatal gpu" in (news := log.read()).lower():
                return True
            self._log_bytes += news.rfind(b"\n") + 1
        server = procfs.stat(self._server)
        return server is None or server.has_ended

    def leave(self) -> None:
        """Let go of the daemon. If no other job uses it, wait until it has ended."""
        if self._users >= 0:
            fcntl.flock(self._users, fcntl.LOCK_UN)
            time.sleep(_HANDOVER_SECONDS)
            fcntl.flock(self._users, fcntl.LOCK_SH)
        self._unlock()

    def _unlock(self) -> None:
        if self._users >= 0:
            os.close(self._users)
        self._users = -1
