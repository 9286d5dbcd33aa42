"""Which GPU a job gets, and when."""

import os
import sys

import psutil
import pytest
from support.harness import ACTOR, AT_ONCE, CONTEXT_BYTES, GIB, MIB, acting

SHOW_GPUS = """
import ctypes, uuid
cuda, found = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
cuda.cuInit(0)
for ordinal in range(16):
    if not cuda.cuDeviceGetUuid_v2(found, ordinal):
        print(f"GPU-{uuid.UUID(bytes=found.raw)}")
"""


def gpus_given(machine, *flags, **options):
    """By nvidia-smi's numbers, as the job itself finds them."""
    uuids = machine.run(*flags, sys.executable, "-Sc", SHOW_GPUS, **options).succeeds().out.split()
    indexes = {device["uuid"]: device["index"] for device in machine.peek()["devices"]}
    return [indexes[uuid] for uuid in uuids]


def test_numbers_mean_the_same_gpu_to_cuda_and_to_nvml_where_the_fastest_is_not_the_first(machine):
    machine.environ |= {"ELBOWROOM_SIMULATE": "2x8G", "_ELBOWROOM_SIM_FASTEST": "1"}
    assert gpus_given(machine, "--devices", "1") == [1]
    assert machine.run("--devices", "1", "printenv", "CUDA_VISIBLE_DEVICES").succeeds().out == "1\n"
    assert gpus_given(machine, env={"CUDA_VISIBLE_DEVICES": "0"}) == [1]  # as without Elbowroom
    assert gpus_given(machine, "env", "CUDA_VISIBLE_DEVICES=0") == [1]


