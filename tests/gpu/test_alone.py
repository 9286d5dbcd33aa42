"""Programs that run out of memory with no neighbour to blame: threads, an unknown cache, a spike."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from gpu.gpu_harness import PROGRAMS, Attended
from harness import GIB, MIB, START_TIMEOUT_S, Stage, build_with_nvcc

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.skipif(
        not all(map(find_spec, ("lightning", "accelerate"))), reason="needs lightning and accelerate"
    ),
]
ROOM_BYTES, THREADS_ROOM_BYTES = 5 * GIB // 2, 3 * GIB // 2  # a context takes about 0.5 GiB of either
TORCH = (sys.executable, PROGRAMS / "alone_torch.py")


@pytest.fixture(scope="module")
def results(open_stage, show):
    """Each program's answer and stderr. Their imports and builds are slow, so those run side by side."""
    found = {}

    def finish(program):
        found[program.name] = None, ""
        with Attended(program).blamed():
            found[program.name] = program.expect("result", START_TIMEOUT_S), program.stderr
            program.finish()
        show(program.transcript())

    with open_stage() as stage, ThreadPoolExecutor() as pool:
        stage.environment["ELBOWROOM_CAPACITY"] = f"{ROOM_BYTES // MIB}M"
        cache = pool.submit(build_with_nvcc, PROGRAMS / "own_cache.cu", stage.folder, "-lcublas")
        threads = pool.submit(build_with_nvcc, PROGRAMS / "threaded_svd.cu", stage.folder, "-lcusolver")
        ballast = stage.ballast()
        ballast.ask("leave", ROOM_BYTES)
        in_python = [
            stage.start("plain finders", [*TORCH, "finders"]),
            stage.run("finders", [*TORCH, "finders"]),
            stage.run("server", [*TORCH, "server"]),
            stage.run("spike", [*TORCH, "spike"], "--overflow", "4G"),
        ]
        finish(stage.start("plain cache", [cache.result()]))
        finish(stage.run("cache", [cache.result()]))
        for program in in_python:
            program.expect("ready", START_TIMEOUT_S)
            program.send("go")
            finish(program)
        ballast.ask("leave", THREADS_ROOM_BYTES)
        with Stage(stage.gpu, ELBOWROOM_CAPACITY=f"{THREADS_ROOM_BYTES // MIB}M") as smaller:
            finish(smaller.run("threads", [threads.result()]))
    return found


def test_cublas_and_local_memory_are_rescued_from_an_unknown_cache(results):
    answer, stderr = results["cache"]
    assert answer == f"0 256 0 {1 + sum(range(1024))}" != results["plain cache"][0]
    assert "cuBLAS ran out of GPU memory" in stderr and "was rescued by moving" in stderr


def test_fifty_threads_that_each_fit_alone_all_finish(results):
    assert results["threads"][0] == "50"


def test_a_threaded_server_answers_every_request(results):
    assert results["server"][0] == "12"


def test_batch_size_finders_choose_as_they_do_alone(results):
    chosen = results["plain finders"][0]
    assert results["finders"][0] == chosen and max(map(int, chosen.split())) < 400


def test_a_spike_overflows_and_the_steps_after_it_are_as_fast_as_before(results):
    times, stderr = results["spike"]
    before, during, after = map(int, times.split())
    assert "goes on with up to 4.0 GiB of host RAM" in stderr and after < (before + during) / 2
