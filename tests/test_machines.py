"""The kinds of machine in docs/machines.md, as the simulated driver models them."""

import psutil
import pytest
from support.harness import MIB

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
