"""A lease's life, with a stand-in for Ray."""

import os
from concurrent.futures import Future
from unittest.mock import MagicMock

import pytest
from support.harness import until

from elbowroom._platform import processes


def test_it_waits_for_a_late_first_call_and_ends_when_it_is_dropped(monkeypatch):
    leases = pytest.importorskip("elbowroom._ray.leases")
    ray, is_alive = MagicMock(), MagicMock(wraps=processes.pid_of)
    ray.get_runtime_context().get_accelerator_ids.return_value = {"GPU": [3]}
    monkeypatch.setattr(leases, "ray", ray)
    monkeypatch.setattr(leases, "_LINGER_SECONDS", 0.1)
    monkeypatch.setattr(processes, "pid_of", is_alive)

    lease = leases.Lease(holder := processes.identity(os.getpid()))
    until(lambda: is_alive.call_count >= 3 or ray.kill.called)
    assert lease.hold(holder) == "3"
    lease.drop(holder)
    until(lambda: ray.kill.called)
    assert lease.hold(holder) is None


def test_a_gpu_on_its_way_is_awaited_for_a_while(monkeypatch):
    leases = pytest.importorskip("elbowroom._ray.leases")
    ray, actor, answers = MagicMock(), MagicMock(), [Future(), Future()]
    ray.nodes.return_value = [{"NodeID": ray.get_runtime_context().get_node_id(), "Resources": {"GPU": 2}}]
    actor.options().remote().hold.remote().future.side_effect = answers
    for name, value in {"ray": ray, "_Lease": actor, "NodeAffinitySchedulingStrategy": MagicMock()}.items():
        monkeypatch.setattr(leases, name, value)
    monkeypatch.setattr(leases, "_RENEWAL_SECONDS", 999)

    ours = leases.Leases(os.getpid())
    assert ours.adjust(2) == []
    answers[0].set_result("0")
    assert ours.adjust(2) == ["0"] and ours.is_gathering(999) and not ours.is_gathering(0)
    answers[1].set_result("1")
    assert ours.adjust(2) == ["0", "1"] and not ours.is_gathering(999)
