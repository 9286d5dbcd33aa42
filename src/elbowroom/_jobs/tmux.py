"""Finds the work that a job has handed to a tmux server outside its own process tree."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from elbowroom._platform import procfs
from elbowroom._platform.procfs import Stat

SERVER_NAME = "tmux: server"
_STARTS_WORK = re.compile(
    r"^[^#\n]*\btmux\b.*?\b(new(-session)?\b.*\W-\w*d|(new-window|neww|split-window|splitw|send)\b)", re.M
)


def is_used_by(texts: Sequence[str]) -> bool:
    """Return whether a command or one of its scripts starts something in tmux."""
    return any("tmux" in text and _STARTS_WORK.search(text) for text in texts)


def started_since(start_ticks: int, processes: Mapping[int, Stat]) -> list[Stat]:
    """Return what has started since then under our user's tmux servers, except in our own pane.

    tmux does not record who asked for a process, so this may include another job's.
    """
    ancestors = {pid := os.getpid()}
    while pid in processes and (pid := processes[pid].parent) not in ancestors:
        ancestors.add(pid)
    servers = [each.pid for each in processes.values() if each.name == SERVER_NAME and _is_ours(each.pid)]
    below = procfs.descendants(processes, servers, lambda each: each.pid in ancestors)
    return [each for each in below if each.start_ticks >= start_ticks]


def _is_ours(pid: int) -> bool:
    return procfs.read(pid, "status").partition("\nUid:")[2].split()[:1] == [str(os.getuid())]
