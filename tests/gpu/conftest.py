"""Fixtures for the tests that need a real GPU to themselves."""

import contextlib
import fcntl
import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))

from harness import Gpu, Stage

pytest.register_assert_rewrite("gpu.gpu_harness")


@pytest.fixture(scope="session")
def open_stage(tmp_path_factory):
    """Opens a stage on the real GPU, for one scenario at a time even among pytest-xdist's workers."""
    gpu = Gpu()
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent

    @contextlib.contextmanager
    def opened():
        with open(shared / "gpu.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with Stage(gpu) as stage:
                yield stage

    return opened


@pytest.fixture
def stage(open_stage):
    with open_stage() as stage:
        yield stage


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Attach to a failure all that the programs, the governor and NVML have to say."""
    report = yield
    if call.when == "call" and report.failed and (stage := item.funcargs.get("stage")):
        report.sections.append(("stage", stage.post_mortem()))
    return report
