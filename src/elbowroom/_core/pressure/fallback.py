"""Decides when a call is left to its process's own remedies, and how much host RAM those may take.

They are its other threads, the rescue of a library's small need, and the limit of --overflow.
"""

from __future__ import annotations

from elbowroom._core import foreign_activity, tuning
from elbowroom._core.pressure.answers import Served
from elbowroom._core.pressure.supply import Supply
from elbowroom._core.state import Gpu, Process, State, Waiter
from elbowroom._model.actions import Answer


def _allowed(state: State, process: Process, gpu: Gpu) -> int:
    """Return the process's part of its job's limit: what the job's other processes have not taken."""
    usage, job = process.usage(gpu.uuid), state.running.get(process.reading.job)
    if job is None:
        return usage.own_overflow_limit
    of_others = job.overflow.get(gpu.uuid, 0) - usage.overflow_bytes
    of_job = job.spec.overflow_bytes + int(job.spec.overflow_fraction * gpu.size_bytes)
    return max(usage.own_overflow_limit, of_job - max(0, of_others))


def limit(state: State, process: Process, gpu: Gpu) -> int:
    """Return the most overflow that it may take for requests that do not fit the GPU.

    It is not failed for what our other jobs hold, so that counts as in the last resort.
    """
    allowed = _allowed(state, process, gpu)
    return allowed + Supply(state, gpu).of_ours(process) if allowed else 0


def most_overflow(state: State, process: Process, gpu: Gpu) -> int:
    """Return the most overflow that host RAM has room for."""
    return process.usage(gpu.uuid).overflow_bytes + state.spare_ram_bytes if gpu.reading.maps_host_ram else 0


def spares_a_wait(state: State, supply: Supply, waiter: Waiter) -> bool:
    """Return whether its limit is to serve a call that otherwise waits for foreign processes."""
    process, request = waiter
    gpu, overflow_bytes = supply.gpu, process.usage(request.gpu).overflow_bytes
    lacking = overflow_bytes + max(1, request.bytes - gpu.reading.free_bytes)
    if not (request.has_fallback and supply.of_ours(process) < lacking <= _allowed(state, process, gpu)):
        return False
    has_waited = state.now - request.since >= tuning.FOREIGN_OVERFLOW_SECONDS
    return bool(overflow_bytes) or has_waited or foreign_activity.are_idle(gpu)


def answer(state: State, waiter: Waiter) -> Served:
    """Leave the call to its process, once it is known whether the driver can map host RAM."""
    process, request = waiter
    if (
        not state.gpus[request.gpu].reading.maps_host_ram
        and state.now - process.seen_at < tuning.PROBE_SECONDS
    ):
        return Served([])
    return Served([Answer(process.reading.key, request.slot, request.question, go=False, falls_back=True)])
