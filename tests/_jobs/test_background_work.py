"""A job lasts as long as the work that it leaves in the background, and no longer for an idle daemon."""

import os
import re
import shlex
import shutil
import signal
import sys
import time

import pytest
from support.harness import AT_ONCE, MIB, acting, held_until, is_alive, is_stopped, until

GOES_ON = "goes on in"
WORK = shlex.quote(held_until("go") + "; touch done")
TMUX = "tmux -S tmux.sock -f /dev/null"
needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")


def python(code):
    return shlex.join([sys.executable, "-S", "-c", code])


SERVER = python(
    "import socketserver as s; s.TCPServer(('127.0.0.1', 0), s.BaseRequestHandler).serve_forever()"
)


def left_running(job):
    assert job["state"] == "finished" and "left running, as idle" in job["reason"], job
    return [int(pid) for pid in re.findall(r"\(pid (\d+)\)", job["reason"])]


@pytest.fixture
def hasty(machine):
    """Shortens the rule's times, so that a test sees it let go of whatever it would."""
    code = """from elbowroom._jobs import background, idleness
background._SAMPLE_SECONDS = background._LONGEST_SAMPLE_SECONDS = 0.1
idleness.DAEMON_SECONDS, idleness.POLLING_SECONDS, idleness.EARLY_POLLING_SECONDS = 0.5, 1, 1"""
    machine.environ |= machine.customised("hasty", code)


def stays(job):
    """Checks that an attached job outlasts the times of `hasty`."""
    job.says(GOES_ON)
    time.sleep(2.5)
    assert job.status is None, job


@pytest.mark.parametrize(
    "line",
    [
        f"nohup sh -c {WORK} >/dev/null 2>&1 &",
        f"setsid -f env -i TEST_MACHINE=$TEST_MACHINE sh -c {WORK}",
        f"echo | tee >(sh -c {WORK}) >/dev/null",
        pytest.param(f"{TMUX} new -d {WORK}", marks=needs_tmux),
    ],
    ids=["nohup", "setsid", "tee", "tmux"],
)
def test_run_lasts_as_long_as_the_work(machine, line):
    job = machine.run("bash", "-c", line).says(GOES_ON)
    machine.job(1, "running", "its command has ended")
    machine.touch("go")
    job.succeeds()
    assert (machine.work / "done").exists() and not machine.leftovers()


@pytest.mark.parametrize("flags", [(), ("--detach",)])
def test_wait_after_and_resume_go_by_the_work(machine, flags):
    (machine.work / "launch.sh").write_text(f"nohup sh -c {WORK} &\n")
    batch = machine.batch(["bash launch.sh"], *flags)
    machine.job(2, "running", "its command has ended")
    machine.elbowroom("cancel", "2").succeeds()
    assert batch.end().status == int(not flags) and (GOES_ON in batch.err) == (not flags)
    until(lambda: not machine.leftovers(), machine.leftovers)

    machine.batch(["bash launch.sh"], "--resume", *flags)
    machine.job(4, "running", "its command has ended")
    follower = machine.detach("--after", "4", "test", "-e", "done")
    waiting = machine.elbowroom("wait", "4", str(follower))
    machine.kill_governor()
    machine.job(follower, "queued")
    machine.touch("go")
    waiting.succeeds()
    assert "1 skipped" in machine.batch(["bash launch.sh"], "--resume").succeeds().err


def test_background_work_is_governed(machine):
    step = acting("need:5000", "sleep:0.5")
    machine.run("bash", "-c", f"for i in 1 2 3; do {step} && echo $i >> done & done").succeeds()
    assert sorted((machine.work / "done").read_text().split()) == ["1", "2", "3"]
    assert machine.job(1)["peak_bytes"] > 5000 * MIB


@pytest.mark.parametrize(
    "work",
    [
        "sleep 600; true",
        python("import time; time.sleep(600)"),
        python("import asyncio; asyncio.run(asyncio.sleep(600))"),
        python("import threading; threading.Timer(600, print).start()"),
        python("import socket, time; s = socket.create_server(('127.0.0.1', 0)); time.sleep(600)"),
        "while :; do head -c 200000 /dev/zero > download; sleep 0.1; done",
        "kill -STOP $BASHPID",
        acting("need:1", "work:600"),
    ],
    ids=["sleep", "time.sleep", "asyncio", "timer", "listening", "writing", "stopped", "gpu"],
)
def test_work_that_uses_little_cpu_is_not_idle(machine, hasty, work):
    stays(machine.run("bash", "-c", f"({work}) & setsid -f {SERVER}"))


