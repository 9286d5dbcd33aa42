"""The kinds of machine in docs/machines.md, as the simulated driver models them."""

import shlex
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.harness import AT_ONCE, MIB, PROGRAMS

from elbowroom._cuda import free_memory, simulator
from elbowroom._jobs import environment, submission
from elbowroom._platform import paths


def test_under_wsl_a_job_waits_before_it_would_spill(machine):
    machine.environ["_ELBOWROOM_SIM_MACHINE"] = "wsl"
    holder = machine.holder(5000)
    waiter = machine.actor("need:5000")
    machine.job(2, "blocked")
    assert "took" not in waiter.out
    holder.succeeds()
    waiter.succeeds()
    assert "Windows" not in waiter.err
    assert 5000 * MIB <= machine.job(2, "finished")["peak_bytes"] <= 5100 * MIB
    too_large = machine.actor("need:5000", "need:5000", "need:9000").succeeds()
    assert too_large.err.count("Windows keeps the rest in host RAM") == 1


@pytest.mark.parametrize("kind", ["jetson", "spark"])
def test_a_gpu_with_the_hosts_memory_is_governed_by_that(machine, kind):
    machine.environ["_ELBOWROOM_SIM_MACHINE"] = kind
    machine.holder(100)
    [device], [job] = (status := machine.status())["devices"], status["jobs"]
    assert device["total_bytes"] == psutil.virtual_memory().total and device["uuid"].startswith("GPU-")
    assert 100 * MIB < job["peak_bytes"] < 500 * MIB  # with its context and its RAM
    said = machine.spawn("python", "-c", "import elbowroom; print(elbowroom.available('cuda'))").succeeds()
    assert 0 < int(said.out) <= device["total_bytes"]


def test_slurm_steps_share_a_governor_only_if_they_have_the_same_gpus(machine):
    def folder(**variables):
        return paths.find(machine.environ | {"SLURM_JOB_ID": "7"} | variables, ()).runtime

    script = folder(SLURM_JOB_GPUS="2,3")
    assert folder(SLURM_STEP_GPUS="2,3") == script  # as after `srun --jobid 7 --overlap`
    assert len({script, *(folder(SLURM_JOB_GPUS="2,3", SLURM_STEP_GPUS=each) for each in "23")}) == 3


@pytest.mark.parametrize(
    ("suffix", "padding_bytes", "exports"),
    [
        pytest.param("", 0, [], id="450"),
        pytest.param("_v2", 8, [], id="470"),
        pytest.param("_v3", 16, ["GetConfComputeMemSizeInfo"], id="early 535"),
        pytest.param("_v3", 8, ["GetConfComputeMemSizeInfo", "GetRunningProcessDetailList"], id="580"),
    ],
)
def test_each_drivers_list_of_processes_is_read_by_its_own_layout(suffix, padding_bytes, exports):
    def query(handle, count, entries):
        data = b"".join(
            struct.pack(f"IQ{padding_bytes}x", *each) for each in [(7, MIB), (8, 2**64 - 1), (9, 5)]
        )
        entries[: len(data)], count._obj.value = data, 3
        return 0

    names = [f"GetComputeRunningProcesses{suffix}", *exports]
    nvml = SimpleNamespace(**{f"nvmlDevice{name}": query for name in names})
    assert free_memory.running_processes(nvml, None, "Compute") == (0, {7: MIB, 8: None, 9: 5})


def test_a_driver_before_510_is_read_without_its_successors_calls(machine):
    library = (simulator.libraries() / "libnvidia-ml.so.1").read_bytes()
    for name in b"RunningProcesses_v3", b"GetMemoryInfo_v2":
        assert name in library
        library = library.replace(name, name.upper())  # which takes it out of the exports
    (machine.work / "libnvidia-ml.so.1").write_bytes(library)
    machine.foreigner("need:1000", "-").prints("took")
    gpus = simulator.environment([8192 * MIB], Path(machine.places.runtime))
    text = (
        "from elbowroom._cuda.nvml import Gpus; [gpu] = Gpus().read(0, lambda pid: None, relist=True);"
        " print(gpu.used_bytes >> 20, *(each.bytes >> 20 for each in gpu.listed))"
    )
    reader = machine.spawn(sys.executable, "-c", text, env=gpus | {"LD_LIBRARY_PATH": str(machine.work)})
    assert reader.succeeds().out == "1016 1016\n"


def test_a_32_bit_driver_on_the_path_is_passed_over(tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(b"\x7fELF\x01".ljust(64, b"\0"))
    environ = {"LD_LIBRARY_PATH": f"{tmp_path}:{simulator.libraries()}"}
    assert environment._on_path(environ, "libcuda.so.1") == str(simulator.libraries() / "libcuda.so.1")


@pytest.mark.parametrize(
    ("line", "tool"),
    [
        ("srun -n1 python a.py", "srun"),
        ("cd x && apptainer exec --nv a.sif python a.py", "apptainer"),
        ("singularity run a.sif", "singularity"),
        ("enroot start box python a.py", "enroot"),
        ("python a.py --launcher srun", None),
    ],
)
def test_work_that_may_leave_our_reach_gets_a_note(line, tool):
    assert [note.split()[1] for note in submission.notes(line)] == [tool] * bool(tool)


def test_an_allocator_that_backs_off_gets_the_regions_that_it_would_get_alone(machine):
    """Beside the holder, the driver gives it a smaller region, and then its last tensor fits nowhere."""
    library = machine.work / "xla_cuda_plugin.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", PROGRAMS.parents[1] / "native/torch_pool.c", "-o", library], check=True
    )
    command = (
        sys.executable,
        str(PROGRAMS / "regions.py"),
        str(library),
        "keep:2048",
        "use:2100",
        "use:4000",
    )
    alone = machine.run(*AT_ONCE, "--", *command).succeeds()
    holder = machine.holder(3000)
    assert "out of memory for 4000" in machine.foreigner(f"system:{shlex.join(command)}").end().err
    beside = machine.run(*AT_ONCE, "--", *command).says(
        "With XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async it asks only"
    )
    holder.succeeds()
    assert beside.succeeds().out == alone.out == "opened\nregion 2048\nregion 4096\n"
    assert "cuda_async" not in alone.err and beside.err.count("cuda_async") == 1
