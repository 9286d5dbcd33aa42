"""Which job each process belongs to, and the host RAM and CPU that each job uses."""

from __future__ import annotations

import contextlib
import mmap
import time
from dataclasses import dataclass, field

import psutil

from elbowroom._model.readings import TreeUse
from elbowroom._platform import procfs
from elbowroom._platform.procfs import Stat

_WINDOW_SECONDS, _LONGEST_WINDOW_SECONDS = 0.25, 1.0
_WINDOW_SECONDS_EACH = 0.005  # for each process, since reading hundreds takes milliseconds
_SHARING_MATTERS_BYTES = 256 << 20
_SHARING_PAUSE = 1000  # reading page tables holds up the job, so pause this many times as long as it took


@dataclass
class _Tree:
    supervisor: int
    is_member: bool  # there is no supervisor, and that pid is the job's own first process
    members: dict[int, Stat] = field(default_factory=dict)
    use: TreeUse = field(default_factory=lambda: TreeUse(0, 0.0))
    cpu_seconds: float | None = None
    unshared: float = 1.0  # the part of its members' memory that is not counted twice
    sharing_due: float = 0.0
    sharing_members: int = 0

    def is_command(self, process: Stat) -> bool:
        return self.supervisor == (process.pid if self.is_member else process.parent)


class Trees:
    """Each job's processes. A supervisor is a subreaper, so a process never changes its job."""

    def __init__(self) -> None:
        self._trees: dict[int, _Tree] = {}
        self._jobs: dict[int, int | None] = {}  # by pid
        self._measured_at = 0.0

    def track(self, job: int, supervisor: int, *, is_member: bool = False) -> None:
        if job not in self._trees or self._trees[job].supervisor != supervisor:
            self._trees[job] = _Tree(supervisor, is_member)
            self._jobs.clear()  # a nested supervisor takes its children from the enclosing job
            for tree in self._trees.values():
                tree.members.clear()

    def untrack(self, job: int) -> list[Stat]:
        """Forget a job, and return its processes as last seen."""
        tree = self._trees.pop(job, None)
        self._jobs = {pid: owner for pid, owner in self._jobs.items() if owner != job}
        return list(tree.members.values()) if tree else []

    def job_of(self, pid: int) -> int | None:
        if pid not in self._jobs:
            self._jobs[pid] = None
            if process := procfs.stat(pid):
                parent = process.parent
                supervised = (job for job, tree in self._trees.items() if tree.is_command(process))
                job = max(supervised, default=None) or (self.job_of(parent) if parent > 1 else None)
                if job is not None and not procfs.is_daemon(pid):
                    self._jobs[pid], self._trees[job].members[pid] = job, process
        return self._jobs[pid]

    def is_command(self, job: int, pid: int) -> bool:
        """Return whether it is the job's own command, and not a step of a script that may have others."""
        process, tree = procfs.stat(pid), self._trees.get(job)
        return bool(process and tree and tree.is_command(process))

    def measure(self, now: float) -> dict[int, TreeUse]:
        if not self._trees:
            self._jobs.clear()
        elif (elapsed := now - self._measured_at) >= self._window_seconds():
            self._measured_at = now
            pids = set(procfs.pids())
            for pid in self._jobs.keys() - pids:
                if (job := self._jobs.pop(pid)) is not None:
                    self._trees[job].members.pop(pid, None)
            for pid in pids - self._jobs.keys():
                self.job_of(pid)
            for tree in self._trees.values():
                _measure(tree, now, elapsed)
        return {job: tree.use for job, tree in self._trees.items()}

    def _window_seconds(self) -> float:
        count = sum(len(tree.members) for tree in self._trees.values())
        return min(_LONGEST_WINDOW_SECONDS, max(_WINDOW_SECONDS, count * _WINDOW_SECONDS_EACH))


def _measure(tree: _Tree, now: float, elapsed: float) -> None:
    found = filter(None, map(procfs.stat, {tree.supervisor, *tree.members}))
    cpu_seconds = sum(process.cpu_ticks for process in found) / procfs.TICKS_PER_SECOND
    sizes = [0, *filter(None, map(_private_bytes, tree.members))]
    total = sum(sizes)
    if total - max(sizes) < _SHARING_MATTERS_BYTES:
        tree.unshared = 1.0
    elif now >= tree.sharing_due or len(sizes) > 1.5 * tree.sharing_members:
        # Forked workers each seem to have all of their parent's memory.
        began = time.monotonic()
        proportional = 0
        for pid in tree.members:
            with contextlib.suppress(psutil.Error):
                proportional += psutil.Process(pid).memory_full_info().pss
        tree.unshared = min(1.0, proportional / total) or 1.0
        tree.sharing_due = now + (time.monotonic() - began) * _SHARING_PAUSE
        tree.sharing_members = len(sizes)
    cores = 0.0 if tree.cpu_seconds is None else max(0.0, cpu_seconds - tree.cpu_seconds) / elapsed
    tree.cpu_seconds = cpu_seconds
    tree.use = TreeUse(max(*sizes, int(total * tree.unshared)), cores)


def _private_bytes(pid: int) -> int:
    """Return its resident memory, less what files and shared memory account for."""
    pages = procfs.read(pid, "statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0
