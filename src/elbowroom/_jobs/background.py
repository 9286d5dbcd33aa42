"""Follows the processes that a job's command has left running, until they have ended or are idle."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Collection

from elbowroom._base.errors import UserError
from elbowroom._base.messages import duration, say
from elbowroom._jobs import idleness, outcome, tmux
from elbowroom._jobs.idleness import Idleness
from elbowroom._jobs.outcome import BackgroundResult
from elbowroom._jobs.tree import ProcessTree
from elbowroom._platform import activity, procfs
from elbowroom._platform.procfs import Stat
from elbowroom._protocol import requests
from elbowroom._protocol.client import BRIEF_SECONDS, Client
from elbowroom._protocol.schema import GpuUse

_SAMPLE_SECONDS, _LONGEST_SAMPLE_SECONDS = 1.0, 10.0
_REST_FACTOR = 100  # a sample reads every process of the machine, and may take 1% of a core


class Background:
    def __init__(
        self, client: Client, tree: ProcessTree, job: int, title: str, *, scripts: list[str], attached: bool
    ) -> None:
        self._client, self._tree, self._job, self._title = client, tree, job, title
        self._scripts, self._attached = scripts, attached
        self._uses_tmux = tmux.is_used_by(scripts)
        self._began_at = self.sample_at = time.monotonic()
        self._idleness = Idleness(self._began_at)
        self._processes: list[Stat] = []
        self._in_tmux: set[tuple[int, int]] = set()  # outside our tree: followed, but never signalled
        self._lasting: set[tuple[int, int]] = set()  # our children that did not end with the command
        self._exits_seen = 0
        self._has_announced = self._saw_tmux = False
        self.is_over = False

    def update(self) -> None:
        """Set `is_over` if no process is left, or only idle ones."""
        now, began_cpu_seconds = time.monotonic(), time.process_time()
        is_early = now - self._began_at < outcome.FOLLOWING_SECONDS
        expects_tmux = self._uses_tmux and is_early  # what `send-keys` types takes a moment to start
        if not (self._tree.reap() or expects_tmux or self._in_tmux):
            self._processes, self.is_over = [], True
            return
        if now < self.sample_at and self._exits_seen == len(self._tree.exits):
            return
        self._exits_seen = len(self._tree.exits)
        # A scan can miss a process that forks and exits meanwhile, so an empty one is repeated.
        self._processes = self._scan(expects_tmux) or self._scan(expects_tmux)
        self.is_over = not (self._processes or expects_tmux)
        if self.is_over:
            self._tree.reap()
        elif now >= self.sample_at:
            self._sample(now, is_early=is_early)
            rest_seconds = _REST_FACTOR * (time.process_time() - began_cpu_seconds)
            self.sample_at = now + min(
                max(_SAMPLE_SECONDS, rest_seconds * (not is_early)), _LONGEST_SAMPLE_SECONDS
            )

    def _scan(self, expects_tmux: bool) -> list[Stat]:
        table = procfs.table()
        if expects_tmux:
            self._in_tmux.update(map(_identity, tmux.started_since(self._tree.start_ticks, table)))
        outside = [each for each in table.values() if _identity(each) in self._in_tmux]
        outside += procfs.descendants(table, [each.pid for each in outside], lambda _: False)
        self._in_tmux = set(map(_identity, outside))
        own = self._tree.members(table)
        self._saw_tmux |= bool(outside) or any(each.name == tmux.SERVER_NAME for each in own)
        return list({each.pid: each for each in own + outside}.values())

    def _sample(self, now: float, *, is_early: bool) -> None:
        self._idleness.observe(now, [activity.of(each) for each in self._processes])
        if is_early:
            return
        self._lasting.update(_identity(each) for each in self._processes if self._tree.is_child(each))
        if not self._has_announced:
            self._has_announced = True
            text = f"{self._title} goes on in {outcome.background(self._processes)}."
            if not (use := self._ask_governor(None)).is_waiting:
                limit = duration(idleness.polling_seconds(use))
                text += f" If that only polls, the job ends by itself {limit} after its last work."
            say(f"{text} Ctrl-C cancels it." if self._attached else text)
            self._ask_governor(text)
        self.is_over = self._idleness.is_idle(GpuUse()) and self._idleness.is_idle(self._ask_governor(None))

    def _ask_governor(self, notice: str | None) -> GpuUse:
        """Return the job's use of the GPU. With no governor, assume that it waits for memory."""
        if self._client.socket:
            with contextlib.suppress(UserError):
                request = requests.Background(job=self._job, notice=notice)
                return GpuUse(*self._client.ask(request, BRIEF_SECONDS))
        return GpuUse(is_waiting=True)

    def remains(self, signalled: Collection[int]) -> BackgroundResult:
        failures = [
            each
            for each in self._tree.exits
            if outcome.is_failure(each, signalled, has_lasted=_identity(each.process) in self._lasting)
        ]
        helpers = [each for each in failures if outcome.is_stopped_helper(each, signalled)]
        if helpers and not any(re.search(r"\b(?:p?kill|killall)\b", text) for text in self._scripts):
            helpers = []
        failure = next((each for each in failures if each not in helpers), None)
        return BackgroundResult(failure, self._processes if self.is_over else [], self._saw_tmux, helpers)


def _identity(process: Stat) -> tuple[int, int]:
    return process.pid, process.start_ticks