def test_a_job_goes_to_the_emptier_gpu_and_says_so(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x8G"
    jobs = [machine.holder(5000), machine.holder(3000)]
    assert [job.err.split(" starts on ")[1] for job in jobs] == ["simulated GPU 0.\n", "simulated GPU 1.\n"]
    free = [device["free_bytes"] for device in machine.status()["devices"]]
    assert free[1] - free[0] == 2000 * MIB
    assert gpus_given(machine, "--vram", "4G") == [1]


def test_flags_and_the_inherited_variable_choose_the_gpus(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x4G,8G"
    last = machine.status()["devices"][2]["uuid"]
    assert gpus_given(machine, "--vram", "6G") == [2]
    assert gpus_given(machine, "--devices", "1") == [1]
    assert gpus_given(machine, "--num-gpus", "3") == [0, 1, 2]
    assert gpus_given(machine, "--num-gpus", "2", "--devices", "2,0") == [2, 0]
    assert machine.run("--num-gpus", "0", "printenv", "CUDA_VISIBLE_DEVICES").succeeds().out == "\n"
    assert gpus_given(machine, env={"CUDA_VISIBLE_DEVICES": "1"}) == [1]
    assert gpus_given(machine, env={"CUDA_VISIBLE_DEVICES": last[:12]}) == [2]
    assert (
        machine.run("printenv", "CUDA_VISIBLE_DEVICES", env={"CUDA_VISIBLE_DEVICES": ""}).succeeds().out
        == "\n"
    )
    machine.run("--devices", "0", "true", env={"CUDA_VISIBLE_DEVICES": "1,2"}).is_refused("choose from 1, 2")
    machine.run("true", env={"CUDA_VISIBLE_DEVICES": "7"}).is_refused("CUDA_VISIBLE_DEVICES='7'")


def test_the_first_commands_variable_hides_nothing_from_later_ones(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x8G"
    assert gpus_given(machine, env={"CUDA_VISIBLE_DEVICES": "1"}) == [1]
    assert gpus_given(machine, "--num-gpus", "2") == [0, 1]


def test_a_job_with_several_gpus_has_them_alone(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x8G"
    first = machine.holder(100)
    wide = machine.run("--num-gpus", "2", "sh", "-c", "echo began; cat").says("it needs 2 GPUs")
    first.succeeds()
    wide.prints("began")
    last = machine.run(*AT_ONCE, "true").says("job 2 (cat) has GPU 0 to itself")
    assert machine.states() == ["finished", "running", "queued"]
    wide.succeeds()
    last.succeeds()


@pytest.mark.parametrize("how", ["first", "second", "exclusive mode"])
def test_one_job_at_a_time(machine, how):
    if how == "exclusive mode":
        machine.environ["_ELBOWROOM_SIM_EXCLUSIVE"] = "0"
    first = machine.holder(100, *["--alone"] * (how == "first"))
    second = machine.actor("need:100", flags=(*AT_ONCE, *["--alone"] * (how == "second"))).says("to itself")
    assert machine.states() == ["running", "queued"]
    first.succeeds()
    assert "took 100" in second.succeeds().out


def test_an_exclusive_gpu_that_a_foreign_process_has_is_waited_for(machine):
    machine.environ["_ELBOWROOM_SIM_EXCLUSIVE"] = "0"
    foreigner = machine.foreigner("open", "-").prints("opened")
    job = machine.actor("need:100").says(f"exclusive-process mode, and pid {foreigner.pid}")
    foreigner.succeeds()
    job.succeeds()


def test_a_foreign_process_of_my_own_is_counted_and_left_alone(machine):
    foreigner = machine.foreigner("need:6000", "-").prints("took")
    machine.actor("need:500", flags=("--vram", "512M")).succeeds()
    job = machine.actor("need:4000", flags=("--vram", "4G"))
    job.says(f"pid {foreigner.pid} (not started through elbowroom) holds 5.9 GiB")
    assert machine.states() == ["finished", "queued"]
    foreigner.succeeds()
    job.succeeds()


def test_a_gpu_with_someone_elses_process_is_avoided_unless_shared(machine):
    machine.environ |= {"ELBOWROOM_SIMULATE": "2x8G", "_ELBOWROOM_SIM_PIDS": "shifted"}
    foreigner = machine.foreigner("need:100", "-").prints("took")
    assert gpus_given(machine) == [1]
    assert gpus_given(machine, "--share", "--devices", "0") == [0]
    job = machine.run("--devices", "0", "true").says("add --share")
    foreigner.succeeds()
    job.succeeds()


@pytest.mark.parametrize("pids", ["shifted", "hidden"])
def test_in_a_container_our_jobs_are_not_taken_for_strangers(machine, pids):
    machine.environ["_ELBOWROOM_SIM_PIDS"] = pids
    holder = machine.holder(6000)
    job = machine.actor("need:4000").says("job 1 (actor.py) holds 5.9 GiB")
    assert machine.status()["devices"][0]["foreign"] == []
    holder.succeeds()
    job.succeeds()
    assert [machine.job(n)["peak_bytes"] - CONTEXT_BYTES for n in (1, 2)] == [6000 * MIB, 4000 * MIB]


def test_memory_held_by_a_process_that_nvml_hides_is_waited_for(machine):
    machine.environ["_ELBOWROOM_SIM_PIDS"] = "hidden"
    foreigner = machine.foreigner("need:6000", "-").prints("took")
    job = machine.actor("need:4000").says("a process that NVML does not list holds 5.9 GiB")
    foreigner.succeeds()
    job.succeeds()


def test_a_display_keeps_nobody_away_and_is_never_waited_for(machine):
    machine.environ["_ELBOWROOM_SIM_PIDS"] = "shifted"
    machine.foreigner("need:1000", "-", env={"_ELBOWROOM_SIM_GRAPHICS": "1"}).prints("took")
    job = machine.actor("take:7500", "take:7000", flags=["--alone"]).succeeds()
    assert job.out == "opened\nrefused 7500\ntook 7000\n"
    assert "waiting" not in job.err and "queued" not in job.err


def test_a_service_that_stays_on_the_gpu_is_never_waited_for(machine):
    machine.holder(6000, "--service", "--idle-after", "never")
    job = machine.actor("take:4000", "take:1000").succeeds()
    assert job.out == "opened\nrefused 4000\ntook 1000\n"
    assert "A service that cannot be parked is never waited for" in job.err
    machine.run("--vram", "4G", "true").is_refused("job 1 (actor.py) is a service")
    machine.run("--alone", "true").is_refused("stop the service")


def test_a_nested_run_uses_its_parents_gpu_and_is_counted_once(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x8G"
    inner = ("elbowroom", "run", "--alone", "--", *ACTOR, "need:3000")
    machine.run("--alone", "--devices", "1", "--vram", "7G", "--", *inner).succeeds()
    jobs = machine.status()["jobs"]
    assert [(job["devices"], job["peak_bytes"]) for job in jobs] == [([1], 3000 * MIB + CONTEXT_BYTES)] * 2
    wide = machine.run("elbowroom", "run", "--num-gpus", "2", "true").end()
    assert wide.status == 125 and "more than the 1 available to this job" in wide.err


def test_a_nested_batch_never_queues_behind_a_job_that_waits_for_its_parent(machine):
    (machine.work / "inner.txt").write_text(f"{acting('need:5000')}\n" * 2)
    parent = machine.run("--alone", "sh", "-c", "echo began; read a; cd /; elbowroom batch $OLDPWD/inner.txt")
    parent.prints("began")
    rival = machine.run("--alone", "true").says("is queued")
    assert "2 finished" in parent.succeeds().err
    rival.succeeds()
    assert machine.states() == ["finished"] * 4


def test_torchrun_runs_once_it_is_given_its_gpus(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x8G"
    os.symlink("/bin/echo", machine.work / "torchrun")
    command = ("./torchrun", "--nproc-per-node", "2", "train.py")
    machine.run(*command).is_refused("--num-gpus 2")
    machine.run("--num-gpus", "2", *command).succeeds()
    assert machine.job(1)["devices"] == [0, 1]


def test_a_capacity_makes_ballast_gone_for_good(machine):
    machine.environ["ELBOWROOM_CAPACITY"] = "2G"
    machine.foreigner("need:6128", "-").prints("took")
    assert machine.status()["devices"][0]["total_bytes"] == 2 * GIB
    machine.run("--vram", "3G", "true").is_refused("at most 2.0 GiB")
    assert "refused 3000" in machine.actor("take:3000").succeeds().out
    holder = machine.holder(1500)
    machine.run("true", env={"ELBOWROOM_CAPACITY": "4G"}).is_refused("another ELBOWROOM_CAPACITY (2.0 GiB)")
    job = machine.actor("need:1500").says("is waiting for")
    holder.succeeds()
    job.succeeds()


def test_status_shows_the_capacity_that_a_job_would_get(machine):
    assert machine.status()["devices"][0]["total_bytes"] == 8 * GIB
    assert machine.status(env={"ELBOWROOM_CAPACITY": "2G"})["devices"][0]["total_bytes"] == 2 * GIB
    assert machine.status()["devices"][0]["total_bytes"] == 8 * GIB


def test_footprints_outlast_the_governor(machine):
    machine.actor("need:5000", flags=()).succeeds()
    machine.elbowroom("shutdown").succeeds()
    holder = machine.run("--vram", "4G", "sh", "-c", "echo began; cat").prints("began")
    same = machine.actor("need:5000", flags=()).says("it took 4.9 GiB before")
    kin = machine.actor("need:10", flags=()).says("runs of the same program took about 4.9 GiB")
    machine.actor("need:10", flags=("--vram", "64M", "--allow-duplicate")).succeeds()
    holder.succeeds()
    assert (same.end().status, kin.end().status) == (0, 0)


def test_declared_host_ram_is_not_booked_twice(machine):
    memory = psutil.virtual_memory()
    if memory.available < 0.7 * memory.total:
        pytest.skip("needs a machine with most of its RAM free")
    first = machine.run("--ram", "55%", "sh", "-c", "echo began; cat").prints("began")
    second = machine.run("--ram", "55%", "true").says("of host RAM")
    assert machine.states() == ["running", "queued"]
    first.succeeds()
    second.succeeds()


def test_what_is_no_second_launch(machine):
    first = machine.run("--vram", "1M", "cat")
    machine.job(1, "running")
    machine.run("--vram", "1M", "cat", env={"SEED": "2"}).succeeds()
    machine.run("--vram", "1M", "cat", cwd=machine.home).succeeds()
    machine.run("--vram", "1M", "cat", "-").succeeds()
    machine.run("--vram", "1M", "--allow-duplicate", "cat").succeeds()
    first.succeeds()
    machine.run("cat").succeeds()
    assert machine.states() == ["finished"] * 6
