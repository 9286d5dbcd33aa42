"""Queues signals for an event loop, and tells whether one was sent to the whole process group."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable

from elbowroom._base.errors import UserError
from elbowroom._platform.procfs import SHELLS

STOPS = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
ENDINGS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
INTERRUPTS = ENDINGS - {signal.SIGHUP}  # of a batch, which outlives a hangup
_NEVER_CAUGHT = {signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
CATCHABLE = frozenset(signal.valid_signals() - _NEVER_CAUGHT - _IGNORED_BY_PYTHON)
_FROM_A_TERMINAL = STOPS | {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_STOP_AND_GO = STOPS | {signal.SIGCONT}
_GROUP_SECONDS = 0.003  # the kernel signals the members of a group one after another
_MOST_REPLACEMENTS = 50  # a storm of signals must not keep us from the job


class SignalQueue:
    """Signals that have arrived, behind a descriptor that a loop can wait on.

    It also keeps the dispositions and the mask that this process started with, which a job must inherit.
    """

    def __init__(self) -> None:
        self.ignored = {number for number in CATCHABLE if signal.getsignal(number) == signal.SIG_IGN}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._caught: set[int] = set()
        self._open()

    def _open(self) -> None:
        self.descriptor, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)

    def catch(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
            self._caught.add(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._caught)

    def take(self) -> list[int]:
        try:
            return list(os.read(self.descriptor, 4096))
        except BlockingIOError:
            return []

    def fork(self) -> int:
        """Fork. The child has every signal blocked until it calls `catch` or `restore`."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        pid = -1
        try:
            pid = os.fork()
        except OSError as error:
            raise UserError(
                f"cannot start a process: {error.strerror}; see `ulimit -u`, and free memory"
            ) from None
        finally:
            if pid:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if not pid:
            shared = self.descriptor, self._writer
            self._open()
            for descriptor in shared:
                os.close(descriptor)
        return pid

    def restore(self) -> None:
        for number in CATCHABLE | _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


class GroupSignalProbe:
    """Tells a signal that was sent to our whole process group from one that was sent to us alone.

    The job shares our group, so it has had the first kind, and must not get it twice. The kernel does not
    say which kind a signal was. So we keep a `cat` in the group with every signal blocked, and look at
    what is pending for it.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self.pid: int | None = None
        reader, self._writer = os.pipe()  # it ends by itself when we do
        actions = [(os.POSIX_SPAWN_DUP2, reader, 0), (os.POSIX_SPAWN_CLOSE, 1), (os.POSIX_SPAWN_CLOSE, 2)]
        actions += [
            (os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in inherited_descriptors() if descriptor > 2
        ]
        with contextlib.suppress(OSError):
            null = (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)
            self.pid = os.posix_spawn(
                "/bin/cat", ["cat"], {}, file_actions=[*actions, null], setsigmask=CATCHABLE
            )
        os.close(reader)

    def dismiss(self) -> None:
        _kill(self.pid, self._writer)
        self.pid, self._writer = None, -1

    def sort(self, signal_queue: SignalQueue) -> list[tuple[int, bool]]:
        """Return the signals that have arrived, each with whether it was sent to the group."""
        numbers = [number for number in signal_queue.take() if number != signal.SIGCHLD]
        if not numbers:
            return []
        if (pending := _pending(self.pid)) is None:
            return [(number, number in _FROM_A_TERMINAL and has_the_terminal()) for number in numbers]
        if not pending.issuperset(numbers):
            time.sleep(_GROUP_SECONDS)
        seen: set[int] = set()
        # Only a new `cat` has nothing pending. The two overlap, so that no signal falls between them.
        for _ in range(_MOST_REPLACEMENTS):
            if not _pending(self.pid):
                break
            old, writer = self.pid, self._writer
            self._start()
            seen |= _pending(old) or set()
            _kill(old, writer)
            numbers += [number for number in signal_queue.take() if number != signal.SIGCHLD]
        if seen & _STOP_AND_GO:  # each of these wipes out a pending one of the other kind
            seen |= _STOP_AND_GO
        return [(number, number in seen) for number in numbers]


def _kill(pid: int | None, writer: int) -> None:
    if pid:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    if writer >= 0:
        os.close(writer)


def _pending(pid: int | None) -> set[int] | None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"ShdPnd:"):
                return {number for number in CATCHABLE if int(line.split()[1], 16) >> (number - 1) & 1}
    return None


def inherited_descriptors() -> list[int]:
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.get_inheritable(int(name)):
                found.append(int(name))
    return found


def has_the_terminal() -> bool:
    with open("/proc/self/stat", "rb") as stat:
        return int(stat.read().rpartition(b")")[2].split()[5]) == os.getpgrp()


def stop_like(number: int | None) -> None:
    """Stop as the job has, so that the shell takes the terminal back."""
    number = number if number in STOPS else signal.SIGTSTP
    handler = signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.signal(number, handler)


def pass_on_interrupt() -> None:
    """Die of SIGINT if the parent is a shell, which leaves its loop at Ctrl-C only then. It reports 130."""
    with contextlib.suppress(OSError):
        if os.path.basename(os.readlink(f"/proc/{os.getppid()}/exe")) in SHELLS:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGINT)
