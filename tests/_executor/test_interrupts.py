"""A signal whose handler raises leaves the executor whole. Handlers need a main thread, and so a program."""

import subprocess
import sys
from pathlib import Path

import pytest

from _executor.helpers import PATIENCE

PRELUDE = """
import faulthandler, os, signal, threading
from elbowroom._executor.interrupts import deferring_signals
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def run(text):
    return subprocess.run(
        [sys.executable, "-c", PRELUDE + text], capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_work_goes_on_wherever_the_signal_lands(name):
    program = Path(__file__).parent / "programs" / "interrupted.py"
    done = subprocess.run([sys.executable, program, name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    interrupted, queued, failed = map(int, done.stdout.split())
    assert interrupted > 100 and queued == failed == 0


def test_each_signal_is_handled_afterwards_though_the_first_raises():
    done = run("""
signal.signal(signal.SIGUSR1, lambda *_: print("second"))
try:
    deferring_signals(lambda: [*map(signal.raise_signal, (signal.SIGINT, signal.SIGUSR1)), print("call")])()
except KeyboardInterrupt:
    print("first", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
""")
    assert done.stdout == "call\nsecond\nfirst True\n"


def test_a_c_librarys_handler_is_put_back():
    done = run("""
faulthandler.register(signal.SIGINT)
deferring_signals(int)()
signal.raise_signal(signal.SIGINT)
""")
    assert done.returncode == 0 and "most recent call first" in done.stderr


def test_a_child_that_another_thread_forks_meanwhile_gets_its_signals():
    done = run("""
def fork():
    if not os.fork():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            os._exit(7)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
thread = threading.Thread(target=fork)
deferring_signals(lambda: thread.start() or thread.join())()
""")
    assert done.stdout == "7\n"


def test_a_thread_that_is_only_taken_for_the_main_one_is_left_alone():
    done = run("""
thread = threading.Thread(target=lambda: print(deferring_signals(abs)(-7)))
real, threading.main_thread = threading.main_thread, lambda: thread
thread.start(), thread.join()
threading.main_thread = real
""")
    assert (done.stdout, done.stderr) == ("7\n", "")


def test_a_signal_as_a_futures_lock_is_taken_does_not_leave_it_held():
    done = run("""
import elbowroom, sys
gate = threading.Event()
future = (ex := elbowroom.Executor(device="cpu")).submit(gate.wait)
def profile(frame, event, _):
    if event == "c_return" and frame.f_code.co_name in ("__enter__", "wait"):
        signal.raise_signal(signal.SIGINT)
try:
    sys.setprofile(profile)
    future.result()
except KeyboardInterrupt:
    gate.set()
ex.shutdown()
print(future.result())
""")
    assert done.stdout == "True\n"
