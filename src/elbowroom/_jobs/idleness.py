"""Decides whether the processes that a job has left in the background are work, or idle. No clock, no I/O.

That cannot be known for certain, so a doubtful case is waited for longer, and no answer kills anything.
Processes are at work while they use the GPU or the CPU, write, wait for memory, a lock or a job, or are in a
long sleep. Otherwise they hold the job for one of the times below.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from elbowroom._platform.activity import KEY_AGENTS, Activity, Wait
from elbowroom._protocol.schema import GpuUse

DAEMON_SECONDS = 5.0  # for processes that only a request from outside can wake
POLLING_SECONDS = 120.0  # for those that keep waking to do next to nothing, such as a monitor
# In a job that has not used the GPU yet, such a loop is probably waiting to begin the work.
EARLY_POLLING_SECONDS = 3600.0
POLLING_SLEEPS = 5  # a process that has slept this often without working is polling
IDLE_CORES = 0.1
_BURST_SECONDS = 0.5  # of CPU time above that rate
_BYTES_PER_CPU_SECOND = 1 << 19  # written; so a download counts as work from about 50 KiB/s


class Idleness:
    """Takes samples of all of a job's background processes, a second or so apart."""

    def __init__(self, now: float) -> None:
        self._sampled_at = self._worked_at = self._changed_at = now
        self._effort_seconds = math.inf  # in all, at the last sample
        self._excess_seconds = 0.0  # a leaky bucket of effort
        self._daemons: set[tuple[int, int]] | None = None  # None if some process was no daemon
        self._sleeps: dict[int, tuple[int, int]] = {}  # the one in progress, by sleeper
        self._sleep_counts: Counter[int] = Counter()  # since the last work, by sleeper
        self._may_be_working = True

    def observe(self, now: float, processes: Sequence[Activity]) -> None:
        if self._has_worked(now - self._sampled_at, processes):
            self._worked_at = now
            self._sleep_counts.clear()
        self._sampled_at = now

        pids = {each.pid for each in processes}
        others = [each for each in processes if not _is_daemon(each, pids)]
        daemons = None if others else {(each.pid, _requests(each)) for each in processes}
        if daemons is None or daemons != self._daemons:
            self._changed_at = now
        self._daemons = daemons

        sleeps = dict(filter(None, map(_sleep, others)))
        self._sleep_counts.update(key for key, sleep in sleeps.items() if self._sleeps.get(key) != sleep)
        delays = [key for key in sleeps if self._sleep_counts[key] < POLLING_SLEEPS]
        if any(self._sleeps.get(key) == sleeps[key] for key in delays):  # as in `sleep 3h; python train.py`
            self._worked_at = now
        self._sleeps = sleeps
        self._may_be_working = bool(delays) or any(Wait.NONE in _waits(each) for each in others)

    def _has_worked(self, elapsed_seconds: float, processes: Sequence[Activity]) -> bool:
        effort = sum(each.cpu_seconds + each.written_bytes / _BYTES_PER_CPU_SECOND for each in processes)
        growth, self._effort_seconds = max(0.0, effort - self._effort_seconds), effort
        excess = max(0.0, self._excess_seconds + growth - IDLE_CORES * elapsed_seconds)
        self._excess_seconds = min(excess, _BURST_SECONDS)
        return excess > _BURST_SECONDS

    def is_idle(self, gpu: GpuUse) -> bool:
        """Return whether the job may be taken as over, as of the last sample."""
        if self._may_be_working or gpu.is_waiting:
            return False
        quiet_seconds = min(self._sampled_at - self._worked_at, gpu.idle_seconds)
        if min(quiet_seconds, self._sampled_at - self._changed_at) >= DAEMON_SECONDS:
            return True
        return quiet_seconds >= polling_seconds(gpu)


def polling_seconds(gpu: GpuUse) -> float:
    """Return how long after its last work a job ends whose processes only poll."""
    return POLLING_SECONDS if gpu.has_used_gpu else EARLY_POLLING_SECONDS


def _waits(process: Activity) -> set[Wait]:
    return {thread.wait for thread in process.threads}


def _is_daemon(process: Activity, pids: set[int]) -> bool:
    """Return whether nothing will come of it unless someone asks. A server's timers are for its upkeep."""
    waits = _waits(process)
    if Wait.NONE in waits or process.is_connected:
        return False
    if process.name in KEY_AGENTS or (process.name == "sleep" and process.parent not in pids):
        return True  # no command follows a `sleep` that has lost its shell
    if process.listens:
        return process.threads[0].wait != Wait.SLEEP
    return waits == {Wait.INPUT}


def _requests(daemon: Activity) -> int:
    """Return a count that rises when input comes. A server also wakes for its timers, so it has none."""
    is_server = daemon.listens or daemon.name in KEY_AGENTS
    return 0 if is_server else sum(thread.wakeups for thread in daemon.threads)


def _sleep(process: Activity) -> tuple[int, tuple[int, int]] | None:
    """Return who waits for a timer, and a value that differs for each such wait.

    A shell sleeps through a new `sleep` process each time, so there the sleeper is the parent.
    """
    timed = [each for each in process.threads if each.wait in (Wait.SLEEP, Wait.TIMED_INPUT)]
    if not timed:
        return None
    if process.name == "sleep":
        return process.parent, (process.pid, 0)
    deciding = timed[:1] if timed[0] is process.threads[0] else timed
    return process.pid, (process.pid, sum(each.wakeups for each in deciding))
