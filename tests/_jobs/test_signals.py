"""Signals reach a job once, its timeout counts running time, and nothing outlives a job that is ended."""

import os
import signal
import time

import psutil
import pytest
from support.harness import AT_ONCE, LISTENER, held_until, is_alive, is_stopped, until

# It leaves a grandchild in a session of its own, with no environment, and prints its pid.
DAEMONISE = "(setsid env -i TEST_MACHINE=$TEST_MACHINE sh -c '{}echo $$; exec sleep 600' &)"


def first_pid(job):
    return int(job.prints("\n").out.split()[0])


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("wrapper", [(), ("setsid",)])
def test_each_signal_arrives_once(machine, send, wrapper):
    job = machine.run(*wrapper, *LISTENER).prints("now")
    names = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGRTMIN"]
    for name in names:
        send(job.pid, signal.Signals[name])
        job.prints(name)
    os.kill(job.pid, signal.SIGRTMAX)
    assert job.succeeds().out.splitlines()[1:] == [f"heard {name}" for name in names]
    assert machine.states() == ["finished"]


def test_a_volley_at_the_group_is_not_echoed(machine):
    """Real-time signals queue up, so none that is sent twice can merge with itself."""
    job = machine.run(*LISTENER).prints("now")
    for sent in range(1, 61):
        os.killpg(job.pid, signal.SIGRTMIN)
        time.sleep(sent % 6 / 2000)
    os.kill(job.pid, signal.SIGRTMAX)
    assert job.succeeds().out.count("heard SIGRTMIN") == 60


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_job_that_a_signal_ends_is_cancelled(machine, number):
    job = machine.run("sh", "-c", "echo $$; exec sleep 600")
    pid = first_pid(job)
    os.kill(job.pid, number)
    assert job.end().status == 128 + number
    assert not is_alive(pid)
    assert machine.job(1, "cancelled")["reason"] == f"cancelled by {number.name}"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("as_asked", [False, True])
def test_a_job_that_catches_a_signal_is_cancelled_only_if_its_status_says_so(machine, number, as_asked):
    status = 128 + number if as_asked else 3
    line = f"trap 'echo caught' {number:d}; {held_until('go')}; exit {status}"
    job = machine.run("bash", "-c", line)
    machine.has("go.began")
    os.kill(job.pid, number)
    job.prints("caught")
    machine.touch("go")
    assert job.end().status == status
    expected = ("cancelled", f"cancelled by {number.name}") if as_asked else ("failed", None)
    assert (machine.job(1)["state"], machine.job(1)["reason"]) == expected


def test_ignored_and_blocked_signals_are_inherited(machine):
    def prepare():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD, signal.SIGTSTP):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGTERM])

    probe = ("grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status")
    alone = machine.spawn(*probe, preexec_fn=prepare).succeeds()
    assert machine.run(*probe, preexec_fn=prepare).succeeds().out == alone.out


def test_under_nohup_a_hangup_ends_nothing(machine):
    holder = machine.holder(100, "--alone")
    job = machine.spawn("nohup", "elbowroom", "run", "sh", "-c", "echo began; read a; exit 3").says("queued")
    os.killpg(job.pid, signal.SIGHUP)
    holder.succeeds()
    job.prints("began")
    os.killpg(job.pid, signal.SIGHUP)
    assert job.end().status == 3
    assert machine.job(2)["state"] == "failed"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_queued_job_that_is_interrupted_never_starts(machine, number):
    holder = machine.holder(100, "--alone")
    job = machine.run("touch", "ran").says("is queued")
    os.killpg(job.pid, number)
    assert job.end().status == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in job.err
    machine.job(2, "cancelled")
    holder.succeeds()
    assert machine.states() == ["finished", "cancelled"]
    assert not (machine.work / "ran").exists()


