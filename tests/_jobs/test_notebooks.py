"""Real ipykernels on the simulated GPU: their start, their messages, interrupts, and giving way."""

import itertools
import json
import os
import signal
import sys
import time

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from support.harness import ELBOWROOM, PATIENCE_SECONDS
from support.kernels import LAUNCHER, LOAD_ACTOR, UNDER_RUN, Kernel, install_actor

pytestmark = pytest.mark.usefixtures("small_gpu")

GUARDED = f"import elbowroom; assert elbowroom.guard(); {LOAD_ACTOR}"
UNCAPTURED = "--IPKernelApp.capture_fd_output=False"
KEEPING_THE_GIL = "import ctypes; actor.cuda = ctypes.PyDLL('libcuda.so.1')"
# As Colab and editors do, it starts the kernel from a program of its own.
OWN_LAUNCHER = "from ipykernel.kernelapp import IPKernelApp; IPKernelApp.launch_instance()"


@pytest.fixture
def small_gpu(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "1G"
    install_actor(machine)


@pytest.fixture
def start_kernel(machine):
    """Starts a kernel. Unless `first_cell` says otherwise, its cell 1 loads the actor's `act`."""
    kernels, numbers = [], itertools.count()

    def start(*argv, first_cell=LOAD_ACTOR, env=None):
        connection_file = machine.work / f"connection{next(numbers)}.json"
        kernels.append(kernel := Kernel(machine, argv or UNDER_RUN, connection_file, env))
        kernel.await_prompt().run(first_cell).succeeds()
        return kernel

    yield start
    for kernel in kernels:
        kernel.client.stop_channels()


def immovable(machine, mebibytes):
    return machine.holder(mebibytes, "--no-park")


def interrupt(kernel):
    os.killpg(kernel.command.pid, signal.SIGINT)  # as Jupyter does


def test_a_kernel_gives_its_prompt_on_a_full_gpu_and_waits_at_its_first_use(machine, start_kernel):
    holder = immovable(machine, 900)
    kernel = start_kernel(ELBOWROOM, "run", "--vram", "600M", "--", *LAUNCHER)
    assert kernel.run("print(6 * 7)").succeeds().out == "42\n"
    cell = kernel.run("x = 1\nact('need:500')").says("elbowroom: cell 3, line 2: job 2 ")
    holder.succeeds()
    assert "took 500" in cell.succeeds().out
    assert kernel.messages() == cell.messages and len(cell.messages) == 1
    assert "job 1 (actor.py) holds" in cell.streams["stderr"]


def test_a_kernelspec_that_wraps_any_launcher_starts_beside_a_job_that_is_alone(machine):
    holder = machine.holder(100, "--alone")
    (machine.work / "own.py").write_text(OWN_LAUNCHER)
    argv = [ELBOWROOM, "run", "--", sys.executable, "own.py", "-f", "{connection_file}"]
    (folder := machine.work / "kernels" / "governed").mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "", "language": "python"}))
    manager = KernelManager(
        kernel_name="governed",
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(folder.parent)]),
        connection_file=str(machine.work / "connection"),
    )
    manager.start_kernel(env=machine.environ, cwd=str(machine.work))
    client = manager.client()
    try:
        client.wait_for_ready(PATIENCE_SECONDS)
        client.execute(f"{LOAD_ACTOR}; act('need:100')")
        machine.job(2, "blocked", because="job 1 (actor.py)")
        manager.interrupt_kernel()
        while (reply := client.get_shell_msg(timeout=PATIENCE_SECONDS))["msg_type"] != "execute_reply":
            pass
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        holder.succeeds()
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    machine.job(2, "finished")


def test_a_server_is_no_duplicate_and_reserves_nothing_before_it_uses_the_gpu(machine):
    (machine.work / "jupyter").write_text("#!/bin/sh\necho serving\nread line\n")
    (machine.work / "jupyter").chmod(0o755)
    for _ in range(2):
        machine.shell("elbowroom run --vram 900M -- ./jupyter lab < /dev/stdin").prints("serving")
    machine.actor("need:900", flags=("--vram", "950M")).succeeds()


