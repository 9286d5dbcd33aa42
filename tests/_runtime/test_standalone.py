"""`elbowroom.guard()`: getting in front of the driver, and joining a governor."""

import os
import signal
import sys
from pathlib import Path

import pytest
from _runtime.scripts import GUARD, PROGRAMS, governed, guarded, write
from support.harness import CONTEXT_BYTES, MIB, is_alive, until, without_a_gpu

from elbowroom._cuda import simulator

HOLD = "block(6000); say('holding'); sys.stdin.read()"


def in_the_starter(machine, code):
    """Variables with which the process that starts the governor runs that code first."""
    is_starter = "b'_protocol.starter' in open('/proc/self/cmdline', 'rb').read()"
    folder = machine.customised("site", f"import os\nif {is_starter}: {code}")["PYTHONPATH"]
    return {"PYTHONPATH": f"{folder}:{PROGRAMS}"}


def test_too_late_it_says_what_to_do(machine):
    program = "import ctypes, elbowroom; ctypes.CDLL('libcuda.so.1'); print(elbowroom.guard())"
    job = machine.spawn(sys.executable, "-c", program, env={"LD_LIBRARY_PATH": str(simulator.libraries())})
    assert job.succeeds().out == "False\n"
    assert "<string>:1: RuntimeWarning: elbowroom.guard() is off" in job.err
    assert "before importing torch" in job.err


@without_a_gpu
def test_with_no_driver_it_says_so_and_the_program_goes_on(machine):
    program = "import elbowroom; print(elbowroom.guard())"
    job = machine.spawn(sys.executable, "-c", program, env={"ELBOWROOM_SIMULATE": None}).succeeds()
    assert job.out == "False\n" and "no CUDA driver" in job.err


def test_it_may_be_called_again_and_under_run(machine):
    assert guarded(machine, "say(elbowroom.guard())").succeeds().out == "True\n"
    assert governed(machine, f"{GUARD}; block(100)").succeeds().out == ""
    assert 100 * MIB + CONTEXT_BYTES in [job["peak_bytes"] for job in machine.peek()["jobs"]]


def test_the_drivers_other_name_leads_to_the_shim(machine):
    job = guarded(machine, "say(hasattr(ctypes.CDLL('libcuda.so'), 'elbowroom_join'))")
    assert job.succeeds().out == "True\n"


def test_a_forked_child_is_guarded(machine):
    fork = f"{GUARD}; import os; (pid := os.fork()) and os._exit(os.waitpid(pid, 0)[1])"
    job = machine.spawn(sys.executable, write(machine, fork, "cupy(6000), block(4000)")).succeeds()
    assert job.out == "emptied cupy\n"


def test_two_guarded_scripts_wait_for_each_other(machine):
    first = guarded(machine, HOLD).prints("holding")
    second = guarded(machine, "block(4000)").says("(job.py) is waiting for 3.9 GiB")
    first.succeeds()
    second.succeeds()
    assert len(machine.governors()) == 1


def test_bad_and_misspelt_settings_are_named_and_it_still_waits(machine):
    machine.environ |= {"ELBOWROOM_MAX_WAIT": "10", "ELBOWROOM_URGNT": "1"}
    first = guarded(machine, HOLD).prints("holding").says("none of your settings apply")
    assert "ELBOWROOM_MAX_WAIT" in first.err and "did you mean ELBOWROOM_URGENT?" in first.err
    machine.environ |= {"ELBOWROOM_MAX_WAIT": None, "ELBOWROOM_URGNT": None, "ELBOWROOM_XYZZY": "1"}
    second = guarded(machine, "block(4000)").says("is waiting for 3.9 GiB")
    first.succeeds()
    assert "ELBOWROOM_XYZZY is not a setting, and is ignored" in second.succeeds().err


@pytest.mark.parametrize("text", ['keep = "never"', "not TOML"])
def test_with_settings_that_no_governor_can_start_with_it_still_rescues(machine, text):
    home = Path(machine.environ["ELBOWROOM_HOME"])
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(text)
    job = guarded(machine, "cupy(6000), block(4000); sys.stdin.read()").says("no governor was started")
    assert job.succeeds().out == "emptied cupy\n" and not machine.governors()


