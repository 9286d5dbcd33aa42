"""What differs on Windows. `.ci/windows` runs it under Wine, with two simulated GPUs of 1 GiB."""

import json
import signal
import subprocess
import sys

import pytest

import elbowroom

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it is for Windows: see .ci/windows")
GIB = 1 << 30


def command(*arguments, text=""):
    argv = [sys.executable, "-m", "elbowroom", *arguments]
    return subprocess.run(argv, input=text, capture_output=True, text=True)


def test_available_reads_the_gpus_and_the_host():
    assert elbowroom.available("cuda:1") == GIB
    assert elbowroom.available("cpu") > 0


def test_ctrl_c_is_handled_after_the_executors_own_call():
    from elbowroom._executor.interrupts import deferring_signals

    steps = []

    @deferring_signals
    def call():
        signal.raise_signal(signal.SIGINT)
        steps.append("ended")

    with pytest.raises(KeyboardInterrupt):
        call()
    assert steps == ["ended"]


def test_explain_reads_a_log():
    done = command(
        "explain", "--json", "-", text="RuntimeError: CUDA error: device-side assert triggered\r\n"
    )
    assert json.loads(done.stdout)["cause"] == "device-assert"


def test_doctor_checks_the_driver_and_a_gpu():
    done = command("doctor", "--json")
    found = {(each["check"], each["gpu"]): each["status"] for each in json.loads(done.stdout)["findings"]}
    assert [found["driver", None], found["cuda", None], found["context", 0]] == ["ok"] * 3
    assert (found["shim", None], done.returncode) == ("skipped", 0)


def test_jobs_are_refused_with_the_way_out():
    done = command("run", "python")
    assert done.returncode == 125 and "WSL" in done.stderr


def test_handles_go_through_every_tier_and_both_gpus():
    """It comes last, since its contexts stay, and `doctor` tries only a GPU that is free."""
    from _executor.programs import graphs, stand_ins

    assert graphs.check_on_all_devices(stand_ins.OnTheGpus(None)) == {"pinned", "pageable", "disk"}
