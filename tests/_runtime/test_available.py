"""`available`, on the simulated GPU. A context there takes 16 MiB."""

from types import SimpleNamespace

import psutil
import pytest
from _runtime.simulated import CACHES, evaluate
from support.harness import without_a_gpu

from elbowroom import available
from elbowroom._runtime.device_names import DeviceName, parse

WHY_NOT = """
try:
    room({device!r})
except Exception as error:
    print(repr(repr(error)))
"""


def test_it_loads_no_driver_so_the_guard_may_follow(machine):
    program = "print((room(), driver_is_loaded(), elbowroom.guard(), room(), use(), room()))"
    assert evaluate(machine, program, how="bare") == (8192, False, True, 8192, None, 8176)


@pytest.mark.parametrize("how", ["plain", "bare", "guard", "run"])
def test_it_counts_what_others_hold(machine, how):
    machine.holder(1000)
    assert evaluate(machine, "print(room())", how=how) == 8192 - 1016


@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_counts_for_its_own_gpu_and_is_left_alone(machine, cache):
    machine.environ["ELBOWROOM_SIMULATE"] = "8G,4G,2G"
    program = f"""
        use(1); live = Block(100); {cache}(1024); use(0)
        print((room(0), room(1), room(2), room(2), current(), use(1), room("cuda"), free_mebibytes()))
    """
    assert evaluate(machine, program) == (8176, 3980, 2048, 2048, 0, None, 3980, 2956)


def test_it_sees_the_caches_through_the_shim(machine):
    program = "use(); cache_in_cupy(6000); print((room(), room(), Block(5000).size // MIB))"
    assert evaluate(machine, program, how="guard") == (8176, 8176, 5000)


def test_what_torch_cannot_give_back_does_not_count(machine):
    program = """
        use()
        split = {"allocated_size": MIB}
        graph, expandable = {"segment_pool_id": (1, 0)}, split | {"is_expandable": True}
        kinds = graph, split, expandable, graph | split, graph | expandable
        print([cache_in_torch(1000, **details) or room() for details in kinds])
    """
    assert evaluate(machine, program) == [7176, 7176, 8175, 7176, 7176]


@pytest.mark.parametrize("visible", ["2,0", "GPU-5102,GPU-5100", "2,0,7,1"])
def test_gpus_are_numbered_as_cuda_numbers_them(machine, visible):
    machine.environ["ELBOWROOM_SIMULATE"] = "8G,4G,2G"
    program = """
        import os
        before = room(0), room(1)
        call("cuInit", 0)
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"  # too late for CUDA to notice
        print((before, (room(0), room(1))))
    """
    assert evaluate(machine, program, CUDA_VISIBLE_DEVICES=visible) == ((2048, 8192), (2048, 8192))


@pytest.mark.parametrize(
    ("ballast", "pids", "expected"),
    [(0, None, 1932), (6128, None, 1932), (6628, None, 1432), (6128, "hidden", 1932)],
)
def test_it_stays_within_a_set_capacity(machine, ballast, pids, expected):
    if ballast:
        machine.foreigner(f"need:{ballast}", "-").prints("took")
    program = "use(); live = Block(100); cache_in_cupy(500); print(room())"
    assert evaluate(machine, program, ELBOWROOM_CAPACITY="2G", _ELBOWROOM_SIM_PIDS=pids) == expected


@pytest.mark.parametrize(
    ("device", "variables", "words"),
    [
        (1, {}, "ValueError('there is no cuda:1; this process sees only cuda:0')"),
        (None, {"CUDA_VISIBLE_DEVICES": ""}, "sees no GPU (CUDA_VISIBLE_DEVICES='')"),
        (None, {"ELBOWROOM_CAPACITY": "lots"}, "ELBOWROOM_CAPACITY"),
        (None, {"_ELBOWROOM_SIM_FAIL": "nvmlInit:1+:18"}, "different versions"),
        pytest.param(None, {"ELBOWROOM_SIMULATE": None}, "no NVIDIA GPU", marks=without_a_gpu),
    ],
)
def test_it_says_why_there_is_no_figure(machine, device, variables, words):
    assert words in evaluate(machine, WHY_NOT.format(device=device), how="bare", **variables)


def test_the_host():
    assert 0 < available("cpu") <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (None, DeviceName(True)),
        ("cuda", DeviceName(True)),
        ("cuda:12", DeviceName(True, 12)),
        (0, DeviceName(True, 0)),
        (SimpleNamespace(type="cuda", index=None), DeviceName(True)),
        (SimpleNamespace(type="cuda", index=0), DeviceName(True, 0)),
        (SimpleNamespace(type="cpu", index=None), DeviceName(False)),
        (SimpleNamespace(id=1), DeviceName(True, 1)),
        (SimpleNamespace(platform="gpu", id=9, local_hardware_id=1), DeviceName(True, 1)),
        (SimpleNamespace(platform="cpu", id=0), DeviceName(False)),
    ],
)
def test_the_ways_to_name_a_device(device, expected):
    assert parse(device) == expected


@pytest.mark.parametrize("device", ["", "gpu", "cuda:", "cuda:-1", -1, SimpleNamespace(type="mps", index=0)])
def test_an_unknown_device(device):
    with pytest.raises(ValueError, match='give "cuda", "cuda:0"'):
        available(device)


@pytest.mark.parametrize("device", [True, 0.0, [0], b"cuda"])
def test_something_that_is_no_device(device):
    with pytest.raises(TypeError, match="is not a device"):
        available(device)
