"""Threads of one process that wait for each other's memory."""

import sys

import pytest
from support.harness import PROGRAMS

THREADED = (sys.executable, str(PROGRAMS / "threaded.py"))
OVERFLOWED = "threads do not fit on the GPU together"


@pytest.fixture(autouse=True)
def small_gpu(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "1G"


def run(machine, *arguments, flags=()):
    return machine.elbowroom("run", *flags, "--", *THREADED, *map(str, arguments)).succeeds()


@pytest.mark.parametrize("flags", [(), ("--no-park",)])
def test_threads_that_each_fit_alone_take_turns_without_host_ram(machine, flags):
    ended = run(machine, "together", 12, 600, flags=flags)
    assert "finished 12" in ended.out and "host RAM" not in ended.err and "rescued" not in ended.err


@pytest.mark.parametrize("way", ["in_step", "under_one_lock"])
def test_a_thread_is_served_while_the_holders_are_blocked_behind_it(machine, way):
    ended = run(machine, way, 6, 300)
    assert "finished 6" in ended.out and OVERFLOWED in ended.err


def test_threads_that_all_wait_are_served_from_host_ram(machine):
    ended = run(machine, "together", 8, 120, 400, 400)
    assert "finished 8" in ended.out and ended.err.count(OVERFLOWED) == 1


def test_without_host_ram_one_of_two_threads_in_a_deadlock_finishes(machine):
    assert "finished 1" in run(machine, "together", 2, 400, 400, flags=["--no-park"]).out


def test_a_thread_waits_for_one_that_sleeps_with_the_memory(machine):
    ended = run(machine, "beside_a_sleeper", 600, 600)
    assert "finished 1" in ended.out and "host RAM" not in ended.err


def test_a_producer_waits_for_its_consumer(machine):
    ended = run(machine, "producing", 12, 300)
    assert "finished 12" in ended.out and "host RAM" not in ended.err


def test_a_thread_that_would_fail_alone_gets_no_host_ram(machine):
    ended = run(machine, "beside_idle_weights", 600, 600)
    assert "finished 0" in ended.out and "host RAM" not in ended.err


def test_a_job_with_overflow_does_not_wait_for_a_thread_that_holds_nothing(machine):
    ended = run(machine, "beside_a_busy_thread", 900, 400, flags=["--overflow", "1G"])
    assert "finished 1" in ended.out and "is waiting" not in ended.err