@pytest.mark.parametrize(
    ("argv", "first_cell"),
    [
        (UNDER_RUN, LOAD_ACTOR),
        ((*UNDER_RUN, UNCAPTURED), f"{LOAD_ACTOR}; {KEEPING_THE_GIL}"),
        ((sys.executable, "-c", OWN_LAUNCHER), GUARDED),
    ],
    ids=["run", "uncaptured stderr and a call that keeps the GIL", "guard"],
)
def test_each_cell_that_waits_says_so_once_while_it_waits(machine, start_kernel, argv, first_cell):
    holder = immovable(machine, 700)
    kernel = start_kernel(*argv, first_cell=first_cell)
    for number in (2, 3):
        cell = kernel.run("\nact('open')\nact('need:600')\nact('free')").says("is waiting for 600 MiB")
        holder.tell("free")
        assert "took 600" in cell.succeeds().out
        assert len(cell.messages) == 1 and f"on GPU 0 at cell {number}, line 3" in cell.messages[0], cell
        holder.tell("need:700", f"say:round {number}").prints(f"round {number}")
    assert len(kernel.messages()) == 2


def test_two_kernels_of_one_server_each_see_their_own_wait(machine, start_kernel):
    holder = immovable(machine, 700)
    # The first is the job's command, and starts the second inside that job, as a server would.
    first = start_kernel()
    os.mkfifo(machine.work / "command")
    first.run("import subprocess; child = subprocess.Popen(['sh', 'command'])").succeeds()
    second = start_kernel("sh", "-c", 'echo exec "$@" > command; sleep 600', "sh", *LAUNCHER)
    cells = [first.run("act('need:400')").says("400 MiB"), second.run("act('need:500')").says("500 MiB")]
    assert len(machine.peek()["jobs"]) == 2
    holder.succeeds()
    assert [len(cell.succeeds().messages) for cell in cells] == [1, 1]


def test_a_widgets_message_does_not_take_the_cells_output(machine, start_kernel):
    holder = immovable(machine, 700)
    kernel = start_kernel()
    elsewhere = "threading.Thread(target=get_ipython().set_parent, args=[{'header': {'msg_id': 'widget'}}])"
    cell = kernel.run(f"import threading; (thread := {elsewhere}).start(); thread.join(); act('need:600')")
    cell.says("is waiting for 600 MiB")
    holder.succeeds()
    cell.succeeds()


def test_a_rescue_and_a_failure_name_the_cell(machine, start_kernel):
    (machine.work / "model.py").write_text("import actor\ndef load():\n    actor.act('take:5000')\n")
    kernel = start_kernel()
    rescued = kernel.run("act('cache:700')\nact('need:600')").succeeds()
    assert len(rescued.messages) == 1
    assert rescued.messages[0].startswith("elbowroom: cell 2, line 2: CUDA ran out of GPU memory")
    assert "was rescued" in rescued.messages[0]
    places = {
        "import model\n\nmodel.load()": "model.py:3, from cell 3, line 3",
        "def f():\n    act('take:5000')\nf()": "cell 4, line 2",
        "f()": "cell 4, line 2, from cell 5, line 1",
        "%%time\n\nx = 1\nact('take:5000')": "cell 6, line 4",
        "import asyncio; await asyncio.sleep(0)\nact('take:5000')": "cell 7, line 2",
    }
    for code, place in places.items():
        failed = kernel.run(code).succeeds()
        assert "refused 5000" in failed.out and len(failed.messages) == 1, failed
        assert failed.messages[0].startswith(f"elbowroom: {place}: CUDA ran out of GPU memory")
    assert len(kernel.messages()) == 1 + len(places)


def test_a_cell_is_named_where_the_gil_cannot_be_lent(start_kernel):
    kernel = start_kernel()
    kernel.run("act('open')").succeeds()
    busy = "import threading, time; threading.Thread(target=lambda: time.sleep(600), daemon=True).start()"
    kernel.run(f"{busy}; {KEEPING_THE_GIL}; import actor").succeeds()
    kernel.run(
        "block = ctypes.c_void_p()\nactor.cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(5 << 30))"
    )
    [message] = kernel.messages()
    assert message.startswith("elbowroom: cell 4, line 2: CUDA ran out of GPU memory")


