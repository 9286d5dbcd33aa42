"""What is refused before anything starts."""

from dataclasses import replace

import pytest
from _core.machine import Machine
from _core.programs import sleep

from elbowroom._base.errors import UserError
from elbowroom._base.sizes import GIB
from elbowroom._core.queue import validate
from elbowroom._model.spec import Spec

SPEC = Spec("train", "train", fingerprint="same")


def resolve(machine, *, variable=None, devices=None, num_gpus=None, ram_fraction=0.0, **options):
    """CUDA numbers the GPUs in the reverse of NVML's order."""
    return validate.resolve(
        machine.state,
        replace(SPEC, **options),
        cuda_order=[gpu.uuid for gpu in reversed(machine.gpus)],
        variable=variable,
        devices=devices,
        num_gpus=num_gpus,
        ram_fraction=ram_fraction,
    )


@pytest.fixture
def machine():
    return Machine(8 * GIB, 16 * GIB, 16 * GIB, ram=32 * GIB)


@pytest.mark.parametrize(
    ("options", "count", "indices"),
    [
        ({}, 1, [2, 1, 0]),
        ({"devices": [0, 2], "num_gpus": 2}, 2, [0, 2]),
        ({"variable": "0"}, 1, [2]),
        ({"variable": "GPU-0, 1"}, 1, [0, 1]),
        ({"variable": "1,7,0"}, 1, [1]),
        ({"variable": ""}, 0, []),
        ({"variable": "-1"}, 0, []),
        ({"num_gpus": 0}, 0, []),
        ({"vram_bytes": 12 * GIB}, 1, [2, 1]),
    ],
)
def test_the_gpus_that_a_job_may_have(machine, options, count, indices):
    spec = resolve(machine, **options)
    assert (spec.num_gpus, spec.allowed) == (count, tuple(f"GPU-{index}" for index in indices))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vram_bytes": 17 * GIB}, "--vram 17.0 GiB is more than any GPU has (at most 16.0 GiB)"),
        ({"vram_bytes": 12 * GIB, "num_gpus": 3}, "each of 3 GPUs has (at most 8.0 GiB)"),
        ({"num_gpus": 4}, "--num-gpus 4 is more than the 3 available"),
        ({"devices": [5]}, "--devices names GPU 5, which is not available; choose from 0, 1, 2"),
        ({"devices": [0], "variable": "0"}, "choose from 2"),
        ({"ram_bytes": 33 * GIB}, "--ram 33.0 GiB is more than the 32.0 GiB"),
        ({"num_gpus": 2, "batch_gpus": 1}, "--max-gpus is 1"),
        ({"variable": "9"}, "CUDA_VISIBLE_DEVICES='9' leaves no GPU"),
        ({"variable": "", "num_gpus": 1}, "leaves no GPU"),
        ({"variable": "MIG-abc"}, "MIG"),
    ],
)
def test_refusals_are_one_line_that_names_the_cause(machine, options, words):
    with pytest.raises(UserError) as refusal:
        resolve(machine, **options)
    assert words in str(refusal.value) and "\n" not in str(refusal.value)
    assert refusal.value.status == 125


@pytest.mark.parametrize(("mode", "words"), [("mig", "split by MIG"), ("prohibited", "compute prohibited")])
def test_a_closed_gpu_is_passed_over_or_named(machine, mode, words):
    machine.gpus[0].mode = mode
    machine.observe()
    assert resolve(machine).allowed == ("GPU-2", "GPU-1")
    with pytest.raises(UserError, match=words):
        resolve(machine, devices=[0])


@pytest.mark.parametrize("options", [{"num_gpus": 1}, {"devices": [0]}, {"vram_fraction": 0.5}])
def test_with_no_gpu_a_job_runs_unless_it_asks_for_one(options):
    assert resolve(Machine()).num_gpus == 0
    with pytest.raises(UserError, match="this machine has no NVIDIA GPU"):
        resolve(Machine(), **options)


def test_a_set_capacity_is_the_gpus_size():
    with pytest.raises(UserError, match=r"at most 24\.0 GiB"):
        resolve(Machine(80 * GIB, capacity=24 * GIB), vram_bytes=25 * GIB)


def test_a_share_of_host_ram_becomes_bytes(machine):
    assert resolve(machine, ram_fraction=0.25).ram_bytes == 8 * GIB


def test_footprints_on_different_numbers_of_gpus_are_kept_apart(machine):
    assert len({resolve(machine, num_gpus=count).exact_key for count in (0, 1, 2)}) == 3


def test_a_nested_job_has_only_its_parents_gpus(machine):
    parent = machine.submit([sleep(9)], devices=[1])
    machine.run(0)
    assert resolve(machine, parent=parent.id).allowed == ("GPU-1",)
    assert resolve(machine, parent=99).parent is None
    with pytest.raises(UserError, match="the 1 available to this job"):
        resolve(machine, parent=parent.id, num_gpus=2)


def test_a_job_inside_one_without_gpus_runs_without(machine):
    parent = machine.submit([sleep(9)], gpus=0)
    machine.run(0)
    assert resolve(machine, parent=parent.id).num_gpus == 0
    with pytest.raises(UserError, match="inside job 1"):
        resolve(machine, parent=parent.id, num_gpus=1)
