"""The variables that show a job its GPUs."""

import random

import pytest

from elbowroom._base.visible_devices import showing, visible_uuids

A, B, C = "GPU-a", "GPU-b", "GPU-c"


@pytest.mark.parametrize("value", [None, "0", "0,", "GPU-a", "0,7"])
def test_a_value_that_is_right_is_left_alone(value):
    environ = {} if value is None else {"CUDA_VISIBLE_DEVICES": value}
    assert showing([A], environ, [A], [A], may_reorder=True) == {}


def test_uuids_serve_where_cuda_and_nvml_see_different_gpus():
    assert showing([C], {}, [A, C], [A, B, C], may_reorder=True) == {"CUDA_VISIBLE_DEVICES": C}


def test_cuda_sees_just_the_given_gpus_by_numbers_that_suit_nvml():
    rng, bus = random.Random(0), [A, B, C]
    for _ in range(500):
        fastest, gpus, may_reorder = (
            rng.sample(bus, 3),
            rng.sample(bus, rng.randint(0, 3)),
            rng.random() < 0.5,
        )
        environ = rng.choice(
            [{}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}]
        )
        environ |= rng.choice([{}, *({"CUDA_VISIBLE_DEVICES": each} for each in ("1", "2,0", B, "-1"))])
        changes = showing(gpus, environ, bus, fastest, may_reorder=may_reorder)
        after = environ | changes
        order = bus if after.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else fastest
        assert visible_uuids(order, after.get("CUDA_VISIBLE_DEVICES")) == gpus
        assert may_reorder or "CUDA_DEVICE_ORDER" not in changes
        if changes and gpus and may_reorder:
            assert [bus[int(each)] for each in changes["CUDA_VISIBLE_DEVICES"].split(",")] == gpus
