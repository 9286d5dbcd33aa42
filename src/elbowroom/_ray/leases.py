"""Takes a node's GPUs through Ray's own accounting, for as long as any governed work there needs them.

A lease is an actor that holds one GPU. It is shared by every batch and task on its node, since one governor
decides for them all, and it ends by itself when the last of them has let go or died.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elbowroom._platform import processes

# Ray can be asked for "a node with a GPU" only by asking for some of one. So each governed task takes a
# sliver, and a lease leaves room for 500 of those.
SLIVER = 0.0001
_SHARE = 0.95
_LINGER_SECONDS = 3.0  # between one job and the next
_RENEWAL_SECONDS = 10.0


class Lease:
    def __init__(self, holder: str) -> None:
        """Start with a holder: on a busy node, an unheld lease can end before the first `hold` arrives."""
        context = ray.get_runtime_context()
        self._gpu = str(context.get_accelerator_ids()["GPU"][0])
        self._holders = {holder}
        self._is_over = False
        self._lock = threading.Lock()
        threading.Thread(target=self._expire, args=(context.current_actor,), daemon=True).start()

    def hold(self, holder: str) -> str | None:
        with self._lock:
            self._holders.add(holder)
            return None if self._is_over else self._gpu

    def drop(self, holder: str) -> None:
        with self._lock:
            self._holders.discard(holder)

    def _expire(self, handle: Any) -> None:
        held_at = time.monotonic()
        while not self._is_over:
            time.sleep(0.25)
            with self._lock:
                self._holders = set(filter(processes.pid_of, self._holders))
                held_at = time.monotonic() if self._holders else held_at
                self._is_over = time.monotonic() - held_at > _LINGER_SECONDS
        ray.kill(handle)


_Lease = ray.remote(num_gpus=_SHARE, num_cpus=0)(Lease)


@dataclass
class _Slot:
    lease: Any
    gpu: str | None = None
    answer: Future[str | None] | None = None  # not `ray.wait`, which would give a task's core to another
    asked_at: float = -math.inf


class Leases:
    """The leases of one process on this node. GPUs have Ray's names, which suit CUDA_VISIBLE_DEVICES."""

    def __init__(self, holder: int) -> None:
        self._holder = processes.identity(holder) or ""
        self._node = ray.get_runtime_context().get_node_id()
        resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == self._node)
        self.total = int(resources.get("GPU", 0))
        self._slots: dict[int, _Slot] = {}

    def adjust(self, wanted: int, busy: Collection[str] = ()) -> list[str]:
        """Hold or ask for that many GPUs, keeping the busy ones. Return those held, without waiting."""
        self._slots = {number: slot for number, slot in self._slots.items() if self._renew(slot)}
        held = {number: slot.gpu for number, slot in self._slots.items() if slot.gpu}
        spare = [number for number in self._slots if held.get(number) not in busy]
        for number in sorted(spare, key=held.__contains__)[: max(0, len(self._slots) - wanted)]:
            self._slots.pop(number).lease.drop.remote(self._holder)
            held.pop(number, None)
        for number in range(self.total):
            if len(self._slots) < wanted and number not in self._slots:
                self._ask(number)
        return sorted(held.values())

    def is_gathering(self, patience_seconds: float) -> bool:
        """Return whether a lease was asked for just now. Until it comes, jobs should not fill the others."""
        awaited = (slot for slot in self._slots.values() if not slot.gpu)
        return any(time.monotonic() - slot.asked_at < patience_seconds for slot in awaited)

    def _renew(self, slot: _Slot) -> bool:
        """Renew a lease if that is due. Return False if it has expired, or Ray has killed it."""
        if slot.answer and slot.answer.done():
            slot.gpu, slot.answer = None if slot.answer.exception() else slot.answer.result(), None
            return slot.gpu is not None
        if not slot.answer and time.monotonic() - slot.asked_at > _RENEWAL_SECONDS:
            slot.answer, slot.asked_at = slot.lease.hold.remote(self._holder).future(), time.monotonic()
        return True

    def _ask(self, number: int) -> None:
        try:
            lease = _Lease.options(
                name=f"{self._node}/{number}",
                namespace="elbowroom",
                lifetime="detached",
                get_if_exists=True,
                scheduling_strategy=NodeAffinitySchedulingStrategy(self._node, soft=False),
            ).remote(self._holder)
        except ValueError:  # it came and went between Ray's two look-ups
            return
        self._renew(self._slots.setdefault(number, _Slot(lease)))
