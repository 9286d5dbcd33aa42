"""Matches NVML's entries to our processes: by pid or, where the pids are another namespace's, by size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from elbowroom._base.sizes import GIB
from elbowroom._core.state import Gpu, Process
from elbowroom._model.readings import NvmlProcess

MOST_IMPLICIT_BYTES = 2 * GIB


def match(present: list[Process], gpu: Gpu, listed: Mapping[int, NvmlProcess], leaving: set[int]) -> None:
    """Set `nvml_pid` for those of the GPU's processes that have an entry. Those in `leaving` are nobody's."""
    living = [process for process in present if process.reading.alive]
    for process in living:
        if process.reading.pid in listed and process.nvml_pid is None:
            process.nvml_pid = process.reading.pid
    guessed = {each: each.nvml_pid for each in living if each.nvml_pid not in (None, each.reading.pid)}
    is_wrong = any(_is_contradicted(process, gpu, listed.get(pid or 0)) for process, pid in guessed.items())
    if is_wrong or (guessed and _could_match_more(living, gpu, _spare(present, listed, leaving), listed)):
        for process in guessed:  # two of a size were taken for each other
            process.nvml_pid = None
    taken, spare = {each.nvml_pid for each in present} | leaving, _spare(present, listed, leaving)
    unmatched = [each for each in living if each.nvml_pid is None] if spare else []
    for process in sorted(unmatched, key=lambda each: each.usage(gpu.uuid).resident_bytes):
        process.nvml_pid = _nearest(process, gpu, spare.values())
        spare.pop(process.nvml_pid or 0, None)
        taken.add(process.nvml_pid)
    for process, pid in guessed.items():
        is_free = process.nvml_pid is None and pid not in taken
        if is_free and not _is_contradicted(process, gpu, listed.get(pid or 0)):
            process.nvml_pid = pid


def _spare(
    present: list[Process], listed: Mapping[int, NvmlProcess], leaving: set[int]
) -> dict[int, NvmlProcess]:
    taken = {each.nvml_pid for each in present} | leaving
    return {pid: entry for pid, entry in listed.items() if pid not in taken and entry.user is None}


def _could_match_more(
    living: list[Process], gpu: Gpu, spare: Mapping[int, NvmlProcess], listed: Mapping[int, NvmlProcess]
) -> bool:
    """Return whether only a taken entry fits one process, while a spare one fits another that has one."""
    left = [each for each in living if each.nvml_pid is None and not _nearest(each, gpu, spare.values())]
    return any(_nearest(each, gpu, listed.values()) for each in left) and any(
        _nearest(each, gpu, spare.values()) for each in living if each.nvml_pid is not None
    )


def _is_contradicted(process: Process, gpu: Gpu, entry: NvmlProcess | None) -> bool:
    """Return whether the entry, or the lack of one, shows that the process was matched wrongly."""
    holding = process.reading.holdings[gpu.uuid]
    if process.is_moving or not process.reading.steady:
        return False
    if not holding.contexts:
        return entry is not None
    return entry is None or (entry.bytes is not None and entry.bytes < holding.resident_bytes)


def _nearest(process: Process, gpu: Gpu, spare: Iterable[NvmlProcess]) -> int | None:
    """Return the pid of the spare entry that is nearest in size to the process, if any could be its own.

    A process with only a context matches only entries that appeared after it. One with allocations may match
    an older entry, since a new governor sees its entry before its shared page.
    """
    holding = process.reading.holdings[gpu.uuid]
    if not holding.contexts or not process.reading.steady or process.is_moving:
        return None
    sizes = {
        entry.pid: entry.bytes
        for entry in spare
        if entry.bytes is not None
        and 0 <= entry.bytes - holding.resident_bytes <= MOST_IMPLICIT_BYTES
        and (
            holding.bytes or entry.pid not in gpu.foreign or gpu.foreign[entry.pid].seen_at > process.seen_at
        )
    }
    return min(sizes, key=sizes.__getitem__, default=None)
