"""Decides which GPUs may be tested, and with how much memory, without harm to anyone's work."""

from __future__ import annotations

from elbowroom._base.sizes import GIB, MIB
from elbowroom._model.readings import GpuReading

_LEAST_FREE_BYTES = 2 * GIB  # a context takes about half of one
_MOST_TESTED_BYTES, _MODEST_BYTES = 8 * GIB, 128 * MIB


def unlisted_bytes(gpu: GpuReading) -> int:
    """Return the memory of processes that NVML does not list, if it is more than the usual little."""
    if any(entry.bytes is None for entry in gpu.listed):
        return 0
    rest = gpu.used_bytes - sum(entry.bytes or 0 for entry in gpu.listed)
    return rest if rest > max(gpu.total_bytes // 64, GIB // 2) else 0


def obstacle(gpu: GpuReading) -> str | None:
    """Return why the GPU may not be tested, or None if it may."""
    workers = [entry for entry in gpu.listed if not entry.display]
    if gpu.mode == "mig":
        return "it is split by MIG"
    if gpu.mode == "prohibited" or (gpu.mode == "exclusive" and workers):
        return "its compute mode admits no further process"
    if unlisted_bytes(gpu) or not all(entry.mine for entry in workers):
        return "someone else's work may be on it"
    if gpu.free_bytes < min(_LEAST_FREE_BYTES, gpu.total_bytes // 2):
        return "it is nearly full"
    return None


def tested_bytes(gpu: GpuReading, *, is_simulated: bool) -> int:
    """Return how much memory to test: little if it is really host RAM, or a running job may grow."""
    is_modest = is_simulated or not all(entry.display for entry in gpu.listed)
    return min(gpu.free_bytes // 2, _MODEST_BYTES if is_modest else _MOST_TESTED_BYTES)
