"""The rule that tells background work from idle daemons, on a virtual clock."""

import random

import pytest

from elbowroom._jobs.idleness import DAEMON_SECONDS, EARLY_POLLING_SECONDS, POLLING_SECONDS, GpuUse, Idleness
from elbowroom._platform.activity import Activity, Thread, Wait

HOURS = 3600
UNUSED_GPU = GpuUse(has_used_gpu=False)


def process(pid, wait, wakeups=0, *, parent=1, name="python", others=(), **more):
    return Activity(pid, parent, name, (Thread(wait, wakeups), *others), **more)


def shell_loop(period, shell=10):
    return lambda now: [
        process(shell, Wait.INPUT, now // period, name="bash"),
        process(shell * 100_000 + now // period, Wait.SLEEP, parent=shell, name="sleep"),
    ]


DAEMONS = {
    "server": lambda now: [process(20, Wait.TIMED_INPUT, 2 * now, listens=True, cpu_seconds=now / 50)],
    "pool": lambda now: [process(pid, Wait.INPUT) for pid in (21, 22)],
    "agent": lambda now: [process(23, Wait.UNKNOWN, now, name="ssh-agent")],
    "orphaned sleep": lambda now: [process(24, Wait.SLEEP, name="sleep")],
}
POLLERS = {
    "monitor": shell_loop(5),
    "watchdog": lambda now: [process(30, Wait.INPUT, others=[Thread(Wait.SLEEP, now)])],
    "client": lambda now: [process(31, Wait.INPUT, is_connected=True)],
    "reader": lambda now: [process(32, Wait.INPUT, now)],
    "unreadable": lambda now: [process(33, Wait.UNKNOWN)],
}
WORK = {
    "delay": shell_loop(3 * HOURS, shell=11),
    "delay beside a polling thread": lambda now: [process(40, Wait.SLEEP, others=[Thread(Wait.SLEEP, now)])],
    "starved or stopped": lambda now: [process(41, Wait.NONE)],
    "computing server": lambda now: [process(42, Wait.INPUT, listens=True, cpu_seconds=now / 2)],
    "download": lambda now: [process(43, Wait.INPUT, now, written_bytes=now * 100_000)],
    "bursts": lambda now: [process(44, Wait.SLEEP, now // 600, cpu_seconds=now // 600 * 5.0)],
}


def idle_at(*kinds, gpu=GpuUse(), seconds=2 * HOURS):  # noqa: B008 - a tuple
    rule = Idleness(0)
    for now in range(seconds):
        rule.observe(now, [each for kind in kinds for each in kind(now)])
        if rule.is_idle(gpu):
            return now
    return None


@pytest.mark.parametrize("kind", DAEMONS)
def test_a_daemon_is_idle_soon(kind):
    assert idle_at(DAEMONS[kind], gpu=UNUSED_GPU) == DAEMON_SECONDS


@pytest.mark.parametrize("kind", POLLERS)
def test_a_doubtful_process_is_given_longer_and_longest_before_the_gpu_is_used(kind):
    assert POLLING_SECONDS <= idle_at(POLLERS[kind]) < POLLING_SECONDS + 30
    assert EARLY_POLLING_SECONDS <= idle_at(POLLERS[kind], gpu=UNUSED_GPU) < EARLY_POLLING_SECONDS + 30


def test_a_slow_loop_is_idle_after_a_few_rounds():
    assert 4 * 600 <= idle_at(shell_loop(600)) <= 5 * 600


@pytest.mark.parametrize("kind", WORK)
def test_work_is_never_idle_whatever_runs_beside_it(kind):
    others = random.Random(kind).sample([*DAEMONS.values(), *POLLERS.values()], 3)
    assert idle_at(WORK[kind]) is None and idle_at(WORK[kind], *others) is None


@pytest.mark.parametrize("gpu", [GpuUse(is_waiting=True), GpuUse(idle_seconds=1)])
def test_a_job_that_uses_the_gpu_or_waits_for_it_is_never_idle(gpu):
    assert idle_at(DAEMONS["server"], gpu=gpu) is None
