"""`status` and `shutdown`."""

import getpass
import os
import re
import signal
import sys

import pytest
from support.harness import ACTOR, AT_ONCE, CONTEXT_BYTES, ELBOWROOM, GIB, MIB, held_until, is_alive, until


def test_json_has_the_published_keys_and_values(machine):
    foreigner = machine.foreigner("need:1000", "-").prints("took")
    machine.run("sh", "-c", "exit 3").end()
    machine.holder(2000, "--label", "big")
    machine.run("--vram", "7G", "echo", "a b").says("queued")
    status = machine.status()
    [device], (failed, running, queued) = status.pop("devices"), status.pop("jobs")
    assert status == {"governor_pid": machine.governors()[0]}
    assert device.pop("uuid").startswith("GPU-")
    assert device == {
        "index": 0,
        "name": "Elbowroom Simulated GPU",
        "total_bytes": 8 * GIB,
        "free_bytes": 8 * GIB - 3000 * MIB - 2 * CONTEXT_BYTES,
        "foreign": [{"pid": foreigner.pid, "user": getpass.getuser(), "bytes": 1000 * MIB + CONTEXT_BYTES}],
    }
    assert (failed["state"], failed["exit_code"], failed["command"]) == ("failed", 3, "sh -c 'exit 3'")
    assert (running["label"], running["devices"], running["exit_code"]) == ("big", [0], None)
    assert running["gpu_bytes"] == running["peak_bytes"] == 2000 * MIB + CONTEXT_BYTES
    assert (running["swapped_bytes"], running["overflow_bytes"], failed["gpu_bytes"]) == (0, 0, None)
    assert list(failed) == list(running) == list(queued)
    assert queued.pop("reason").startswith("it needs 7.0 GiB")
    assert queued == {
        "id": 3,
        "label": None,
        "command": "echo 'a b'",
        "state": "queued",
        "devices": [],
        "gpu_bytes": None,
        "swapped_bytes": None,
        "overflow_bytes": None,
        "peak_bytes": None,
        "exit_code": None,
        "urgent": False,
        "gives_way_to": [],
    }


@pytest.mark.parametrize("how", ["run", "guard"])
def test_a_job_is_shown_on_the_gpu_that_it_has_chosen_for_itself(machine, how):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x1G"
    machine.run("true").succeeds()
    choose = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '1'"
    guard = "import elbowroom; elbowroom.guard()" if how == "guard" else "pass"
    argv = (sys.executable, "-c", f"{choose}; {guard}; exec(open({ACTOR[-1]!r}).read())", "need:100", "-")
    job = machine.run(*AT_ONCE, "--devices", "0", "--", *argv) if how == "run" else machine.spawn(*argv)
    job.prints("took 100")
    assert machine.job(2, "running")["devices"] == [1]
    assert re.search(r"^2 +running +1 ", machine.elbowroom("status").succeeds().out, re.MULTILINE)
    job.succeeds()
    if how == "run":
        assert machine.job(2, "finished")["devices"] == [1]


def test_an_owner_that_cannot_be_seen_is_null(machine):
    machine.environ["_ELBOWROOM_SIM_PIDS"] = "shifted"
    machine.foreigner("open", "-").prints("opened")
    assert machine.status()["devices"][0]["foreign"][0]["user"] is None


def test_a_small_process_is_not_taken_for_the_mps_server_of_other_gpus(machine):
    (server := machine.work / "nvidia-cuda-mps-server").symlink_to("/bin/sh")
    machine.spawn(server, "-c", "echo up; read line").prints("up")
    machine.environ["_ELBOWROOM_SIM_PIDS"] = "shifted"
    machine.foreigner("open", "-").prints("opened")
    assert [each["bytes"] for each in machine.status()["devices"][0]["foreign"]] == [CONTEXT_BYTES]


def test_the_table(machine):
    assert machine.elbowroom("status").succeeds().out.endswith("\nNo jobs yet.\n")
    machine.holder(2048, "--label", "[red]x")
    machine.run("--alone", "echo", "\x1b[2J", ":smile:").says("queued")
    lines = [" ".join(line.split()) for line in machine.elbowroom("status").succeeds().out.splitlines()]
    assert lines[1] == "0 Elbowroom Simulated GPU 6.0 GiB 8.0 GiB -"
    assert lines[3] == "JOB STATE GPU ON GPU PEAK EXIT COMMAND"
    assert lines[4].startswith("1 running 0 2.0 GiB 2.0 GiB - [[red]x] ")
    assert lines[5:] == [
        r"2 queued - - - - echo '\x1b[2J' :smile:",
        "it needs a GPU to itself, and job 1 ([red]x) is on GPU 0",
    ]


def test_the_table_in_an_encoding_that_lacks_a_character(machine):
    machine.run("true", "漢").succeeds()
    assert r"\u6f22" in machine.elbowroom("status", env={"PYTHONIOENCODING": "ascii"}).succeeds().out


def test_the_table_on_a_narrow_terminal_loses_no_word(machine):
    machine.run("true", "--learning-rate", "0.125").succeeds()
    text = machine.terminal(ELBOWROOM, "status", size=(24, 50)).read()
    assert "finished" in text and "0.125" in text and "8.0 GiB" in text


@pytest.mark.parametrize("unbuffered", [None, "1"])
def test_a_stdout_that_cannot_be_written(machine, unbuffered):
    machine.environ["PYTHONUNBUFFERED"] = unbuffered
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as broken:
        status = machine.elbowroom("status", stdout=broken).end()
    assert (status.status, status.err) == (128 + signal.SIGPIPE, "")
    machine.shell("elbowroom status --json > /dev/full").is_refused("cannot write to stdout")
    machine.shell("elbowroom status >&-").is_refused("cannot write to stdout")


def test_shutdown_with_no_governor_starts_none(machine):
    assert "no governor" in machine.elbowroom("shutdown").succeeds().err
    assert machine.governors() == []


def test_shutdown_is_refused_while_a_job_lives(machine):
    job = machine.holder(100)
    pid = machine.status()["governor_pid"]
    machine.elbowroom("shutdown").is_refused("job 1", "--force")
    assert machine.peek()["governor_pid"] == pid
    job.succeeds()
    for shutdown in [machine.elbowroom("shutdown") for _ in range(3)]:
        shutdown.succeeds()
    until(lambda: not is_alive(pid))
    assert machine.states() == [] and machine.status()["jobs"][0]["state"] == "finished"


def test_shutdown_force_cancels_every_kind_of_job(machine):
    batch = machine.batch([held_until("never"), "touch ran"], "--jobs", "1", "--vram", "1M")
    machine.has("never.began")
    listening = machine.elbowroom("batch", "-").says("jobs from stdin")
    running, stopped = machine.holder(6000), machine.holder(10)
    os.killpg(stopped.pid, signal.SIGSTOP)
    blocked = machine.actor("need:6000").says("is waiting for")
    queued = machine.run(*AT_ONCE, "touch", "ran").says("is queued")
    assert "cancelled 6 jobs" in machine.elbowroom("shutdown", "--force").succeeds().err
    until(lambda: not machine.processes(), machine.processes)
    assert [job.end().status for job in (running, stopped, blocked, queued, batch)] == [143, 143, 143, 125, 1]
    assert listening.end().status == 1 and "shutdown" in listening.err
    assert [job["state"] for job in machine.status()["jobs"]] == ["cancelled"] * 6
    assert not (machine.work / "ran").exists()
