"""Tells whether the foreign processes on a GPU are idle, and so not expected to grow or to end.

NVML may not list them at all. The evidence is their total memory, and the GPU's utilisation while none of
our own processes is at work.
"""

from __future__ import annotations

from elbowroom._base.sizes import GIB
from elbowroom._core import tuning
from elbowroom._core.job import NEVER
from elbowroom._core.state import Gpu, State

MOST_DESKTOP_BYTES = 2 * GIB
BUSY_PERCENT = 3
BUSY_DESKTOP_PERCENT = 25  # drawing the screen takes some


def track_idleness(state: State, gpu: Gpu) -> None:
    """Update `gpu.foreign_idle_seconds`. Time in which the load may be our own does not count."""
    elapsed = 0.0 if gpu.sampled_at == NEVER else state.now - gpu.sampled_at
    gpu.sampled_at = state.now
    held = gpu.foreign_bytes + gpu.hidden_bytes
    is_busy = gpu.reading.busy_percent >= (BUSY_DESKTOP_PERCENT if gpu.reading.has_display else BUSY_PERCENT)
    may_be_ours = any(
        state.now - process.worked_at < tuning.BUSY_SECONDS and process.held(gpu.uuid)
        for process in state.processes.values()
    )
    if abs(held - gpu.foreign_idle_bytes) > gpu.noise_bytes or (is_busy and not may_be_ours):
        gpu.foreign_idle_seconds, gpu.foreign_idle_bytes = 0.0, held
    elif not is_busy:
        gpu.foreign_idle_seconds += elapsed


def are_idle(gpu: Gpu) -> bool:
    return gpu.foreign_idle_seconds >= tuning.FOREIGN_IDLE_SECONDS


def _unlisted_within_capacity(gpu: Gpu) -> int:
    if not gpu.has_hidden_user:
        return 0
    return max(0, gpu.unlisted_bytes - max(0, gpu.excess_bytes - gpu.foreign_bytes))


def seconds_until_permanent(gpu: Gpu) -> float | None:
    """Return how long unlisted memory has to be idle to count as permanent, or None if it never does.

    More than a desktop takes, on a GPU with no display, can only be a program's, and that may end.
    """
    if not (unlisted := _unlisted_within_capacity(gpu)):
        return None
    if unlisted <= min(MOST_DESKTOP_BYTES, gpu.size_bytes // 4):
        return tuning.DESKTOP_SECONDS if gpu.reading.has_display else tuning.FOREIGN_IDLE_SECONDS
    return tuning.LARGE_DESKTOP_SECONDS if gpu.reading.has_display else None


def permanent_bytes(gpu: Gpu) -> int:
    """Return the unlisted memory that is taken for a display's or the driver's, and is not waited for."""
    seconds = seconds_until_permanent(gpu)
    is_permanent = seconds is not None and gpu.foreign_idle_seconds >= seconds
    return _unlisted_within_capacity(gpu) if is_permanent else 0
