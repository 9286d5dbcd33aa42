"""Reads processes from /proc. It stands in for psutil, which is too slow to import for every supervisor."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

GOVERNOR_MODULE = "elbowroom._governor"
SUPERVISOR_MODULE = "elbowroom._jobs.detached_supervisor"
SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "fish", "tcsh", "csh", "ash")
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK") if os.name == "posix" else 100  # `doctor` imports it on Windows


class Stat(NamedTuple):
    pid: int
    name: str
    state: str  # a letter, as `ps` shows it
    parent: int
    session: int
    cpu_ticks: int  # with those of the children that it has reaped
    threads: int
    start_ticks: int  # since boot

    @property
    def has_ended(self) -> bool:
        """A process whose main thread has exited shows as a zombie while its other threads run."""
        return self.state == "Z" and self.threads <= 1

    @property
    def age_seconds(self) -> float:
        return (now_ticks() - self.start_ticks) / TICKS_PER_SECOND


def now_ticks() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND)


def read(pid: int, name: str) -> str:
    """Return the text of /proc/PID/NAME, or nothing if the process has gone or is closed to us."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def entries(pid: int, folder: str) -> list[int]:
    """Return the numbers in /proc/PID/FOLDER, or none if the process has gone or is closed to us."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/{folder}")]
    except OSError:
        return []


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def open_files(pid: int) -> dict[int, str]:
    """Return what each of a process's descriptors links to, such as `pipe:[7]`."""
    found = {}
    for descriptor in entries(pid, "fd"):
        with contextlib.suppress(OSError):
            found[descriptor] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return found


def stat(pid: int, thread: int | None = None) -> Stat | None:
    head, _, tail = read(pid, f"task/{thread}/stat" if thread else "stat").rpartition(")")
    if not head:
        return None
    state, parent, _, session, *more = tail.split()
    name, cpu_ticks = head.partition("(")[2], sum(map(int, more[7:11]))
    return Stat(pid, name, state, int(parent), int(session), cpu_ticks, int(more[13]), int(more[15]))


def table() -> dict[int, Stat]:
    """Return every process that has not ended, by pid."""
    return {each.pid: each for each in map(stat, pids()) if each and not each.has_ended}


def descendants(
    processes: Mapping[int, Stat], roots: Iterable[int], is_excluded: Callable[[Stat], bool]
) -> list[Stat]:
    """Return what is below `roots`, parents first. An excluded process takes its descendants with it."""
    children = defaultdict(list)
    for each in processes.values():
        children[each.parent].append(each)
    found, parents = [], list(roots)
    while parents:
        included = [each for each in children.pop(parents.pop(), ()) if not is_excluded(each)]
        found += included
        parents += [each.pid for each in included]
    return found


def ancestors(pid: int) -> frozenset[int]:
    found: set[int] = set()
    while (process := stat(pid)) and (pid := process.parent) and pid not in found:
        found.add(pid)
    return frozenset(found)


def variable(pid: int, name: str) -> str | None:
    """Return the value that a process was started with."""
    pairs = (entry.partition("=") for entry in read(pid, "environ").split("\0"))
    return next((value for key, _, value in pairs if key == name), None)


def with_variable(name: str, value: str) -> list[Stat]:
    """Return the processes that were started with this value of an environment variable."""
    return [each for pid in pids() if variable(pid, name) == value and (each := stat(pid))]


def python_module(pid: int) -> str | None:
    """Return NAME for a process that was started as `python -m NAME`."""
    argv = read(pid, "cmdline").split("\0")
    return argv[2] if argv[2:] and argv[1] == "-m" else None


def is_daemon(pid: int) -> bool:
    """Return whether it is a governor, or a supervisor that a governor started.

    A supervisor inherits a governor that it restarts, and its supervisors. They are no part of its job.
    """
    module = python_module(pid)
    # A supervisor's child has the same command line until it becomes the job, but leads no session.
    return module == GOVERNOR_MODULE or (
        module == SUPERVISOR_MODULE and (found := stat(pid)) is not None and found.session == pid
    )


def signal_all(processes: Iterable[Stat], number: int) -> None:
    """Send a signal to each process, unless its pid has since been given to another."""
    for each in processes:
        with contextlib.suppress(OSError):
            if (now := stat(each.pid)) and now.start_ticks == each.start_ticks:
                os.kill(each.pid, number)


def is_stopped(pid: int) -> bool:
    """Return whether a signal has stopped the process."""
    return (found := stat(pid)) is not None and found.state == "T"