def test_overflow_is_announced_in_the_cell(machine, start_kernel):
    machine.holder(100)
    machine.elbowroom("park", "1").succeeds()  # its context stays, and is what the kernel lacks
    kernel = start_kernel()
    cell = kernel.run("act('need:500')\nact('need:500')").succeeds()
    [message] = (each for each in kernel.messages() if "host RAM" in each)
    assert message in cell.messages and message.startswith("elbowroom: cell 2, line 2: ")


def test_news_of_an_idle_kernel_stays_out_of_its_cells(machine, start_kernel):
    kernel = start_kernel()
    later = "lambda: [act('await:go'), actor.cuda.cuCtxSetCurrent(actor.context), act('take:5000')]"
    kernel.run(
        f"act('need:600'); act('stamp'); import threading; threading.Thread(target={later}).start()"
    ).succeeds()
    machine.elbowroom("park", "1").succeeds()
    machine.elbowroom("unpark", "1").succeeds()
    machine.touch("go")
    kernel.command.says("elbowroom: cell 2, line 1: CUDA ran out of GPU memory")
    assert "intact" in kernel.run("act('verify')").succeeds().out
    assert kernel.messages() == []


def test_each_cell_of_a_kernel_that_was_parked_by_hand_says_so(machine, start_kernel):
    kernel = start_kernel()
    kernel.run("act('need:600'); act('stamp')").succeeds()
    for _ in range(2):
        machine.elbowroom("park", "1").succeeds()
        cell = kernel.run("act('verify')").says("it is parked until `elbowroom unpark 1`")
        machine.elbowroom("unpark", "1").succeeds()
        assert "intact" in cell.succeeds().out


@pytest.mark.parametrize("wait", ["first use", "allocation", "restore"])
def test_an_interrupt_ends_a_wait_and_leaves_the_kernel_usable(machine, start_kernel, wait):
    kernel = start_kernel(ELBOWROOM, "run", *["--vram", "600M"] * (wait == "first use"), "--", *LAUNCHER)
    if wait != "first use":
        kernel.run(f"act('need:{600 if wait == 'restore' else 100}'); act('stamp')").succeeds()
    if wait == "restore":
        machine.elbowroom("park", "1").succeeds()
    holder = immovable(machine, 800)
    if wait == "restore":
        machine.elbowroom("unpark", "1")
    cell = kernel.run("act('verify')" if wait == "restore" else "act('need:300')").says("is waiting")
    interrupt(kernel)
    assert cell.ends().error == "KeyboardInterrupt", cell
    assert kernel.run("print(6 * 7)").succeeds().out == "42\n"
    holder.succeeds()
    time.sleep(1.1)  # for so long, an interrupt also ends the waits that follow it
    # The interrupt may have come between the actor's making a context and its using it.
    again = "actor.context = actor.ctypes.c_void_p(); act('need:100'); act('free'); act('verify')"
    assert "took 100\nfreed\nintact" in kernel.run(again).succeeds().out


@pytest.mark.parametrize("how", ["run", "guard", "enable"])
def test_a_kernel_answers_beside_a_training_that_does_not_fit_with_it(machine, start_kernel, how):
    kernel = {
        "run": lambda: start_kernel(),
        "guard": lambda: start_kernel(*LAUNCHER, first_cell=GUARDED),
        "enable": lambda: start_kernel(
            "bash", "-c", 'eval "$(elbowroom enable --print)"; exec "$@"', "-", *LAUNCHER
        ),
    }[how]()
    kernel.run("act('need:700'); act('stamp')").succeeds()
    machine.status()  # a standalone kernel becomes job 1 once there is a governor
    machine.job(1, "running")
    training = machine.actor("need:700", "stamp", "need:2", "work-until:done", "free", "verify").prints(
        "took 2"
    )
    for _ in range(2):
        assert machine.job(1, "parked", because="giving way to job 2 (actor.py)")["gives_way_to"] == [2]
        assert kernel.run("act('verify')").succeeds().out == "intact\n"
        assert training.status is None
    machine.touch("done")
    assert "intact" in training.succeeds().out
    assert all("is waiting" in message for message in kernel.messages())  # as it may on a busy machine


def test_memory_names_the_cell_that_holds_it(machine, start_kernel):
    kernel = start_kernel()
    kernel.run("act('need:8')").succeeds()
    kernel.run("pass\nact('need:300')").succeeds()
    assert "cell 3, line 2     300 MiB" in machine.elbowroom("memory").succeeds().out
