"""`run --detach` and `batch --detach`."""

import contextlib
import json
import os
import signal
import sqlite3
import stat
import sys
from pathlib import Path

import psutil
import pytest
from support.harness import ACTOR, AT_ONCE, CONTEXT_BYTES, ELBOWROOM, MIB, acting, held_until, is_alive, until

from elbowroom._platform import procfs


def helpers(machine):
    return [each for each in machine.leftovers() if procfs.is_daemon(each.pid)]


def test_it_prints_the_id_alone_and_the_job_is_governed(machine):
    submitted = machine.run("--detach", "--", *ACTOR, "need:300").succeeds()
    assert (submitted.out, submitted.err) == ("1\n", "")
    assert machine.job(1, "finished")["peak_bytes"] == 300 * MIB + CONTEXT_BYTES
    assert machine.log(1) == "opened\ntook 300\n"
    until(lambda: not machine.leftovers())


def test_it_has_the_submitters_surroundings_and_not_the_governors(machine):
    machine.shell(f"trap '' HUP QUIT; ONLY_THE_GOVERNORS=1 {ELBOWROOM} status").succeeds()
    (folder := machine.work / "with space").mkdir()
    probe = (
        "import json, os, resource, signal, sys;"
        "print(json.dumps([os.getcwd(), os.environ['MINE'], 'ONLY_THE_GOVERNORS' in os.environ, os.umask(0),"
        "resource.getrlimit(resource.RLIMIT_NOFILE)[0], os.nice(0), sys.argv[1:], sys.stdin.read(),"
        "signal.getsignal(signal.SIGHUP), sorted(os.listdir('/proc/self/fd'))]))"
    )
    arguments = ["", 'it\'s "$HOME"\n', "\udcff*"]
    line = 'umask 027; ulimit -Sn 321; exec nice -n 1 "$@"'
    command = (ELBOWROOM, "run", "--detach", "--", sys.executable, "-c", probe, *arguments)
    machine.spawn("bash", "-c", line, "-", *command, cwd=folder, env={"MINE": "a\nb \udcfe"}).succeeds()
    machine.job(1, "finished")
    nice = min(os.nice(0) + 1, 19)
    assert json.loads(machine.log(1)) == [
        *(str(folder), "a\nb \udcfe", False, 0o027, 321, nice, arguments, "", signal.SIG_DFL),
        ["0", "1", "2", "3"],
    ]


def test_it_outlives_the_terminal(machine):
    terminal = machine.interactive_bash()
    (machine.work / "jobs.txt").write_text(f"{held_until('go')}\necho second\n")
    terminal.sendline("elbowroom batch --detach --jobs 1 jobs.txt")
    machine.has("go.began")
    terminal.close(force=True)
    machine.touch("go")
    assert machine.wait(1).status == 0
    assert machine.log(3) == "second\n"


def test_the_environment_is_in_one_private_file(machine):
    secret = {"TOKEN": "correct-horse-battery"}
    machine.run("true", env=secret).succeeds()
    machine.wait(machine.detach_batch(["true", "false"], env=secret))
    machine.elbowroom("shutdown").succeeds()
    files = [path for path in machine.home.rglob("*") if path.is_file()]
    [holder] = [path for path in files if b"correct-horse" in path.read_bytes()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (holder, holder.parent)] == [0o600, 0o700]


def test_what_is_refused_leaves_nothing(machine):
    machine.run("--detach", "--vram", "9G", "true").is_refused("--vram 9.0 GiB is more than")
    machine.run("--detach", "nonesuch").is_refused("command not found", status=127)
    machine.batch(["touch ran", "[vram=9G] true"], "--detach").is_refused("jobs.txt:2")
    machine.batch(["true"], "--detach", "--ray", "local").is_refused("--detach", "--ray")
    assert machine.states() == [] and os.listdir(f"{machine.places.state}/tickets") == []


def test_a_duplicate_is_refused_also_far_back_in_the_queue(machine):
    machine.detach_batch([f"sleep {600 + n}" for n in range(50)], "--jobs", "1")
    machine.run("--detach", "sleep", "649").is_refused("job 51 (sleep) is already queued")
    assert machine.job(51)["reason"] == "older jobs of its batch go first"


def test_status_json_keeps_a_command_that_looks_like_its_own_json(machine):
    line = """: ', {"id": 1}' '[{"index": 0}]'"""
    machine.wait(machine.detach_batch([line]))
    assert machine.status()["jobs"][0]["command"] == line


def test_status_of_a_long_queue(machine):
    machine.detach_batch([f"sleep {600 + n}" for n in range(200)], "--jobs", "1")
    machine.job(2, "running")
    table = machine.elbowroom("status").succeeds().out
    assert "lists 169 more jobs" in table and "1 running, 199 queued" in table
    assert [job["id"] for job in machine.status()["jobs"]] == list(range(2, 202))


def test_a_queued_job_has_no_process(machine):
    holder = machine.holder(100, "--alone")
    machine.detach_batch([f"echo {n}" for n in range(40)])
    machine.job(3, "queued", "to itself")
    assert len(until(lambda: helpers(machine))) == 1  # the watchdog
    holder.succeeds()
    assert machine.wait().status == 0
    until(lambda: not machine.leftovers())


