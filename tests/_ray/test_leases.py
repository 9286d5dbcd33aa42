"""A lease's life, with a fake Ray."""

import os
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from support.harness import until

from elbowroom._platform import processes


class FakeRay:
    """One node with two GPUs. It is its own runtime context, and its own actor class."""

    current_actor = "this lease"

    def __init__(self):
        self.killed, self.answers = [], []

    def get_runtime_context(self):
        return self

    def get_node_id(self):
        return "node"

    def get_accelerator_ids(self):
        return {"GPU": [3]}

    def nodes(self):
        return [{"NodeID": "node", "Resources": {"GPU": 2}}]

    def kill(self, actor):
        self.killed.append(actor)

    def options(self, **_):
        return SimpleNamespace(
            remote=lambda _holder: SimpleNamespace(hold=SimpleNamespace(remote=self._hold))
        )

    def _hold(self, _holder):
        self.answers.append(answer := Future())
        return SimpleNamespace(future=lambda: answer)


@pytest.fixture
def ray():
    return FakeRay()


@pytest.fixture
def leases(monkeypatch, ray):
    module = pytest.importorskip("elbowroom._ray.leases")
    monkeypatch.setattr(module, "ray", ray)
    monkeypatch.setattr(module, "_Lease", ray)
    monkeypatch.setattr(module, "NodeAffinitySchedulingStrategy", lambda node, soft: node)
    return module


def test_it_waits_for_a_late_first_call_and_ends_when_it_is_dropped(monkeypatch, leases, ray):
    checked, pid_of = [], processes.pid_of
    monkeypatch.setattr(leases, "_LINGER_SECONDS", 0.1)
    monkeypatch.setattr(processes, "pid_of", lambda holder: checked.append(holder) or pid_of(holder))

    lease = leases.Lease(holder := processes.identity(os.getpid()))
    until(lambda: len(checked) >= 3 or ray.killed)
    assert lease.hold(holder) == "3"
    lease.drop(holder)
    until(lambda: ray.killed == [ray.current_actor])
    assert lease.hold(holder) is None


def test_a_gpu_on_its_way_is_awaited_for_a_while(monkeypatch, leases, ray):
    monkeypatch.setattr(leases, "_RENEWAL_SECONDS", 999)

    ours = leases.Leases(os.getpid())
    assert ours.adjust(2) == []
    ray.answers[0].set_result("0")
    assert ours.adjust(2) == ["0"] and ours.is_gathering(999) and not ours.is_gathering(0)
    ray.answers[1].set_result("1")
    assert ours.adjust(2) == ["0", "1"] and not ours.is_gathering(999)
