"""A batch's actor on one node. It holds the leases, and starts a node runner, since it must not fork."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
from multiprocessing.connection import Connection

from elbowroom._base.errors import UserError
from elbowroom._ray.leases import Leases
from elbowroom._ray.messages import BatchInfo, Orders, Report

_GATHER_SECONDS = 8.0  # a lease that takes longer may be waiting for other Ray work to end


class Agent:
    def __init__(self, info: BatchInfo) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._runner = subprocess.Popen(
                [sys.executable, "-m", "elbowroom._ray.node_runner", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ray kills a dead worker's group, and the jobs need a gentler end
            )
        self._connection = Connection(ours.detach())
        self._connection.send(info)
        self._leases = Leases(self._runner.pid)
        self._busy: list[str] = []
        self._latest: tuple[int, Report | str] | None = None

    def turn(self, orders: Orders) -> Report | str:
        """Carry out orders, and return the report or else why this node cannot serve the batch."""
        if not self._latest or self._latest[0] != orders.number:
            self._latest = orders.number, self._pass_on(orders)
        return self._latest[1]

    def _pass_on(self, orders: Orders) -> Report | str:
        leases = self._leases
        is_wanted = any(assignment.num_gpus for assignment in (*orders.candidates, *orders.queue.values()))
        most = leases.total if orders.most_gpus is None else orders.most_gpus
        orders.gpus = leases.adjust(most if is_wanted else 0, self._busy)
        orders.has_all_gpus = len(orders.gpus) == leases.total
        if leases.is_gathering(_GATHER_SECONDS):
            orders.candidates = [assignment for assignment in orders.candidates if not assignment.num_gpus]
        with contextlib.suppress(OSError):  # if it has exited, its last answer is still to be read
            self._connection.send(orders)
        try:
            answer: Report | UserError = self._connection.recv()
        except (EOFError, OSError):
            return f"the process that kept its jobs ended with status {self._runner.wait()}"
        if isinstance(answer, UserError):
            return str(answer)
        self._busy = answer.busy_gpus
        return answer

    def close(self) -> None:
        self._connection.close()
        self._runner.wait()
