"""There is one governor, it leaves when idle, and jobs outlive it."""

import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from support.harness import AT_ONCE, CONTEXT_BYTES, MIB, acting, held_until, is_alive, until


def sockets_of(pid):
    links = {os.path.realpath(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    return {link for link in links if "socket:" in link}


def test_a_stampede_starts_one_governor(machine):
    jobs = [machine.run(*AT_ONCE, "cat") for _ in range(8)]
    until(lambda: machine.states() == ["running"] * 8, machine.peek)
    assert machine.governors() == [machine.peek()["governor_pid"]]
    assert [job.end().status for job in jobs] == [0] * 8


def test_it_owes_nothing_to_the_command_that_started_it(machine):
    job = machine.holder(100)
    governor = psutil.Process(machine.peek()["governor_pid"])
    assert governor.cwd() == "/" and os.getsid(governor.pid) != job.pid
    assert governor.net_connections("inet") == []
    os.killpg(job.pid, signal.SIGKILL)
    machine.job(1, "lost")
    assert machine.peek()["governor_pid"] == governor.pid


def test_each_slurm_allocation_has_its_own(machine):
    pids = {machine.status(env={"SLURM_JOB_ID": name})["governor_pid"] for name in ("7", "8", "7")}
    assert len(pids) == 2


def test_it_leaves_when_idle_and_not_before(machine):
    machine.environ["_ELBOWROOM_IDLE_SECONDS"] = "0.3"
    job = machine.holder(100)
    pid = machine.peek()["governor_pid"]
    time.sleep(1.5)
    assert machine.governors() == [pid]
    job.succeeds()
    until(lambda: not is_alive(pid))
    assert not os.path.exists(machine.places.socket)
    machine.run("true").succeeds()
    assert [job["state"] for job in machine.status()["jobs"]] == ["finished"] * 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_running_blocked_and_queued_jobs_outlive_it(machine, number):
    running = machine.holder(6000)
    blocked = machine.actor("need:5000").says("is waiting for")
    queued = machine.actor("need:100").says("is queued")
    machine.kill_governor(number)
    until(lambda: machine.states() == ["running", "blocked", "queued"], machine.peek)
    machine.job(2, "blocked", "job 1 (actor.py) holds 5.9 GiB")
    assert len(machine.governors()) == 1 and machine.peek()["devices"][0]["foreign"] == []
    for job in (running, blocked, queued):
        assert "background" not in job.succeeds().err
    peaks = [job["peak_bytes"] - CONTEXT_BYTES for job in machine.status()["jobs"]]
    assert peaks == [6000 * MIB, 5000 * MIB, 100 * MIB]


def test_a_batch_runs_each_line_once_through_many_deaths(machine):
    lines = [f"echo {n} >> out; sleep 0.05" for n in range(30)]
    batch = machine.batch([held_until("go"), *lines], "--jobs", "3", "--vram", "1M")
    for done in range(1, 30, 7):
        until(lambda done=done: machine.states().count("finished") >= done, machine.peek)
        machine.kill_governor()
    machine.touch("go")
    assert "31 finished." in batch.succeeds().err
    assert sorted(map(int, (machine.work / "out").read_text().split())) == list(range(30))
    assert [job["state"] for job in machine.status()["jobs"]] == ["finished"] * 31


def test_a_supervisor_does_not_tire_of_restarting_it(machine):
    machine.holder(100)
    for _ in range(10):  # a pause that doubled each time would outlast the test's patience
        machine.kill_governor()
        machine.job(1, "running")
        time.sleep(1.2)
    assert len(machine.governors()) == 1


def test_a_stopped_governor_hangs_no_running_job(machine):
    holder = machine.holder(6000)
    late = machine.actor("say:began", "-").prints("began")
    pid = machine.peek()["governor_pid"]
    os.kill(pid, signal.SIGSTOP)
    late.tell("need:100", "need:6000", "exit:4").prints("took 100")
    holder.tell("exit:0")
    assert (holder.end().status, late.end().status) == (0, 4)
    assert "took 6000" in late.out
    os.kill(pid, signal.SIGCONT)
    assert [machine.job(1, "finished")["exit_code"], machine.job(2, "failed")["exit_code"]] == [0, 4]


def test_a_command_that_gives_up_on_a_stopped_governor_names_it_and_leaves_no_job(machine):
    machine.wait(machine.detach("true"))
    (machine.work / "jobs.txt").write_text("touch ran\n")
    os.kill(pid := machine.status()["governor_pid"], signal.SIGSTOP)
    lines = [
        "run touch ran",
        "run --detach touch ran",
        "batch jobs.txt",
        "batch --detach jobs.txt",
        "rerun 1",
    ]
    for command in [machine.elbowroom(*line.split()) for line in lines]:
        command.is_refused(f"pid {pid}", "kill -CONT")
    os.kill(pid, signal.SIGCONT)
    machine.run("--alone", "true").succeeds()
    assert [(job["id"], job["state"]) for job in machine.status()["jobs"]] == [
        (1, "finished"),
        (2, "finished"),
    ]
    assert not (machine.work / "ran").exists()


def test_a_command_starts_another_if_one_dies_as_it_starts(machine):
    mark = machine.work / "died"
    frail = f"""import os, sys
if "elbowroom._governor" in sys.orig_argv and not os.path.exists("{mark}"):
    open("{mark}", "w").close()
    os.kill(os.getpid(), 9)"""
    machine.run("true", env=machine.customised("frail", frail)).succeeds()
    assert mark.exists()


def test_a_stopped_successor_does_not_deafen_a_supervisor(machine):
    job = machine.run("sh", "-c", "echo began; exec sleep 600").prints("began")
    before = sockets_of(job.pid)
    os.kill(job.pid, signal.SIGSTOP)
    machine.kill_governor()
    os.kill(machine.status()["governor_pid"], signal.SIGSTOP)
    os.kill(job.pid, signal.SIGCONT)
    until(lambda: not before.issuperset(sockets_of(job.pid)))
    os.kill(job.pid, signal.SIGTERM)
    assert job.end().status == 143


def test_a_job_that_ends_while_no_governor_can_start_is_recorded_later(machine):
    attached = machine.holder(100)
    batch = machine.batch([held_until("go") + "; exit 6"], "--vram", "1M")
    machine.has("go.began")
    log = machine.places.governor_log
    os.rename(log, f"{log}.kept")
    os.mkdir(log)
    machine.kill_governor()
    attached.says("runs on with no governor").tell("need:200", "exit:5")
    machine.touch("go")
    assert (attached.end().status, batch.end().status, machine.governors()) == (5, 1, [])
    os.rmdir(log)
    assert [(job["state"], job["exit_code"]) for job in machine.status()["jobs"]] == [
        ("failed", 5),
        ("failed", 6),
    ]


def test_a_job_killed_with_its_governor_is_lost_and_cleared_away(machine):
    job = machine.run("sh", "-c", "(setsid sh -c 'echo $$; exec sleep 600' &); exec cat")
    orphan = int(job.prints("\n").out)
    os.kill(job.pid, signal.SIGSTOP)
    machine.kill_governor()
    job.process.kill()
    job.end()
    [lost] = machine.status()["jobs"]
    assert (lost["state"], lost["peak_bytes"], lost["exit_code"]) == ("lost", None, None)
    until(lambda: not is_alive(orphan))


def test_jobs_outlive_the_runtime_folder(machine):
    job = machine.run("sh", "-c", f"echo began; read a; {acting('need:100')}").prints("began")
    queued = machine.run("--alone", "true").says("is queued")
    pid, runtime = machine.peek()["governor_pid"], machine.places.runtime
    os.rename(runtime, aside := f"{runtime}.aside")
    shutil.rmtree(aside)
    until(lambda: machine.peek()["governor_pid"] not in (None, pid))
    until(lambda: any("preload" in name for _, _, names in os.walk(runtime) for name in names))
    assert not is_alive(pid) and machine.states() == ["running", "queued"]
    assert "ld.so" not in job.succeeds().err
    queued.succeeds()
    assert machine.job(1)["peak_bytes"] == 100 * MIB + CONTEXT_BYTES