def test_work_that_waits_for_gpu_memory_or_is_parked_is_not_idle(machine, hasty):
    holder = machine.holder(6000, "--idle-after", "never")
    step = acting("need:100", "touch:has", "await:go", "need:6000", "touch:done")
    job = machine.run(*AT_ONCE, "bash", "-c", f"{step} & until [ -e has ]; do sleep 0.05; done; read a; true")
    machine.has("has")
    machine.elbowroom("park", "2").succeeds()
    stays(job.tell(""))
    machine.touch("go")
    machine.elbowroom("unpark", "2").succeeds()
    machine.job(2, "blocked")
    stays(job)
    holder.succeeds()
    job.succeeds()
    assert (machine.work / "done").exists()


@pytest.mark.parametrize("verb", ["run --after 1 true", "wait 1"])
def test_a_command_that_waits_for_another_job_is_not_idle(machine, hasty, verb):
    holder = machine.holder(100)
    job = machine.run(*AT_ONCE, "bash", "-c", f"elbowroom {verb} &")
    stays(job)
    holder.succeeds()
    job.succeeds()


@pytest.mark.parametrize(
    "daemon",
    [
        pytest.param(
            "ssh-agent -a agent", marks=pytest.mark.skipif(not shutil.which("ssh-agent"), reason="needs it")
        ),
        pytest.param(f"{TMUX} new -d sh", marks=needs_tmux),
        f"{SERVER} &",
        python("import multiprocessing as m, signal; pool = m.Pool(2); signal.pause()") + " &",
        "sleep 600 &",
    ],
    ids=["ssh-agent", "tmux", "server", "pool", "sleep"],
)
def test_an_idle_daemon_is_left_alive_and_named_and_holds_no_batch(machine, daemon):
    (machine.work / "launch.sh").write_text(daemon)
    batch = machine.batch(["bash launch.sh", "true"], "--jobs", "1").succeeds()
    assert "2 finished." in batch.err and "left running, as idle" in batch.err
    assert all(map(is_alive, left_running(machine.job(2))))


def test_a_monitor_that_polls_is_left_alive_in_the_end(machine, hasty):
    machine.run("bash", "-c", "while :; do date >> log; sleep 0.3; done & true").succeeds()
    assert is_alive(left_running(machine.job(1))[0])


@pytest.mark.parametrize(
    ("flags", "env"), [((), {"ELBOWROOM_IDLE_AFTER": "1s"}), (("--idle-after", "1s"), {})]
)
def test_an_idle_daemon_that_holds_gpu_memory_stays_governed_as_a_job_of_its_own(machine, flags, env):
    os.mkfifo(machine.work / "requests")
    line = f"{acting('need:6000', 'write:kept', '-')} <> requests &"
    first = machine.run(*flags, "bash", "-c", line, env=env).succeeds()
    [pid] = left_running(machine.job(1))
    assert machine.job(2, "running")["peak_bytes"] > 6000 * MIB
    machine.actor("need:6000").succeeds()
    machine.job(2, "parked")
    (machine.work / "requests").write_text("read\nexit:0\n")
    until(lambda: not is_alive(pid) and machine.states() == ["finished"] * 2)
    assert "read kept" in first.out


@needs_tmux
def test_a_later_command_in_a_tmux_server_that_was_left_is_a_job_of_its_own(machine, hasty):
    machine.run("sh", "-c", f"{TMUX} new -d sh").succeeds()
    machine.shell(f"{TMUX} new -d {shlex.quote(acting('need:100', 'await:go'))}").succeeds()
    assert "actor.py" in machine.job(2, "running")["command"]
    machine.touch("go")
    until(lambda: machine.states() == ["finished"])


@needs_tmux
@pytest.mark.parametrize("handing", ["new -d {}", "send-keys -t old {} Enter"], ids=["new", "send"])
def test_work_that_is_handed_to_a_running_tmux_server_is_waited_for_but_never_signalled(machine, handing):
    machine.shell(f"{TMUX} new -d -s old sh; {TMUX} new -d 'sleep 600; true'; sleep 0.1").succeeds()
    (machine.work / "launch.sh").write_text(f"{TMUX} " + handing.format(shlex.quote(f"sh -c {WORK}")))
    job = machine.run("sh", "launch.sh").says(GOES_ON)
    machine.touch("go")
    assert "tmux does not report" in job.succeeds().err and (machine.work / "done").exists()

    for name in ("go", "done"):
        (machine.work / name).unlink()
    machine.run("sh", "launch.sh").says(GOES_ON)
    machine.elbowroom("cancel", "2").succeeds()
    machine.touch("go")
    machine.has("done")


