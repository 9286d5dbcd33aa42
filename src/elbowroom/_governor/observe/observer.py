"""Reads the shared pages, NVML and the host as one observation, and writes to the shared pages."""

from __future__ import annotations

import itertools
import os
import socket
import stat
import struct
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from elbowroom._core import host_copies, overcommit, sizing
from elbowroom._core.capacity import ceiling
from elbowroom._core.pressure import fallback
from elbowroom._core.pressure.waiters import must_ask
from elbowroom._core.state import State
from elbowroom._cuda.nvml import Gpus
from elbowroom._cuda.shared_page import Changes, Rescued, SharedPage
from elbowroom._model.events import Observed
from elbowroom._model.readings import HostReading, ProcessReading
from elbowroom._platform import process_trees, procfs
from elbowroom._platform.host import Host

_MOST_DATAGRAMS = 1024  # at a time, so that a flood cannot keep us from answering
_HOST_SECONDS = 0.05


class Observer:
    def __init__(self, notify_socket: socket.socket) -> None:
        self.gpus, self.trees = Gpus(), process_trees.Trees()
        self.shared_pages: dict[int, SharedPage] = {}
        self.rescues: list[tuple[int, Rescued]] = []  # that the latest observation found, each with its job
        self.placement_questions: deque[tuple[int, socket.socket]] = deque()  # of scripts' programs, by pid
        self._notify_socket = notify_socket
        self._host = Host(time.monotonic())
        self._memory, self._memory_at = (0, 0), -_HOST_SECONDS
        self._by_inode: dict[int, int] = {}
        self._keys = itertools.count(1)
        self._changes: dict[int, Changes] = {}
        self._free_bytes: list[int] = []
        self._began_at = 0.0  # the latest observation

    def free_memory_changed(self) -> bool:
        return self.gpus.free_bytes() != self._free_bytes

    def observe(self) -> Observed:
        now = self._began_at = time.monotonic()
        if now - self._memory_at >= _HOST_SECONDS:
            self._memory, self._memory_at = self._host.memory(), now
        host = HostReading(
            *self._memory, self._host.cores, self._host.busy_cores(now), self.trees.measure(now)
        )
        self._free_bytes = self.gpus.free_bytes()
        before, self._changes = (
            self._changes,
            {key: shared_page.changes() for key, shared_page in self.shared_pages.items()},
        )
        gpus = self.gpus.read(now, self.trees.job_of, relist=self._changes != before)
        processes = tuple(self._read(shared_page) for shared_page in self.shared_pages.values())
        self.rescues = [
            (each.job, found) for each in self.shared_pages.values() for found in each.take_rescues()
        ]
        if dead := {reading.key for reading in processes if not reading.alive}:
            self._by_inode = {inode: key for inode, key in self._by_inode.items() if key not in dead}
            for key in dead:
                self.shared_pages.pop(key).close()
        return Observed(time.monotonic(), gpus, processes, host)

    def _read(self, shared_page: SharedPage) -> ProcessReading:
        reading: ProcessReading = shared_page.read(self._changes[shared_page.key])
        if reading.is_ending and not self.trees.is_command(shared_page.job, shared_page.pid):
            return replace(reading, is_ending=False)
        return reading

    def publish(self, state: State) -> None:
        """Write each process's ceilings and rooms, where it must ask first, and whether it keeps its copy."""
        keepers = host_copies.keepers(state)
        rooms = {uuid: sizing.rooms(state, gpu) for uuid, gpu in state.gpus.items()}
        for key, shared_page in self.shared_pages.items():
            process = state.processes[key]
            ceilings = {
                uuid: ceiling(state, process, gpu)
                for uuid in process.reading.holdings
                if (gpu := state.gpus.get(uuid)) and process.reading.steady
            }
            shared_page.post_rooms(self._began_at, {uuid: each.get(process) for uuid, each in rooms.items()})
            job = state.running.get(process.reading.job)
            overflows = {
                uuid: (fallback.limit(state, process, gpu), fallback.most_overflow(state, process, gpu))
                for uuid in process.reading.holdings
                if (gpu := state.gpus.get(uuid))
            }
            shared_page.post_limits(job.spec.max_wait if job else None, overflows)
            blocked = {gpu.uuid for gpu in state.gpus.values() if must_ask(process, gpu)}
            shared_page.post_allowances(
                {uuid: overcommit.allowance(process, gpu) for uuid, gpu in state.gpus.items()}
            )
            shared_page.keep_copy(state.now, keepers.get(process))
            shared_page.post(state.now, blocked, ceilings)
            shared_page.note(process.park_reason)

    def receive_pages(self, adopt: Callable[[SharedPage], int | None]) -> None:
        """Empty the socket. `adopt` returns a standalone process's job id, or None if it is foreign."""
        for _ in range(_MOST_DATAGRAMS):
            try:
                _, extras, _, _ = self._notify_socket.recvmsg(1, 256, socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                return
            parts = {kind: data for _, kind, data in extras}
            pid, uid, _ = struct.unpack("iII", parts[socket.SCM_CREDENTIALS])
            for (descriptor,) in struct.iter_unpack("i", parts.get(socket.SCM_RIGHTS, b"")):
                if uid == os.geteuid() and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    self.placement_questions.append((pid, socket.socket(fileno=descriptor)))
                elif uid != os.geteuid() or not self._map_page(descriptor, pid, adopt):
                    os.close(descriptor)

    def _map_page(self, descriptor: int, pid: int, adopt: Callable[[SharedPage], int | None]) -> bool:
        inode = os.fstat(descriptor).st_ino
        if inode in self._by_inode:
            return False
        try:
            shared_page = SharedPage(descriptor, next(self._keys), pid, procfs.ancestors(pid))
        except (OSError, ValueError):
            return False
        if not (job := shared_page.job or self.trees.job_of(pid) or adopt(shared_page)):
            return False
        shared_page.job = job
        self.shared_pages[shared_page.key], self._by_inode[inode] = shared_page, shared_page.key
        return True
