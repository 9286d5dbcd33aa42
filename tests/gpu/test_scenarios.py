"""Jobs that get in each other's way on a real GPU."""

import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import GIB, MIB, START_TIMEOUT_S, poll

pytestmark = pytest.mark.gpu

PROGRAMS = Path(__file__).parent / "programs"


def needs(module):
    return pytest.mark.skipif(find_spec(module) is None, reason=f"needs {module}")


each_pool = pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=needs(name)) for name in ("torch", "cupy")]
)


def start(stage, name, framework="torch"):
    return stage.run(name, [sys.executable, PROGRAMS / "on_request.py", framework])


def warm_up(*jobs):
    """Give each job a context and load its kernels, so that what it asks for next is all that it needs."""
    for job in jobs:
        job.expect("ready", START_TIMEOUT_S)
        job.send("take", MIB // 16)
        job.send("intact")
    for job in jobs:
        assert job.expect("intact", START_TIMEOUT_S) == "True"


def assert_finish_intact(*jobs):
    for job in jobs:
        assert job.ask("intact") == "True"
        job.hang_up()
    assert [job.finish() for job in jobs] == [0] * len(jobs)


@pytest.fixture
def interruptible():
    """A shell's background jobs ignore SIGINT, and would pass that on to every program started here."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@needs("torch")
def test_first_cuda_call_waits_when_not_even_a_context_fits(stage):
    job, ballast = start(stage, "job"), stage.ballast()
    job.expect("ready", START_TIMEOUT_S)
    ballast.ask("leave", 128 * MIB)

    job.send("take", MIB)
    stage.await_state(job, "blocked")
    ballast.ask("free")

    assert job.expect("take") == "done"
    assert_finish_intact(job)


@needs("torch")
@each_pool
def test_idle_neighbour_gives_up_its_cache_for_a_first_convolution(stage, framework):
    holder, newcomer = start(stage, "holder", framework), start(stage, "newcomer")
    warm_up(holder, newcomer)
    holder.ask("fill_cache")
    cached_bytes = int(holder.ask("reserved_bytes"))
    assert cached_bytes > 0.8 * stage.gpu.total_bytes

    # One image fits in memory that PyTorch already has, so it is cuDNN that runs short. Many images do not.
    for images in (1, 1024):
        assert float(newcomer.ask("convolve", images)) == pytest.approx(16 * 3 * 3, rel=1e-3)

    assert int(holder.ask("reserved_bytes")) < cached_bytes
    assert_finish_intact(holder, newcomer)


@needs("torch")
def test_request_larger_than_the_gpu_fails_at_once(stage):
    job, ballast = start(stage, "job"), stage.ballast()
    warm_up(job)
    ballast.ask("take", stage.gpu.total_bytes // 4)

    started = time.monotonic()
    assert job.ask("try_to_take", stage.gpu.total_bytes + GIB) == "OutOfMemoryError"
    assert time.monotonic() - started < 2

    assert_finish_intact(job)
    assert "is waiting for" not in job.stderr


@needs("torch")
def test_job_whose_own_cache_is_enough_does_not_wait(stage):
    job, ballast = start(stage, "job"), stage.ballast()
    warm_up(job)
    unit_bytes = stage.gpu.free_bytes() // 40
    job.ask("take", 8 * unit_bytes)
    job.ask("drop")
    ballast.ask("leave", 2 * unit_bytes)

    # More than the cached block and more than is free, but less than the two together.
    assert job.ask("take", 9 * unit_bytes) == "done"

    assert_finish_intact(job)
    assert "is waiting for" not in job.stderr


@each_pool
def test_sigint_raises_keyboard_interrupt_in_a_blocked_allocation(interruptible, stage, framework):
    job, ballast = start(stage, "job", framework), stage.ballast()
    warm_up(job)
    ballast.ask("leave", GIB // 2)
    job.send("take", GIB)
    stage.await_state(job, "blocked")

    job.process.send_signal(signal.SIGINT)

    assert job.expect("take", timeout_s=5) == "KeyboardInterrupt"
    stage.await_state(job, "running")
    assert_finish_intact(job)


@needs("torch")
def test_two_jobs_of_42_percent_take_turns_at_another_15(stage):
    first, second = jobs = start(stage, "first"), start(stage, "second")
    warm_up(*jobs)
    percent_bytes = stage.gpu.free_bytes() // 100  # of what the contexts leave, or not even one turn fits
    for job in jobs:
        job.ask("take", 42 * percent_bytes)
    first.ask("take", 15 * percent_bytes)
    second.send("take", 15 * percent_bytes)
    stage.await_state(second, "blocked")

    for job in jobs:
        for _ in range(5):
            job.send("drop")
            job.send("pause", 20)
            job.send("take", 15 * percent_bytes)
            job.send("pause", 50)
        job.send("drop")
        job.send("intact")

    # Neither leaves until both are done, so every turn has to come out of the other's cache.
    assert [job.expect("intact", timeout_s=25) for job in jobs] == ["True", "True"]
    assert_finish_intact(*jobs)


@needs("jax_plugins")
def test_three_undeclared_jax_programs_run_side_by_side(stage):
    count = GIB // 8
    command = [sys.executable, PROGRAMS / "ramp_jax.py", count]
    jobs = [stage.run(f"jax-{index}", command, vram=None) for index in range(3)]
    for job in jobs:
        job.send()
    for job in jobs:
        job.expect("sum", START_TIMEOUT_S)
        assert int(job.expect("sum")) == 3 * count * (count - 1) // 2

    assert poll(lambda: [job["state"] for job in stage.jobs().values()] == ["running"] * 3, 2)
    assert stage.gpu.free_bytes() > stage.gpu.total_bytes // 4  # left to itself, one takes three quarters

    for job in jobs:
        job.send()
    assert [job.finish() for job in jobs] == [0, 0, 0]
