"""A cluster of one node, with the machine's first GPU."""

import contextlib
import json
import shlex
import sys

import pynvml
import pytest

from _ray.nodes import PROGRAMS, Cluster

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("ray")
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as one:
        one.add("real", None, cpus=4)
        yield one


def test_a_batch_whose_peaks_collide_finishes(desk):
    pynvml.nvmlInit()
    free_mib = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free >> 20
    training = [sys.executable, "-m", "elbowroom._cli.demo.training"]
    lines = [shlex.join([*training, str(seed), "64", str(free_mib * 6 // 10), "6"]) for seed in (1, 2, 3)]
    assert "3 finished" in desk.batch(lines, "--ray", "auto").succeeds().err
    assert [desk.log(job).split()[-1] for job in (2, 3, 4)] == ["21", "42", "63"]


def test_pytorch_tasks_and_an_executor_finish(cluster, desk):
    pytest.importorskip("torch")
    program = desk.spawn(sys.executable, PROGRAMS / "torch_work.py").succeeds()
    assert json.loads((desk.work / "seen.json").read_text()) == {"tasks": [1, 2, 3], "executor": [1, 2, 3]}
    assert "guard() is off" not in program.err
    jobs = [job for job in cluster.nodes["real"].peek()["jobs"] if job["command"] == "peak"]
    assert len(jobs) == 3 and all(job["peak_bytes"] > 1 << 30 for job in jobs), jobs
