"""The governor's side of a shared page, with the test in the shim's place."""

import ctypes
import mmap
import os

import pytest

from elbowroom._cuda import abi
from elbowroom._cuda.shared_page import SharedPage
from elbowroom._model.readings import GpuUsage
from elbowroom._model.shim_enums import Answer, OrderKind, OrderOutcome, RequestKind, Residency

ORDERS = [
    (Residency.RESIDENT, OrderKind.PARK, Residency.PARKING),
    (Residency.PARKED, OrderKind.PARK, Residency.PARKING),
    (Residency.PARKED, OrderKind.RESTORE, Residency.RESTORING),
    (Residency.RESIDENT, OrderKind.PROMOTE, Residency.REMAPPING),
]


@pytest.fixture
def sides(monkeypatch, tmp_path):
    descriptor = os.open(tmp_path / "page", os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, ctypes.sizeof(abi.Page))
    shims = abi.Page.from_buffer(mmap.mmap(descriptor, 0))
    shims.magic = abi.SHARED_PAGE_MAGIC
    monkeypatch.setattr(SharedPage, "_is_alive", lambda _: True)  # a process never sees its own lock
    governors = SharedPage(descriptor, 1, os.getpid(), frozenset())
    yield shims, governors
    governors.close()


def progress(page):
    reading = page.read(page.changes())
    return reading.residency, reading.order_outcome


@pytest.mark.parametrize(("before", "kind", "moving"), ORDERS)
def test_an_order_counts_as_begun_until_it_has_lapsed(sides, before, kind, moving):
    shims, governors = sides
    shims.residency = before
    governors.order(kind, 7 << 20)
    assert (shims.order % (1 << abi.ORDER_BITS), shims.order_bytes) == (kind, 7 << 20)
    assert progress(governors)[0] == moving
    shims.order_until_ns = 1
    assert progress(governors) == (before, OrderOutcome.IGNORED)
    shims.residency = moving  # a move may outlast its order
    assert progress(governors) == (moving, OrderOutcome.DONE)
    shims.order_outcome, shims.order_done, shims.residency = OrderOutcome.NO_ROOM, shims.order, before
    assert progress(governors) == (before, OrderOutcome.NO_ROOM)


def test_the_same_order_again_is_a_new_one(sides):
    shims, governors = sides
    for kind in (OrderKind.PARK, OrderKind.PARK, OrderKind.PROMOTE, OrderKind.PARK):
        governors.order(kind, 0)
        assert shims.order > shims.order_done
        shims.order_done = shims.order


@pytest.mark.parametrize(
    ("before", "after", "read"),
    [
        (Residency.PARKING, Residency.PARKED, Residency.PARKING),
        (Residency.RESTORING, Residency.PARKED, Residency.RESTORING),
        (Residency.REMAPPING, Residency.RESIDENT, Residency.REMAPPING),
        (Residency.RESIDENT, Residency.REMAPPING, Residency.REMAPPING),
        (Residency.PARKED, Residency.RESIDENT, Residency.RESTORING),
    ],
)
def test_a_move_during_the_reading_of_nvml_counts_as_under_way(sides, before, after, read):
    shims, governors = sides
    shims.residency = before
    changes = governors.changes()
    shims.residency = after
    reading = governors.read(changes)
    assert (reading.residency, reading.steady) == (read, False)


def test_the_last_gpu_and_the_last_slot_are_read_and_answered(sides):
    shims, governors = sides
    assert not governors.read(governors.changes()).holdings
    gpu, request = shims.gpus[-1], shims.requests[-1]
    gpu.known, gpu.contexts, gpu.bytes, gpu.peak_bytes = 1, 1, 10, 11
    gpu.movable_bytes, gpu.swapped_bytes, gpu.overflow_bytes = 2, 3, 4
    request.kind, request.gpu, request.is_movable, request.question = RequestKind.FAILED, 31, 1, 9
    reading = governors.read(governors.changes())
    assert [*reading.holdings.values()] == [
        GpuUsage(10, 11, movable_bytes=2, swapped_bytes=3, overflow_bytes=4)
    ]
    assert [(each.slot, each.is_movable, each.answered) for each in reading.requests] == [(63, True, False)]
    governors.answer(63, 9, Answer.HOST)
    assert request.answer == 9 << abi.ANSWER_BITS | Answer.HOST
    assert governors.read(governors.changes()).requests[0].answered
