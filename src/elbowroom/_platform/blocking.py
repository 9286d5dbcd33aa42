"""Reads from /proc which processes a process is blocked on: through a pipe, or as their parent."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from elbowroom._platform import procfs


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

    def blockers(self, pid: int) -> set[int]:
        """Return the processes that its main thread is asleep for: its children, or a pipe's other end."""
        channel = self._sleeps_in(pid)
        if channel == "do_wait":
            return self.children(pid)
        # By the age of the kernel: pipe_wait, pipe_read and pipe_write, or those two with anon_ in front.
        if "pipe_" not in channel:
            return set()
        return self._holders_of_other_ends(self._pipe_blocked_on(pid, channel))

    def _pipe_blocked_on(self, pid: int, channel: str) -> set[_End]:
        """Return the end that it is asleep on or, where the kernel does not say which, the candidates."""
        ends = self._ends(pid)
        if (descriptor := _first_argument(pid)) in ends:
            return {ends[descriptor]} & _one_way(ends.values())
        pipes = {end for end in ends.values() if _is_pipe(end.target)}
        written = {end for end in pipes if end.writes and "read" not in channel}
        read = {end for end in pipes if not end.writes and "write" not in channel}
        # Programs often wait long to read from their own helpers, but seldom to write to them.
        return (written | (read if len(read) == 1 else set())) & _one_way(pipes)

    def children(self, pid: int) -> set[int]:
        return self._children.get(pid, set())

    @functools.cached_property
    def _children(self) -> dict[int, set[int]]:
        found: dict[int, set[int]] = {}
        for process in filter(None, map(procfs.stat, self._pids)):
            found.setdefault(process.parent, set()).add(process.pid)
        return found

    def pipe_peers(self, pids: Iterable[int]) -> set[int]:
        """Return the processes at the other ends of these processes' pipes, whether or not any is blocked."""
        ends = (end for pid in pids for end in self._ends(pid).values() if end.target.startswith("pipe:"))
        return self._holders_of_other_ends(_one_way(ends))

    def is_opening_fifo(self, pid: int) -> bool:
        """Return whether it is asleep until some process opens the other end of a FIFO."""
        return self._sleeps_in(pid) in ("wait_for_partner", "fifo_open")

    def _holders_of_other_ends(self, ends: Iterable[_End]) -> set[int]:
        wanted = {_End(end.target, not end.writes) for end in ends}
        return {pid for pid in self._pids if wanted and not wanted.isdisjoint(self._ends(pid).values())}


def in_sessions_of(pids: Iterable[int]) -> set[int]:
    """Return every process that shares a session with one of these, as the parts of a pipeline do."""
    sessions = {pid: _session(pid) for pid in procfs.pids()}
    wanted = {sessions.get(pid) for pid in pids} - {None}
    return {pid for pid, session in sessions.items() if session in wanted}


def is_fifo(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _one_way(ends: Iterable[_End]) -> set[_End]:
    """Leave out the pipes of which both ends are there: a work queue or make's jobserver has no one peer."""
    ends = set(ends)
    return {end for end in ends if (end.target, not end.writes) not in ends}


def _is_pipe(target: str) -> bool:
    return target.startswith("pipe:") or (target.startswith("/") and is_fifo(target))


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _wait_channel(pid: int) -> str:
    """Return the kernel function in which it sleeps, without a compiler's suffix such as `.isra.0`."""
    return procfs.read(pid, "wchan").partition(".")[0]


def _first_argument(pid: int) -> int:
    """Return the first argument of the system call that it is in, or -1 where Yama forbids reading that."""
    words = procfs.read(pid, "syscall").split()
    return int(words[1], 16) if words[1:] else -1


def _open_files(pid: int) -> dict[int, _End]:
    """Return its files that are open in one direction only, by descriptor. No file system is touched."""
    found = {}
    for descriptor, target in procfs.open_files(pid).items():
        with contextlib.suppress(OSError):
            access = os.lstat(f"/proc/{pid}/fd/{descriptor}").st_mode & (stat.S_IRUSR | stat.S_IWUSR)
            if access in (stat.S_IRUSR, stat.S_IWUSR):
                found[descriptor] = _End(target, access == stat.S_IWUSR)
    return found
