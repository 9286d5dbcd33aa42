"""The batch's agents: one on each node that Ray lists, each with one call under way."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elbowroom._ray.agent import Agent
from elbowroom._ray.connection import gist
from elbowroom._ray.messages import BatchInfo, Orders, Report

_SURVEY_SECONDS = 1.0
_CLOSING_SECONDS = 5.0
_MOST_FAILURES = 3  # in a row. Ray's memory monitor, for one, may kill an agent on a node that is sound
_Agent = ray.remote(num_cpus=0)(Agent)


@dataclass(eq=False)
class Node:
    id: str
    name: str
    agent: Any
    orders: Orders = field(default_factory=Orders)  # for the next call
    call: Future[Report | str] | None = None
    sent: Orders | None = None
    called_at: float = 0.0
    has_answered: bool = False
    footprints_sent: Counter[str] = field(default_factory=Counter)  # by key


@dataclass
class Loss:
    reason: str
    is_fault: bool  # the node is up, but cannot serve this batch


class AgentPool:
    def __init__(self, info: BatchInfo) -> None:
        self._info = info
        self.nodes: dict[str, Node] = {}  # by name
        self.descriptor, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # readable after an answer
        self._names: dict[str, str] = {}  # by id
        self._failures: Counter[str] = Counter()
        self._surveyed_at = -math.inf
        self.had_gpus = any(listed["Alive"] and listed["Resources"].get("GPU") for listed in ray.nodes())

    def recruit(self, *, without_gpus_too: bool) -> list[Node]:
        """Start an agent on each useful node that has none, and return those nodes."""
        if time.monotonic() - self._surveyed_at < _SURVEY_SECONDS:
            return []
        self._surveyed_at = time.monotonic()
        new = []
        for listed in ray.nodes():
            number, resources = listed["NodeID"], listed["Resources"]
            is_useful = resources.get("GPU") or (without_gpus_too and resources.get("CPU"))
            is_wanted = listed["Alive"] and is_useful and self._failures[number] < _MOST_FAILURES
            if is_wanted and (name := self._name(listed)) not in self.nodes:
                there = NodeAffinitySchedulingStrategy(number, soft=False)
                agent = _Agent.options(scheduling_strategy=there).remote(self._info)
                new.append(self.nodes.setdefault(name, Node(number, name, agent)))
        return new

    def _name(self, listed: dict[str, Any]) -> str:
        number = listed["NodeID"]
        if number not in self._names:
            is_named = listed["NodeName"] not in ("", listed["NodeManagerAddress"])
            name = listed["NodeName" if is_named else "NodeManagerHostname"]
            self._names[number] = f"{name}-{number[:6]}" if name in self._names.values() else name
        return self._names[number]

    def send(self, node: Node) -> None:
        node.sent, node.orders = node.orders, Orders(node.orders.number + 1)
        self._call(node)

    def _call(self, node: Node) -> None:
        node.call = call = node.agent.turn.remote(node.sent).future()
        node.called_at = time.monotonic()
        call.add_done_callback(self._wake)

    def _wake(self, _: object) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wakeup, b"!")

    def answers(self) -> Iterator[tuple[Node, Report | Loss]]:
        with contextlib.suppress(BlockingIOError):
            os.read(self.descriptor, 1 << 16)
        for node in list(self.nodes.values()):
            if not (node.call and node.call.done()):
                continue
            answer = node.call.exception() or node.call.result()
            if isinstance(answer, Report):
                self._failures[node.id], node.has_answered, node.call = 0, True, None
                yield node, answer
            elif not isinstance(answer, ray.exceptions.ActorUnavailableError):
                yield node, self._remove(node, answer)
            # It is for Ray to say when a node is dead. A hiccup of the network must not cost its jobs.
            elif time.monotonic() - node.called_at >= _SURVEY_SECONDS:
                self._call(node)

    def close(self) -> None:
        """Close the agents. If Ray killed them, each node would record its part of the batch as lost."""
        calls = [node.agent.close.remote() for node in self.nodes.values() if node.has_answered]
        ray.wait(calls, num_returns=len(calls), timeout=_CLOSING_SECONDS)

    def _remove(self, node: Node, cause: BaseException | str) -> Loss:
        del self.nodes[node.name]
        ray.kill(node.agent)
        if isinstance(cause, str):
            self._failures[node.id] = _MOST_FAILURES
            return Loss(cause, is_fault=True)
        if not any(listed["NodeID"] == node.id and listed["Alive"] for listed in ray.nodes()):
            return Loss("it has left the cluster", is_fault=False)
        if "No module named 'elbowroom" in str(cause):
            self._failures[node.id] = _MOST_FAILURES
            return Loss(
                "this release of Elbowroom is not installed beside its Ray; install it", is_fault=True
            )
        self._failures[node.id] += 1
        if self._failures[node.id] < _MOST_FAILURES:
            return Loss("Ray's worker there has died", is_fault=False)
        return Loss(f"Ray cannot keep a worker there: {gist(cause)}", is_fault=True)