def test_a_queue_with_nothing_running_gets_a_new_governor(machine):
    foreigner = machine.foreigner("need:7000", "-").prints("took")
    number = machine.detach("--vram", "4G", "echo", "ran")
    for _ in range(2):
        machine.job(number, "queued", "not started through elbowroom")
        until(lambda: any(each.net_connections("unix") for each in helpers(machine)))
        machine.kill_governor()
    foreigner.succeeds()
    machine.job(number, "finished")
    assert machine.log(number) == "ran\n"


def test_a_job_that_restarted_a_governor_does_not_take_its_supervisors_along(machine):
    first = machine.holder(100)
    machine.kill_governor()
    machine.job(1, "running")
    number = machine.detach(*AT_ONCE, "sh", "-c", held_until("go"))
    machine.has("go.began")
    machine.kill_governor()
    until(lambda: any(each.ppid() == first.pid for each in helpers(machine)))
    assert "background" not in first.succeeds().err
    machine.touch("go")
    assert machine.wait(number).status == 0


def test_a_job_submitted_from_inside_another_outlives_it(machine):
    machine.run("elbowroom", "run", "--detach", *AT_ONCE, "sh", "-c", held_until("go")).succeeds()
    machine.touch("go")
    assert machine.wait(2).status == 0


@pytest.mark.parametrize(
    ("gone", "words", "status"),
    [("directory", "cannot enter its directory", 125), ("program", "not found", 127)],
)
def test_what_has_gone_meanwhile_fails_that_job_alone(machine, gone, words, status):
    holder = machine.holder(100, "--alone")
    (folder := machine.work / "directory").mkdir()
    (program := machine.work / "program").symlink_to("/bin/true")
    first, second = machine.detach(program, cwd=folder), machine.detach("true")
    folder.rmdir() if gone == "directory" else program.unlink()
    holder.succeeds()
    assert machine.job(first, "failed", words)["exit_code"] == status
    assert words in machine.log(first) and machine.wait(second).status == 0


def test_a_timeout_is_for_each_job(machine):
    machine.wait(machine.detach_batch(["sleep 600", "[timeout=1h] sleep 0.6"], "--timeout", "0.3s"))
    assert [(job["state"], job["exit_code"]) for job in machine.peek()["jobs"]] == [
        ("failed", 124),
        ("finished", 0),
    ]


def test_wait_lines_and_background_lines(machine):
    lines = ["(sleep 0.3; echo a >> order) &", "echo a >> order; false", "wait", "echo b >> order"]
    assert machine.wait(machine.detach_batch(lines, *AT_ONCE)).status == 1
    assert (machine.work / "order").read_text() == "a\na\nb\n"


def test_a_pipe_is_read_to_its_end(machine):
    batch = machine.elbowroom("batch", "--detach", "-").tell("echo one").tell("echo two").succeeds()
    assert batch.out == "1\n" and "2 finished" in machine.wait(1).err


def test_resume_skips_what_finished(machine):
    lines = ["echo once >> ran", "test -e mended"]
    machine.wait(machine.detach_batch(lines))
    machine.touch("mended")
    assert "finished: 1 finished." in machine.wait(machine.detach_batch(lines, "--resume")).err
    done = machine.batch(lines, "--detach", "--resume").succeeds()
    assert done.out == "" and "has finished already" in done.err
    assert (machine.work / "ran").read_text() == "once\n"


def test_a_restartable_job_is_run_again_by_the_same_supervisor(machine):
    older = machine.holder(4000, "--no-park")
    line = f"echo run >> runs; {acting('need:3000', 'touch:holds', 'need:3000')}"
    number = machine.detach(*AT_ONCE, "--restartable", "--no-park", "sh", "-c", line)
    machine.has("holds")
    older.tell("need:3000").succeeds()
    assert machine.wait(number).status == 0
    assert (machine.work / "runs").read_text() == "run\nrun\n"
    machine.holder(100, "--no-park")  # its rerun does not need the GPU to itself
    again = int(machine.elbowroom("rerun", str(number)).succeeds().out)
    assert machine.wait(again).status == 0
    machine.elbowroom("shutdown", "--force").succeeds()
    with contextlib.closing(sqlite3.connect(Path(machine.places.state, "store.sqlite"))) as store:
        [(spec,)] = store.execute("SELECT spec FROM jobs WHERE id = ?", [again])
    assert [json.loads(spec)[key] for key in ("alone", "restartable", "before_restart")] == [
        False,
        True,
        None,
    ]


def test_shutdown_refuses_and_then_cancels(machine):
    machine.detach_batch([f"echo $$ > pid; {held_until('go')}", *["touch ran"] * 40], "--jobs", "1")
    machine.has("go.began")
    machine.elbowroom("shutdown").is_refused("still needed by batch 1")
    assert "cancelled 41 jobs" in machine.elbowroom("shutdown", "--force").succeeds().err
    until(lambda: not machine.processes())
    assert not is_alive(int(Path(machine.work / "pid").read_text()))
    assert "was cancelled: 41 cancelled" in machine.wait(1).err and not (machine.work / "ran").exists()


def test_the_governor_reaps_its_supervisors(machine):
    machine.wait(machine.detach_batch(["true"] * 3))
    until(lambda: not psutil.Process(machine.peek()["governor_pid"]).children())
