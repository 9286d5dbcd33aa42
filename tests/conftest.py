"""Gives every test the `machine` fixture, and skips those marked `gpu` where there is no real NVIDIA GPU."""

import gc
import signal
import sys

import pynvml
import pytest

IS_WINDOWS = sys.platform == "win32"
pytest_plugins = [] if IS_WINDOWS else ["support.harness"]
SLOW_FIXTURES = {"machine", "browser", "build", "cluster", "wheel", "checkout", "git_url"}


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, and do not skip, without a real GPU")


def pytest_itemcollected(item):
    if not SLOW_FIXTURES.isdisjoint(item.fixturenames):
        item.add_marker(pytest.mark.slow)
    if item.path.parent.name == "released":
        item.add_marker(pytest.mark.released)


def pytest_configure():
    """After `&` or `nohup` these are ignored. The commands under test would inherit that, but no handler."""
    for number in () if IS_WINDOWS else (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Every retry collects garbage, which the test runner's objects, and PyTorch's, would make slow."""
    gc.freeze()
    yield
    gc.unfreeze()


def why_no_real_gpu():
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return str(error)
    try:
        if not pynvml.nvmlDeviceGetCount():
            return "the driver lists no GPU"
        name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
        return "this one is simulated" if "Simulated" in name else None
    except pynvml.NVMLError as error:
        return str(error)
    finally:
        pynvml.nvmlShutdown()


@pytest.hookimpl(trylast=True)  # after -m and -k have made their choice
def pytest_collection_modifyitems(config, items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and (cause := why_no_real_gpu()):
        if config.getoption("--require-gpu"):
            raise pytest.UsageError(f"these tests need a real NVIDIA GPU: {cause}")
        for item in marked:
            item.add_marker(pytest.mark.skip(reason=f"needs a real NVIDIA GPU: {cause}"))
