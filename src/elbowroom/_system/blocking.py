"""Reads from /proc which processes a process is blocked on: through a pipe, or as their parent."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil


class _End(NamedTuple):
    """One end of a pipe or FIFO, or any other open file."""

    target: str  # of its link in /proc/PID/fd
    writes: bool


class Snapshot:
    """Who among `pids` waits for whom. A process that cannot be read waits for nobody."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._pids = set(pids)
        self._ends = functools.cache(_open_files)
        self._sleeps_in = functools.cache(_wait_channel)
        self._parent = functools.cache(_parent)

    def blockers(self, pid: int) -> set[int]:
        """Return the processes that its main thread is asleep for: its children, or a pipe's other end."""
        channel = self._sleeps_in(pid)
        if channel == "do_wait":
            return self.children(pid)
        # By the age of the kernel: pipe_wait, pipe_read and pipe_write, or those two with anon_ in front.
        if "pipe_" not in channel:
            return set()
        ends = self._ends(pid)
        descriptor = _first_argument(pid)
        candidates = [ends[descriptor]] if descriptor in ends else ends.values()
        wrong_way = {True: "read", False: "write"}
        return self._holders_of_other_ends(
            end for end in candidates if wrong_way[end.writes] not in channel and _is_pipe(end.target)
        )

    def children(self, pid: int) -> set[int]:
        return {other for other in self._pids if self._parent(other) == pid}

    def pipe_peers(self, pids: Iterable[int]) -> set[int]:
        """Return the processes at the other ends of these processes' pipes, whether or not anyone is blocked.

        A pipe of which they hold both ends, such as make's jobserver, leads nowhere.
        """
        ends = {end for pid in pids for end in self._ends(pid).values() if end.target.startswith("pipe:")}
        return self._holders_of_other_ends(end for end in ends if (end.target, not end.writes) not in ends)

    def is_opening_fifo(self, pid: int) -> bool:
        """Return whether it is asleep until some process opens the other end of a FIFO."""
        return self._sleeps_in(pid) in ("wait_for_partner", "fifo_open")

    def _holders_of_other_ends(self, ends: Iterable[_End]) -> set[int]:
        wanted = {_End(end.target, not end.writes) for end in ends}
        return {pid for pid in self._pids if wanted and not wanted.isdisjoint(self._ends(pid).values())}


def in_sessions_of(pids: Iterable[int]) -> set[int]:
    """Return every process that shares a session with one of these, as the parts of a pipeline do."""
    sessions = {pid: _session(pid) for pid in psutil.pids()}
    wanted = {sessions.get(pid) for pid in pids} - {None}
    return {pid for pid, session in sessions.items() if session in wanted}


def is_fifo(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _is_pipe(target: str) -> bool:
    return target.startswith("pipe:") or (target.startswith("/") and is_fifo(target))


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _parent(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None


def _wait_channel(pid: int) -> str:
    """Return the kernel function in which it sleeps, without a compiler's suffix such as `.isra.0`."""
    try:
        return Path(f"/proc/{pid}/wchan").read_text().partition(".")[0]
    except OSError:
        return ""


def _first_argument(pid: int) -> int:
    """Return the first argument of the system call that it is in, or -1 where Yama forbids reading that."""
    try:
        return int(Path(f"/proc/{pid}/syscall").read_text().split()[1], 16)
    except (OSError, IndexError, ValueError):
        return -1


def _open_files(pid: int) -> dict[int, _End]:
    """Return its files that are open in one direction only, by descriptor. No file system is touched."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                link = f"/proc/{pid}/fd/{name}"
                access = os.lstat(link).st_mode & (stat.S_IRUSR | stat.S_IWUSR)
                if access in (stat.S_IRUSR, stat.S_IWUSR):
                    found[int(name)] = _End(os.readlink(link), access == stat.S_IWUSR)
    return found