def test_an_interrupt_that_crosses_with_the_start_still_cancels(machine):
    # Stopping `run` holds the crossing open, but only if the governor starts it all the same.
    blind = "from elbowroom._platform import processes; processes.is_stopped = lambda _: False"
    machine.status(env=machine.customised("blind", blind))
    holder = machine.holder(100, "--alone")
    job = machine.run("touch", "ran").says("is queued")
    os.kill(job.pid, signal.SIGSTOP)
    holder.succeeds()
    machine.job(2, "running")
    os.kill(job.pid, signal.SIGTERM)
    os.kill(job.pid, signal.SIGCONT)
    assert job.end().status == 143
    machine.job(2, "cancelled", "SIGTERM")
    assert not (machine.work / "ran").exists()


def test_ctrl_c_ends_an_allocation_that_waits(machine):
    machine.holder(6000)
    job = machine.actor("need:6000").says("is waiting for")
    os.killpg(job.pid, signal.SIGINT)
    assert job.end().status == 130
    assert "KeyboardInterrupt" in job.err
    assert machine.states() == ["running", "cancelled"]


@pytest.mark.parametrize("trap", ["", 'trap "" TERM; '])
def test_a_daemonised_grandchild_ends_with_a_job_that_is_terminated(machine, trap):
    job = machine.run("sh", "-c", DAEMONISE.format(trap) + "; exec cat")
    pid = first_pid(job)
    os.kill(job.pid, signal.SIGTERM)
    until(lambda: job.status is not None)
    assert job.status == 143 and f"1 background process: sleep (pid {pid})" in job.err
    assert not is_alive(pid)


def test_killing_run_kills_the_whole_job(machine):
    job = machine.run("sh", "-c", "(setsid sh -c 'echo $$; exec sleep 600' &); sleep 600; true")
    first_pid(job)
    os.kill(job.pid, signal.SIGKILL)
    assert machine.job(1, "lost")["exit_code"] is None
    until(lambda: not machine.leftovers(), machine.leftovers)


def test_a_timeout_ends_the_whole_job(machine):
    job = machine.run("--timeout", "0.5s", "sh", "-c", "(setsid sleep 600 &); sleep 600; true")
    assert job.end().status == 124
    assert "timed out after 0.5 s" in job.err
    assert machine.job(1, "failed", "--timeout")["exit_code"] == 124
    assert not machine.leftovers()


def test_a_timeout_counts_neither_queued_nor_blocked_nor_stopped_time(machine):
    limit = ("--timeout", "4s")
    holder = machine.holder(6000)
    stopped = machine.run(*AT_ONCE, *limit, "sh", "-c", "echo $$; exec cat")
    pid = first_pid(stopped)
    os.killpg(stopped.pid, signal.SIGSTOP)
    blocked = machine.actor("need:6000", flags=(*AT_ONCE, *limit)).says("is waiting for")
    queued = machine.run(*AT_ONCE, *limit, "true").says("is queued")
    time.sleep(4.2)
    os.killpg(stopped.pid, signal.SIGCONT)
    holder.succeeds()
    assert [job.end().status for job in (blocked, queued, stopped)] == [0, 0, 0]
    assert not is_alive(pid)


def test_a_job_that_is_stopped_and_continued_by_its_own_pid_goes_on(machine):
    job = machine.run("sh", "-c", "echo $$; exec cat")
    pid = first_pid(job)
    os.kill(pid, signal.SIGSTOP)
    until(lambda: is_stopped(pid))
    os.kill(pid, signal.SIGCONT)
    assert job.tell("again").succeeds().out.endswith("again\n")


def test_a_job_that_signals_its_own_group_is_not_signalled_twice(machine):
    line = "trap 'echo once' USR1; trap 'exit 0' RTMAX; kill -USR1 0; echo sent; while :; do sleep 0.05; done"
    job = machine.run("bash", "-c", line).prints("sent")
    os.kill(job.pid, signal.SIGRTMAX)
    assert job.succeeds().out == "once\nsent\n"


def test_a_job_that_waits_for_all_of_its_children_has_none_of_ours(machine):
    job = machine.run("sh", "-c", "echo $$; exec cat")
    assert psutil.Process(first_pid(job)).children() == []
