"""A batch that is interrupted, hung up on or killed."""

import os
import signal

import psutil
import pytest
from support.harness import held_until, until

ONE_AT_A_TIME = ("--jobs", "1")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_everything_and_resume_takes_it_up(machine, number):
    lines = ["echo once >> out", held_until("go"), "touch last"]
    batch = machine.batch(lines, *ONE_AT_A_TIME)
    machine.has("go.began")
    os.killpg(batch.pid, number)
    assert batch.end().status == 128 + number
    assert "1 finished, 2 cancelled" in batch.err
    assert machine.states() == ["finished", "cancelled", "cancelled"]
    assert not machine.leftovers() and not (machine.work / "last").exists()
    machine.touch("go")
    assert "2 finished, 1 skipped" in machine.batch(lines, "--resume").succeeds().err


def test_a_second_interrupt_kills_a_job_that_ignores_the_first(machine):
    batch = machine.batch([f"trap 'touch asked' INT; {held_until('never')}"])
    machine.has("never.began")
    os.killpg(batch.pid, signal.SIGINT)
    machine.has("asked")
    os.killpg(batch.pid, signal.SIGINT)
    assert batch.end().status == 130
    assert machine.job(2, "cancelled")["exit_code"] == 128 + signal.SIGKILL


def test_a_job_that_saves_and_exits_0_at_an_interrupt_has_not_finished(machine):
    lines = [f"trap 'exit 0' INT; {held_until('go')}"]
    batch = machine.batch(lines)
    machine.has("go.began")
    os.killpg(batch.pid, signal.SIGINT)
    assert batch.end().status == 130
    machine.touch("go")
    assert "1 finished." in machine.batch(lines, "--resume").succeeds().err


def test_a_batch_outlives_its_terminal(machine):
    (machine.work / "jobs.txt").write_text(f"{held_until('go')}\nsleep 0.3\nsleep 0.3; touch last\n")
    bash = machine.interactive_bash()
    bash.sendline("elbowroom batch --jobs 1 jobs.txt")
    machine.has("go.began")
    bash.expect_exact("2 queued")
    bash.close()
    machine.touch("go")
    until(lambda: not machine.leftovers(), machine.leftovers)
    assert machine.states() == ["finished"] * 3


def test_when_a_batch_is_killed_its_running_jobs_finish_and_count(machine):
    lines = [held_until("go"), "touch last"]
    batch = machine.batch(lines, *ONE_AT_A_TIME)
    machine.has("go.began")
    os.killpg(batch.pid, signal.SIGKILL)
    machine.job(3, "cancelled")
    assert machine.states() == ["running", "cancelled"]
    machine.touch("go")
    machine.job(2, "finished")
    assert "1 finished, 1 skipped" in machine.batch(lines, "--resume").succeeds().err


@pytest.mark.parametrize("flags", [(), ("--allow-duplicate",)])
def test_resume_leaves_alone_a_line_that_a_killed_batch_left_running(machine, flags):
    lines = [f"echo >> starts; {held_until('go')}", "touch last"]
    batch = machine.batch(lines, *ONE_AT_A_TIME)
    machine.has("go.began")
    machine.batch(lines[:1], "--resume").is_refused("job 2", "is already running")
    assert "no jobs" not in machine.elbowroom("status").succeeds().out  # as for the batch that was refused
    os.killpg(batch.pid, signal.SIGKILL)
    machine.job(3, "cancelled")
    resumed = machine.batch(lines, "--resume", "--vram", "1M", *flags, env={"ANOTHER": "terminal"}).succeeds()
    assert "jobs.txt:1: it is still running as job 2" in resumed.err
    assert "1 finished, 1 left running." in resumed.err
    machine.touch("go")
    machine.job(2, "finished")
    assert (machine.work / "starts").read_text() == "\n" and (machine.work / "last").exists()


def test_a_killed_supervisor_loses_its_job_alone(machine):
    batch = machine.batch([f"(setsid sleep 600 &); {held_until('never')}", "touch last"], *ONE_AT_A_TIME)
    machine.has("never.began")
    [supervisor] = psutil.Process(batch.pid).children()
    supervisor.kill()
    assert batch.end().status == 1
    assert "1 finished, 1 lost" in batch.err
    assert machine.states() == ["lost", "finished"]
    until(lambda: not machine.leftovers(), machine.leftovers)


def test_a_supervisor_that_dies_before_it_is_known_holds_up_nobody(machine):
    (machine.work / "site").mkdir()
    (machine.work / "site/sitecustomize.py").write_text(
        "import os, sys\n"
        "def die_once():\n"
        "    if 'batch' in sys.argv and not os.path.exists('died'):\n"
        "        open('died', 'w').close()\n"
        "        os.kill(os.getpid(), 9)\n"
        "os.register_at_fork(after_in_child=die_once)\n"
    )
    batch = machine.batch(["true", "true"], *ONE_AT_A_TIME, env={"PYTHONPATH": "site"}).end()
    assert (batch.status, machine.states()) == (1, ["lost", "finished"])
