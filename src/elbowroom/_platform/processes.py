"""Naming a process for good, and finding what a job has left running."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from elbowroom._platform import procfs
from elbowroom._platform.native import JOB_VARIABLE


@functools.cache
def _boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def is_stopped(name: str) -> bool:
    """Of the process with that identity."""
    pid = pid_of(name)
    return pid is not None and (found := procfs.stat(pid)) is not None and found.state == "T"


def stderr_of(pid: int) -> tuple[int, int] | None:
    """Which file it is."""
    try:
        found = os.stat(f"/proc/{pid}/fd/2")
    except OSError:
        return None
    return found.st_dev, found.st_ino


def identity(pid: int) -> str | None:
    """A name that no other process will have, even after a reboot. None once it has ended.

    Not psutil's creation time, which moves when the wall clock is set.
    """
    found = procfs.stat(pid)
    return None if not found or found.state == "Z" else f"{pid}:{found.start_ticks}:{_boot()}"


def pid_of(name: str) -> int | None:
    """The pid of the process with that identity, if it still lives."""
    pid = int(name.partition(":")[0] or 0)
    return pid if identity(pid) == name else None


def is_of_this_boot(name: str) -> bool:
    return name.endswith(f":{_boot()}")


def send_signal(name: str, number: int) -> None:
    """To the process with that identity, and not to a later one with its pid."""
    if pid := pid_of(name):
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def is_governor(process: psutil.Process) -> bool:
    return procfs.python_module(process.pid) == procfs.GOVERNOR_MODULE


def is_daemon(process: psutil.Process) -> bool:
    return procfs.is_daemon(process.pid)


def marked(value: str) -> list[psutil.Process]:
    """The processes that inherited this value of the job variable."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).environ().get(JOB_VARIABLE) == value:
                found.append(process)
    return found


def signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