@pytest.mark.parametrize(
    ("ending", "status", "reason"),
    [("exit 3", 3, "sh exited with status 3"), ("kill -9 $$", 137, "sh was ended by SIGKILL")],
)
def test_a_background_process_that_fails_fails_the_job_once_the_rest_has_ended(
    machine, ending, status, reason
):
    job = machine.run(
        "sh", "-c", f"sh -c '{held_until('fail')}; {ending}' & echo $! > pid; sh -c {WORK} &"
    ).says(GOES_ON)
    machine.touch("fail")
    until(lambda: not is_alive(int((machine.work / "pid").read_text())))
    machine.touch("go")
    assert job.end().status == status and (machine.work / "done").exists()
    machine.job(1, "failed", reason)


def test_work_that_cannot_even_begin_fails_the_job(machine):
    assert machine.run("sh", "-c", "(sleep 0.3; exit 4) &").end().status == 4


def test_a_helper_that_the_command_kills_does_not_fail_the_job(machine):
    helper = "trap 'sleep 0.2; exit 143' TERM; touch up; while :; do sleep 0.05; done"
    machine.run("sh", "-c", f"({helper}) & until [ -e up ]; do sleep 0.05; done; kill $!").succeeds()


@pytest.mark.parametrize(("ending", "status"), [("kill $helper", 0), (":", 143)])
def test_an_idle_helper_may_be_killed_later_by_the_job_itself(machine, ending, status):
    job = machine.run("sh", "-c", f"sleep 600 & helper=$!; echo $! > pid; ({held_until('go')}; {ending}) &")
    job.says("the job ends by itself 1 h 0 min after its last work")
    machine.touch("go")
    if status:
        os.kill(int((machine.work / "pid").read_text()), signal.SIGTERM)
    assert job.end().status == status
    machine.job(1, "failed" if status else "finished", "sleep was ended by SIGTERM")


def test_the_work_of_a_command_that_failed_goes_on(machine):
    job = machine.run("sh", "-c", f"sh -c {WORK} & exit 5").says(GOES_ON)
    machine.touch("go")
    assert job.end().status == 5 and (machine.work / "done").exists()


def test_a_command_that_is_killed_takes_its_workers_with_it(machine):
    job = machine.run("sh", "-c", f"sh -c {WORK} & kill -9 $$")
    assert job.end().status == 137 and "was ended, and with it" in job.err
    assert not machine.leftovers()


def test_a_timeout_covers_the_work(machine):
    assert machine.run("--timeout", "1s", "sh", "-c", f"setsid sh -c {WORK} &").end().status == 124
    assert not machine.leftovers()


def test_ctrl_c_ends_the_command_and_a_second_one_its_work(machine):
    job = machine.run("sh", "-c", f"sh -c {WORK} & exec sleep 600")
    machine.has("go.began")
    os.killpg(job.pid, signal.SIGINT)
    job.says("Ctrl-C cancels it")
    os.killpg(job.pid, signal.SIGINT)
    assert job.end().status == 130 and not machine.leftovers()
    machine.job(1, "cancelled", "SIGINT")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_command_that_exits_0_at_sigterm_has_not_finished_if_its_work_is_cut_short(machine, send):
    slow_to_end = shlex.quote(f"trap 'sleep 0.5; exit 143' TERM; {held_until('go')}")
    job = machine.run("sh", "-c", f"trap 'exit 0' TERM; sh -c {slow_to_end} & wait")
    machine.has("go.began")
    send(job.pid, signal.SIGTERM)
    assert job.end().status == 143 and machine.states() == ["cancelled"]


def test_work_under_nohup_outlives_ctrl_z_and_the_terminal(machine):
    (machine.work / "launch.sh").write_text(f"echo $PPID > supervisor; nohup sh -c {WORK} &\n")
    bash = machine.interactive_bash()
    bash.sendline("elbowroom run sh launch.sh")
    bash.expect_exact(GOES_ON)
    bash.sendcontrol("z")
    bash.expect_exact("Stopped")
    bash.sendline("fg")
    until(lambda: not is_stopped(int((machine.work / "supervisor").read_text())))
    bash.close()
    machine.touch("go")
    machine.job(1, "finished")
    assert (machine.work / "done").exists()
