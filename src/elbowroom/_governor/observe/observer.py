"""The governor's eyes and hands: the ledgers, NVML and the host, read as one observation."""

from __future__ import annotations

import itertools
import os
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import replace

from elbowroom._core.ceiling import ceiling
from elbowroom._core.state import State
from elbowroom._cuda.nvml import Cards
from elbowroom._cuda.shared_page import Changes, Ledger, Rescued
from elbowroom._model.events import HostReading, Observed, ProcessReading
from elbowroom._platform import process_trees
from elbowroom._platform.host import Host

_MOST_RINGS = 1024  # at a time, so that a flood cannot keep us from answering
_HOST_SECONDS = 0.05


class Observer:
    def __init__(self, doorbell: socket.socket) -> None:
        self.cards, self.trees = Cards(), process_trees.Trees()
        self.ledgers: dict[int, Ledger] = {}
        self.rescues: list[tuple[int, Rescued]] = []  # that the latest observation found, each with its job
        self._doorbell = doorbell
        self._host = Host(time.monotonic())
        self._memory, self._memory_at = (0, 0), -_HOST_SECONDS
        self._by_inode: dict[int, int] = {}
        self._keys = itertools.count(1)
        self._changes: dict[int, Changes] = {}
        self._free_bytes: list[int] = []

    def free_memory_changed(self) -> bool:
        return self.cards.free_bytes() != self._free_bytes

    def observe(self, welcome: Callable[[Ledger], int | None]) -> Observed:
        """`welcome` gives a guest its job's number, or None to leave it foreign."""
        self._answer_the_door(welcome)
        now = time.monotonic()
        if now - self._memory_at >= _HOST_SECONDS:
            self._memory, self._memory_at = self._host.memory(), now
        host = HostReading(
            *self._memory, self._host.cores, self._host.busy_cores(now), self.trees.measure(now)
        )
        self._free_bytes = self.cards.free_bytes()
        before, self._changes = self._changes, {key: ledger.changes() for key, ledger in self.ledgers.items()}
        cards = self.cards.read(now, self.trees.job_of, relist=self._changes != before)
        processes = tuple(self._read(ledger) for ledger in self.ledgers.values())
        self.rescues = [(each.job, found) for each in self.ledgers.values() for found in each.take_rescues()]
        if dead := {reading.key for reading in processes if not reading.alive}:
            self._by_inode = {inode: key for inode, key in self._by_inode.items() if key not in dead}
            for key in dead:
                self.ledgers.pop(key).close()
        return Observed(time.monotonic(), cards, processes, host)

    def _read(self, ledger: Ledger) -> ProcessReading:
        reading = ledger.read(self._changes[ledger.key])
        if reading.is_ending and not self.trees.is_command(ledger.job, ledger.pid):
            return replace(reading, is_ending=False)
        return reading

    def post(self, state: State) -> None:
        """Leave each process what it needs to know until our next look, or if there is none."""
        blocked = {card.uuid for card in state.cards.values() if card.blocked}
        for key, ledger in self.ledgers.items():
            process = state.processes[key]
            ceilings = {
                uuid: ceiling(state, process, card)
                for uuid in process.reading.holdings
                if (card := state.cards.get(uuid)) and process.reading.steady
            }
            ledger.post(state.now, blocked, ceilings)
            ledger.note(process.motive, process.implicit)

    def _answer_the_door(self, welcome: Callable[[Ledger], int | None]) -> None:
        for _ in range(_MOST_RINGS):
            try:
                _, extras, _, _ = self._doorbell.recvmsg(1, 256, socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                return
            parts = {kind: data for _, kind, data in extras}
            pid, uid, _ = struct.unpack("iII", parts[socket.SCM_CREDENTIALS])
            for (descriptor,) in struct.iter_unpack("i", parts.get(socket.SCM_RIGHTS, b"")):
                if uid != os.geteuid() or not self._admit(descriptor, pid, welcome):
                    os.close(descriptor)

    def _admit(self, descriptor: int, pid: int, welcome: Callable[[Ledger], int | None]) -> bool:
        inode = os.fstat(descriptor).st_ino
        if inode in self._by_inode:
            return False
        try:
            ledger = Ledger(descriptor, next(self._keys), pid, process_trees.ancestors(pid))
        except (OSError, ValueError):
            return False
        if not (job := ledger.job or self.trees.job_of(pid) or welcome(ledger)):
            return False
        ledger.job = job
        self.ledgers[ledger.key], self._by_inode[inode] = ledger, ledger.key
        return True
