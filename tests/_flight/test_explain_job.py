"""`explain` for jobs: which one it takes, and jobs that left no last words."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

from _flight.cases import evidence, explained, gist
from support.harness import CONTEXT_BYTES, MIB, until

from elbowroom._flight import timeline


def recorded_holder(machine):
    job = machine.holder(3000)
    samples = lambda: timeline.read(machine.places.flight(1)).samples  # noqa: E731
    until(lambda: 3000 * MIB + CONTEXT_BYTES in [each.own_bytes for each in samples()])
    return job


def test_with_no_argument_it_takes_the_last_job_to_fail(machine):
    machine.elbowroom("explain").is_refused("no job has failed")
    assert not machine.governors()
    late = machine.run("--num-gpus", "0", "--label", "late", "sh", "-c", "read line; exit 4")
    machine.job(1, "running")
    machine.run("--num-gpus", "0", "--ram", "1M", "false").end()
    late.end()
    machine.run("true").succeeds()
    for stdin in (subprocess.DEVNULL, subprocess.PIPE):
        text = machine.elbowroom("explain", stdin=stdin).succeeds().out
        assert text.startswith("Job 1 (late) failed at ") and "with exit status 4.\n\nCause: unknown" in text
    assert list(explained(machine)) == ["cause", "summary", "evidence", "fixes", "location"]


def test_what_cannot_be_explained_is_refused(machine):
    machine.batch(["true"]).succeeds()
    machine.elbowroom("explain", "--job", "1").is_refused("no job of batch 1 has failed")
    machine.elbowroom("explain", "--job", "2").is_refused("job 2 has not failed", "finished")
    machine.elbowroom("explain", "--job", "3").is_refused("there is no job 3")
    machine.elbowroom("explain", "--job", "two").is_refused("not a job's id")
    machine.elbowroom("explain", "--job", "2", "a.log").is_refused("one or the other")
    machine.elbowroom("explain", "2").is_refused("job 2 has not failed")
    (machine.work / "2").write_text("a log that is named like a job\n")
    assert "--job 2" in machine.elbowroom("explain", "2").succeeds().err


def test_a_batch_stands_for_its_failure_and_a_log_is_explained(machine):
    machine.batch(["true", "echo 'CUDA error: no kernel image is available for execution' >&2; exit 1"]).end()
    assert "failed: arch-mismatch" in machine.log(3)
    found = explained(machine, 1)
    assert (found["cause"], found["evidence"][0]["line"]) == ("arch-mismatch", 1)


def test_a_job_that_never_started_says_why(machine):
    machine.holder(7000)
    machine.run("--vram", "4G", "--max-wait", "0.2s", "true").end()
    found = explained(machine)
    assert "--max-wait" in evidence(found) and "driver call" not in found["summary"]


def test_a_cancelled_job_was_killed_by_us(machine):
    job = machine.holder(100)
    machine.elbowroom("cancel", "1").succeeds()
    assert "failed" not in job.end().err
    found = explained(machine, 1)
    assert gist(found) == ("killed", "Certain", None) and "cancel" in found["summary"]


def test_a_job_whose_supervisor_was_killed_keeps_its_record(machine):
    os.kill(recorded_holder(machine).pid, signal.SIGKILL)
    machine.job(1, "lost")
    found = explained(machine)
    assert gist(found) == ("killed", "Certain", None) and "it last held 2.9 GiB of 8.0 GiB" in evidence(found)


def test_a_job_that_was_lost_in_a_reboot_says_so_from_its_record(machine):
    recorded_holder(machine)
    places = machine.places
    machine.kill_everything()
    shutil.rmtree(places.runtime)
    before = timeline.read(places.flight(1))
    path = Path(places.flight(1), timeline.FILE)
    path.write_text(path.read_text().replace(before.began.boot, "earlier") + '\n["sample",17\0\0\0')
    with closing(sqlite3.connect(places.store)) as database, database:
        database.execute("UPDATE jobs SET holder = replace(holder, ?, 'earlier')", [before.began.boot])

    found = explained(machine)
    assert gist(found) == ("machine-restarted", "Certain", None)
    assert "last heard of at" in evidence(found) and "it last held 2.9 GiB" in evidence(found)
    assert timeline.read(places.flight(1)).entries[1:-1] == before.entries[1:]
    shutil.rmtree(places.flight(1))
    assert explained(machine, 1)["cause"] == "machine-restarted"
