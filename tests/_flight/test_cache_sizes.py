"""A process measures its caches when its shared page asks. The test stands in for the governor."""

import socket
import sys
import textwrap
from pathlib import Path

import pytest
from support.harness import GIB, MIB, until

from elbowroom._cuda import simulator
from elbowroom._cuda.shared_page import SharedPage
from elbowroom._model.shim_enums import Answer
from elbowroom._platform import native

FAKES = Path(__file__).parents[1] / "_runtime/programs"
PYTORCH = """
    figures = dict(reserved_bytes=900 << 20, active_bytes=300 << 20, inactive_split_bytes=100 << 20)
    stats = {name: {"all": {"current": value}} for name, value in figures.items()}
    Torch(0)
    sys.modules["torch.cuda"].memory_stats_as_nested_dict = lambda gpu: say("asked", gpu) or stats
"""
CUPY = "cupy(0).free_bytes = lambda: 64 << 20"


@pytest.fixture
def start(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(machine.work)

    def start(*parts):
        body = "\n".join(map(textwrap.dedent, parts))
        script = f"from fakes import *\nenter()\n{body}\nsay('ready')\nfor line in sys.stdin: exec(line)"
        links = native.links(str(tmp_path), str(simulator.libraries() / "libcuda.so.1"))
        environ = {"LD_LIBRARY_PATH": links, "PYTHONPATH": str(FAKES), "_ELBOWROOM_JOB": "1:bell"}
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bell:
            bell.bind("bell")
            job = machine.spawn(
                sys.executable, "-c", script, env=environ | simulator.environment([GIB], tmp_path)
            )
            shared_page = SharedPage(socket.recv_fds(bell, 1, 1)[1][0], 1, job.pid, frozenset())
        shared_page.answer(0, shared_page.read(shared_page.changes()).requests[0].question, Answer.GO)
        return job.prints("ready"), shared_page

    return start


def measured(shared_page):
    shared_page.ask_for_cache_sizes()
    return list(until(shared_page.cached_bytes).values())


def test_the_frameworks_caches_are_added_up_and_only_when_asked(start):
    job, shared_page = start(PYTORCH, CUPY)
    assert (shared_page.cached_bytes(), job.out) == ({}, "ready\n")
    assert measured(shared_page) == [564 * MIB]
    assert job.out == "ready\nasked 0\n"


def test_it_is_unknown_during_a_graph_capture(start):
    job, shared_page = start(CUPY, "stream = ctypes.c_void_p(); cuda.cuStreamCreate(ctypes.byref(stream), 1)")
    assert measured(shared_page) == [64 * MIB]
    job.tell("say('capturing', cuda.cuStreamBeginCapture_v2(stream, 0))").prints("capturing 0")
    shared_page.ask_for_cache_sizes()
    until(lambda: shared_page.cached_bytes() == {})
