"""`elbowroom.guard()`: getting in front of the driver, and joining a governor."""

import os
import signal
import sys

from _runtime.scripts import GUARD, governed, guarded, write
from support.harness import CONTEXT_BYTES, MIB, is_alive, until, without_a_gpu

from elbowroom._cuda import simulator

HOLD = "block(6000); say('holding'); sys.stdin.read()"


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
    assert [job["peak_bytes"] for job in machine.peek()["jobs"]] == [100 * MIB + CONTEXT_BYTES]


def test_the_drivers_other_name_leads_to_the_shim(machine):
    job = guarded(machine, "say(hasattr(ctypes.CDLL('libcuda.so'), 'elbowroom_join'))")
    assert job.succeeds().out == "True\n"


def test_a_forked_child_is_guarded(machine):
    fork = f"{GUARD}; import os; (pid := os.fork()) and os._exit(os.waitpid(pid, 0)[1])"
    job = machine.spawn(sys.executable, write(machine, fork, "cupy(6000), block(4000)")).succeeds()
    assert job.out == "emptied cupy\n"


def test_without_a_governor_it_starts_none_and_never_waits(machine):
    machine.foreigner("need:6000", "-").prints("took")
    job = guarded(machine, "say('got', cuda.cuMemAlloc_v2(result(), size(4000)))").succeeds()
    assert (job.out, machine.governors()) == ("got 2\n", [])


def test_it_joins_a_governor_that_starts_later_and_leaves_with_its_process(machine):
    standalone = guarded(machine, HOLD).prints("holding")
    machine.status()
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