def test_a_call_that_fails_before_the_governor_is_up_waits_for_it(machine):
    holder = machine.foreigner("need:6000", "-").prints("took")
    slow = in_the_starter(machine, "import time; time.sleep(3)")
    job = machine.spawn(sys.executable, write(machine, GUARD, "say('began'); block(4000)"), env=slow)
    assert job.prints("began") and not machine.governors()
    job.says("is waiting for 3.9 GiB")
    holder.succeeds()
    job.succeeds()


@pytest.mark.parametrize("fault", ["os._exit(1)", "import time; time.sleep(100)"], ids=["fails", "hangs"])
def test_where_no_governor_can_start_a_call_fails_as_it_would_have(machine, fault):
    machine.foreigner("need:6000", "-").prints("took")
    slow = in_the_starter(machine, fault)
    body = "for _ in range(20): say('got', cuda.cuMemAlloc_v2(result(), size(4000)))"
    job = machine.spawn(sys.executable, write(machine, GUARD, body), env=slow).succeeds()
    assert (job.out, machine.governors()) == ("got 2\n" * 20, [])


def test_the_program_sees_no_child_and_shares_no_descriptor(machine):
    body = """
        sys.stdin.readline()
        try:
            say(os.waitpid(-1, os.WNOHANG))
        except ChildProcessError:
            say("no child", signals)
        os.close(writer), say(os.read(reader, 1))
    """
    before = (
        f"{GUARD}; import os, signal; signals = [];"
        " signal.signal(signal.SIGCHLD, lambda *_: signals.append(1));"
        " reader, writer = os.pipe(); os.set_inheritable(writer, True)"
    )
    job = machine.spawn(sys.executable, write(machine, before, body))
    machine.job(1, "running")
    assert job.tell("").succeeds().out == "no child []\nb''\n"


def test_a_script_that_uses_no_gpu_starts_no_governor(machine):
    machine.spawn(sys.executable, "-c", GUARD).succeeds()
    assert machine.processes() == []


def test_a_waiting_call_replaces_a_governor_that_dies(machine):
    first = guarded(machine, HOLD).prints("holding")
    second = guarded(machine, "block(4000)").says("is waiting")
    killed = machine.kill_governor()
    until(lambda: machine.peek()["governor_pid"] not in (None, killed) and "blocked" in machine.states())
    first.succeeds()
    second.succeeds()


def test_it_is_listed_and_leaves_with_its_process(machine):
    standalone = guarded(machine, HOLD).prints("holding")
    job = until(lambda: [job for job in machine.peek()["jobs"] if job["devices"]])[0]
    assert (job["state"], job["devices"], job["peak_bytes"]) == ("running", [0], 6000 * MIB + CONTEXT_BYTES)
    assert job["command"].endswith("job.py") and machine.peek()["devices"][0]["foreign"] == []
    standalone.succeeds()
    until(lambda: not machine.states())


def test_it_waits_for_a_job_and_says_so(machine):
    holder = machine.holder(6000)
    standalone = guarded(machine, "block(4000)").says("It goes on by itself when there is room.\n")
    assert "elbowroom: job 2 (job.py) is waiting for 3.9 GiB on GPU 0" in standalone.err
    holder.succeeds()
    standalone.succeeds()


def test_a_job_gets_its_cache(machine):
    machine.status()
    standalone = guarded(machine, "cupy(6000); say('holding'); sys.stdin.read()").prints("holding")
    machine.actor("need:4000").succeeds()
    standalone.prints("emptied cupy")


def test_it_outlives_a_governor_and_never_holds_one_up(machine):
    first = machine.status()["governor_pid"]
    standalone = guarded(machine, HOLD).prints("holding")
    machine.job(1, "running")
    os.kill(first, signal.SIGKILL)
    until(lambda: not is_alive(first))
    machine.status()
    machine.job(2, "running")
    assert machine.states() == ["running"]
    assert machine.elbowroom("shutdown").succeeds().err == "elbowroom: the governor has stopped.\n"
    machine.status()
    machine.job(3, "running")
    assert "cancelled" not in machine.elbowroom("shutdown", "--force").succeeds().err
    assert standalone.status is None and standalone.succeeds().err == ""


def test_it_follows_the_settings_for_waiting(machine):
    machine.holder(6000)
    machine.environ["ELBOWROOM_MAX_WAIT"] = "0.3s"
    standalone = guarded(machine, "say('got', cuda.cuMemAlloc_v2(result(), size(4000)))").succeeds()
    assert standalone.out == "got 2\n" and "after --max-wait" in standalone.err
