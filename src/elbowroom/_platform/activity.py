"""Reads from /proc what a process is doing: running, sleeping on a timer, or waiting for input."""

from __future__ import annotations

import os
import re
from enum import Enum, auto
from typing import NamedTuple

from elbowroom._platform import procfs
from elbowroom._platform.procfs import Stat

# These hide from /proc, even from their own user, so they can be known only by name.
KEY_AGENTS = frozenset({"ssh-agent", "gpg-agent", "scdaemon"})
_RUNTIME_THREADS = ("cuda", "elbowroom")  # the driver's and the shim's, whose timers say nothing of a program
_TCP_ESTABLISHED, _TCP_LISTEN, _UNIX_LISTENING = "01", "0A", "00010000"


class Wait(Enum):
    NONE = auto()  # it runs, is stopped, or waits for a disk or a file lock
    SLEEP = auto()  # for a timer, and for no descriptor
    TIMED_INPUT = auto()  # for a descriptor, with a timeout
    INPUT = auto()  # for a descriptor, a child, a thread or a signal, with no timeout
    UNKNOWN = auto()


class Thread(NamedTuple):
    wait: Wait
    wakeups: int = 0


class Activity(NamedTuple):
    pid: int
    parent: int
    name: str
    threads: tuple[Thread, ...]  # the main one first
    cpu_seconds: float = 0.0  # this and the next include the children that it has reaped
    written_bytes: int = 0
    listens: bool = False
    is_connected: bool = False  # over TCP


class _Call(NamedTuple):
    """A system call that may wait for a timer. Its other fields are the positions of its arguments."""

    x86_64: int
    aarch64: int | None
    wait: Wait
    timeout_pointer: int | None = None
    timeout_milliseconds: int | None = None
    descriptor_count: int | None = None


_CALLS = {
    "nanosleep": _Call(35, 101, Wait.SLEEP),
    "clock_nanosleep": _Call(230, 115, Wait.SLEEP),
    "restart_syscall": _Call(219, 128, Wait.SLEEP),  # a timed call, after a stop
    "futex": _Call(202, 98, Wait.SLEEP, timeout_pointer=3),
    "rt_sigtimedwait": _Call(128, 137, Wait.SLEEP, timeout_pointer=2),
    "select": _Call(23, None, Wait.TIMED_INPUT, timeout_pointer=4, descriptor_count=0),
    "pselect6": _Call(270, 72, Wait.TIMED_INPUT, timeout_pointer=4, descriptor_count=0),
    "poll": _Call(7, None, Wait.TIMED_INPUT, timeout_milliseconds=2, descriptor_count=1),
    "ppoll": _Call(271, 73, Wait.TIMED_INPUT, timeout_pointer=2, descriptor_count=1),
    "epoll_wait": _Call(232, None, Wait.TIMED_INPUT, timeout_milliseconds=3),
    "epoll_pwait": _Call(281, 22, Wait.TIMED_INPUT, timeout_milliseconds=3),
    "epoll_pwait2": _Call(441, 441, Wait.TIMED_INPUT, timeout_pointer=3),
    "flock": _Call(73, 32, Wait.NONE),
    "fcntl": _Call(72, 25, Wait.NONE),
}
_MACHINE = os.uname().machine
_BY_NUMBER = {getattr(call, _MACHINE): call for call in _CALLS.values() if hasattr(call, _MACHINE)}


def of(process: Stat) -> Activity:
    pid = process.pid
    others = [each for each in procfs.entries(pid, "task") if each != pid]
    threads = tuple(filter(None, (_thread(pid, each) for each in (pid, *others)))) or (Thread(Wait.NONE),)
    cpu_seconds = process.cpu_ticks / procfs.TICKS_PER_SECOND
    written_bytes = _figure("wchar", procfs.read(pid, "io"))
    return Activity(pid, process.parent, process.name, threads, cpu_seconds, written_bytes, *_sockets(pid))


def _figure(name: str, text: str) -> int:
    return int(match[1]) if (match := re.search(rf"^{name}:\s*(\d+)", text, re.MULTILINE)) else 0


def _thread(pid: int, number: int) -> Thread | None:
    found = procfs.stat(pid, number)
    if not found or found.state == "Z" or (number != pid and found.name.startswith(_RUNTIME_THREADS)):
        return None
    if found.state != "S":
        wait = Wait.NONE
    elif _BY_NUMBER and (words := procfs.read(pid, f"task/{number}/syscall").split()):
        wait = _wait(words)
    else:
        wait = _guessed_wait(found.name, procfs.read(pid, f"task/{number}/wchan"))
    return Thread(wait, _figure("voluntary_ctxt_switches", procfs.read(pid, f"task/{number}/status")))


def _guessed_wait(name: str, kernel_function: str) -> Wait:
    """Guess what a thread waits for, where Yama hides its system call: that is, outside our own tree."""
    if name == "sleep" or "nanosleep" in kernel_function:
        return Wait.SLEEP
    return Wait.INPUT if name in procfs.SHELLS else Wait.UNKNOWN


def _wait(words: list[str]) -> Wait:
    """Return what a thread waits for, from its system call's number and arguments, or "running"."""
    if not words[0].isdecimal():
        return Wait.NONE
    if not (call := _BY_NUMBER.get(int(words[0]))):
        return Wait.INPUT
    arguments = [int(word, 16) for word in words[1:]]
    if call.timeout_pointer is not None and not arguments[call.timeout_pointer]:
        return Wait.INPUT
    if call.timeout_milliseconds is not None and arguments[call.timeout_milliseconds] & 1 << 31:  # negative
        return Wait.INPUT
    if call.descriptor_count is not None and not arguments[call.descriptor_count]:
        return Wait.SLEEP
    return call.wait


def _sockets(pid: int) -> tuple[bool, bool]:
    """Return whether it listens on a socket, and whether it has a TCP connection."""
    inodes = {target[8:-1] for target in procfs.open_files(pid).values() if target.startswith("socket:[")}
    if not inodes:
        return False, False

    def states(table: str, inode_column: int) -> set[str]:
        rows = (line.split() for line in procfs.read(pid, f"net/{table}").splitlines())
        return {row[3] for row in rows if inodes.intersection(row[inode_column : inode_column + 1])}

    tcp = states("tcp", 9) | states("tcp6", 9)
    return _TCP_LISTEN in tcp or _UNIX_LISTENING in states("unix", 6), _TCP_ESTABLISHED in tcp
