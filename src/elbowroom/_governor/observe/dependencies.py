"""Finds which holders of a GPU are waiting for which jobs, for the core to judge."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

from elbowroom._core import dependencies
from elbowroom._core.job import RunningJob
from elbowroom._core.state import State
from elbowroom._governor.connection import Connection
from elbowroom._governor.queue.live_job import LiveJob
from elbowroom._model.readings import Dependency, ProcessReading
from elbowroom._model.spec import Spec
from elbowroom._platform import blocking, processes
from elbowroom._platform.process_trees import Trees

_LEAST_REST_SECONDS, _MOST_REST_SECONDS = 0.5, 10.0
_REST_FACTOR = 100  # after a search, rest this many times as long as it took
_MOST_WORDS = 256  # of a command, that are tried as the name of a FIFO


class Dependencies:
    """Searches /proc only while one job waits and another, or a foreign process, is idle."""

    def __init__(
        self, trees: Trees, live: Mapping[int, LiveJob], watchers: Mapping[int, set[Connection]]
    ) -> None:
        self._trees, self._live, self._watchers = trees, live, watchers
        self._found: frozenset[Dependency] = frozenset()
        self._due_at = 0.0

    def find(self, state: State) -> frozenset[Dependency]:
        if not any(map(dependencies.is_waiting, state.jobs)):
            self._found = frozenset()
        elif time.monotonic() >= self._due_at:
            began = time.process_time()
            self._found = frozenset(self._search(state))
            rest_seconds = min(_MOST_REST_SECONDS, (time.process_time() - began) * _REST_FACTOR)
            self._due_at = time.monotonic() + max(_LEAST_REST_SECONDS, rest_seconds)
        return self._found

    def _search(self, state: State) -> Iterator[Dependency]:
        idle = [job for job in state.running.values() if dependencies.is_quiet(state, job)]
        foreign = {pid for gpu in state.gpus.values() for pid in dependencies.quiet_foreign_pids(gpu)}
        siblings = dependencies.quiet_siblings(state)
        if not (idle or foreign or siblings):
            return
        commands = self._waiting_commands(state)
        members: dict[int, set[int]] = defaultdict(set)
        for process in state.processes.values():  # a standalone process has no tree
            members[process.reading.job].add(process.reading.pid)
        nearby = blocking.in_sessions_of({*commands, *foreign}.union(*members.values()))
        for pid in nearby:
            if number := self._trees.job_of(pid):
                members[number].add(pid)
        owners = {pid: {number} for number, pids in members.items() for pid in pids} | commands
        snapshot = blocking.Snapshot(nearby)

        for pid in foreign:
            for other in _blocked_on(snapshot, [pid], owners):
                yield from (Dependency(None, number, is_certain=True, pid=pid) for number in owners[other])
        for process in siblings:
            yield from _within_job(state, snapshot, process.reading)
        for job in idle:
            yield from _between_jobs(state, snapshot, job, members[job.id], owners)

    def _waiting_commands(self, state: State) -> dict[int, set[int]]:
        """Return, by pid, the jobs that each `run`, `batch` or `wait` command is waiting for."""
        found: dict[int, set[int]] = defaultdict(set)
        for job in state.jobs:
            live = self._live[job.id]
            waiting = (*self._watchers.get(job.id, ()), *self._watchers.get(job.spec.batch or 0, ()))
            owner = None if live.standalone else processes.pid_of(live.record.owner)
            for pid in filter(None, (owner, *(client.pid for client in waiting))):
                found[pid].add(job.id)
        return dict(found)


def _within_job(state: State, snapshot: blocking.Snapshot, holder: ProcessReading) -> Iterator[Dependency]:
    readings = (process.reading for process in state.processes.values())
    waiters = {each.pid for each in readings if each.job == holder.job and each.requests}
    for pid in _blocked_on(snapshot, [holder.pid], waiters):
        yield Dependency(None, holder.job, is_certain=True, pid=holder.pid, awaited_pid=pid)


def _between_jobs(
    state: State, snapshot: blocking.Snapshot, job: RunningJob, pids: set[int], owners: Mapping[int, set[int]]
) -> Iterator[Dependency]:
    """Yield what the job's processes, `pids`, wait for. `owners` has the jobs that belong to each pid."""
    others = {pid for pid, numbers in owners.items() if numbers != {job.id}}
    certain = {number for pid in _blocked_on(snapshot, pids - others, others) for number in owners[pid]}
    adjacent = pids.union(snapshot.pipe_peers(pids), *map(snapshot.children, pids))
    likely = {number for pid in adjacent & others for number in owners[pid]}
    likely -= {each.id for each in state.ancestors(job.spec)}  # they may only be collecting its output
    if any(map(snapshot.is_opening_fifo, pids)):
        named = _named_fifos(job.spec)
        for other in filter(dependencies.is_waiting, state.jobs):
            if theirs := _named_fifos(other.spec):
                (certain if theirs & named else likely).add(other.id)
    for awaited in (certain | likely) - {job.id}:
        yield Dependency(job.id, awaited, is_certain=awaited in certain)


def _blocked_on(snapshot: blocking.Snapshot, start: Iterable[int], targets: Container[int]) -> set[int]:
    """Return the targets on which these processes are blocked, also by way of others such as `tee`."""
    found: set[int] = set()
    seen, frontier = set(start), list(start)
    while frontier:
        for pid in snapshot.blockers(frontier.pop()) - seen:
            seen.add(pid)
            if pid in targets:
                found.add(pid)
            else:
                frontier.append(pid)
    return found


def _named_fifos(spec: Spec) -> set[str]:
    """Return the FIFOs that its command names. A queued job has opened none yet."""
    words = re.findall(r"""[^\s'"<>|;&=()]+""", spec.command)[:_MOST_WORDS]
    paths = (os.path.join(spec.directory, word) for word in words)
    return {os.path.realpath(path) for path in paths if blocking.is_fifo(path)}
