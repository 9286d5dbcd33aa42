"""Programs that run out of memory with no neighbour to blame: threads, an unknown cache, a spike."""

import shutil
import sys
from importlib.util import find_spec

import pytest
from gpu.gpu_harness import PROGRAMS
from harness import GIB, MIB, START_TIMEOUT_S, build_with_nvcc

pytestmark = pytest.mark.gpu
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_torch = pytest.mark.skipif(
    not all(map(find_spec, ("torch", "lightning", "accelerate"))),
    reason="needs torch, lightning and accelerate",
)


def cut(stage, room_bytes):
    """Leaves only that much of the GPU, contexts included."""
    stage.environment["ELBOWROOM_CAPACITY"] = f"{room_bytes // MIB}M"
    stage.ballast().ask("leave", room_bytes)


@needs_nvcc
def test_cublas_and_local_memory_are_rescued_from_an_unknown_cache(stage):
    built = build_with_nvcc(PROGRAMS / "own_cache.cu", stage.folder, "-lcublas")
    cut(stage, 4 * GIB)
    plain = stage.start("plain", [built])
    assert plain.expect("result") != (right := f"0 256 0 {1 + sum(range(1024))}")
    plain.finish()
    program = stage.run("governed", [built])
    assert program.expect("result") == right
    assert "cuBLAS ran out of GPU memory" in program.stderr and "was rescued by moving" in program.stderr


@needs_nvcc
def test_fifty_threads_that_each_fit_alone_all_finish(stage):
    built = build_with_nvcc(PROGRAMS / "threaded_svd.cu", stage.folder, "-lcusolver")
    cut(stage, 3 * GIB // 2)
    assert stage.run("threads", [built]).expect("result", START_TIMEOUT_S) == "50"


@pytest.fixture(scope="module")
def torch_results(open_stage):
    """Starts the programs together, since their imports are slow, and runs each on a GPU of 2.5 GiB."""
    command = [sys.executable, PROGRAMS / "alone_torch.py"]
    with open_stage() as stage:
        cut(stage, 5 * GIB // 2)
        programs = {
            "plain finders": stage.start("plain finders", [*command, "finders"]),
            "finders": stage.run("finders", [*command, "finders"]),
            "server": stage.run("server", [*command, "server"]),
            "spike": stage.run("spike", [*command, "spike"], "--overflow", "4G"),
        }
        results = {}
        for name, program in programs.items():
            program.expect("ready", START_TIMEOUT_S)
            program.send("go")
            results[name] = program.expect("result", START_TIMEOUT_S), program.stderr
            program.finish()
            print(program.transcript())
    return results


@needs_torch
def test_a_threaded_server_answers_every_request(torch_results):
    assert torch_results["server"][0] == "24"


@needs_torch
def test_batch_size_finders_choose_as_they_do_alone(torch_results):
    chosen = torch_results["plain finders"][0]
    assert torch_results["finders"][0] == chosen and max(map(int, chosen.split())) < 512


@needs_torch
def test_a_spike_overflows_and_the_steps_after_it_are_faster_again(torch_results):
    times, stderr = torch_results["spike"]
    _, during, after = map(int, times.split())
    assert "goes on with up to 4.0 GiB of host RAM" in stderr and after < during
