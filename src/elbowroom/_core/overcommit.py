"""Stands in for the driver's refusals on a GPU that grants what does not fit.

Under WSL such an allocation spills to host RAM, and every program on the GPU crawls. Where the GPU's memory
is the host's, the kernel kills something. So a process asks before it goes beyond its allowance, and takes
a refusal as it would the driver's.
"""

from __future__ import annotations

from dataclasses import replace

from elbowroom._base.sizes import MIB
from elbowroom._core import tuning
from elbowroom._core.state import Gpu, Process, State
from elbowroom._model.readings import GpuReading, NvmlProcess

CONTEXT_BYTES = 256 * MIB  # a guess, where nothing measures a context
FULL_SHARE = 1 / 16  # with less free than this, a process that has spilled is taken to be spilling still


def recounted(state: State, gpu: Gpu, reading: GpuReading) -> GpuReading:
    """Return the reading, made good with the shims' own counts."""
    present = [each for each in state.processes.values() if gpu.uuid in each.reading.holdings]
    living = [each for each in present if each.reading.alive and gpu.uuid in each.gpus]
    if reading.memory == "paged":
        usable = reading.used_bytes + reading.free_bytes
        used = min(usable, max(reading.used_bytes, sum(each.usage(gpu.uuid).bytes for each in living)))
        return replace(reading, used_bytes=used, free_bytes=usable - used)
    listed = _with_job_ram(state, gpu, living, reading)
    used = sum(entry.bytes or 0 for entry in listed)
    is_departing = state.now - gpu.departure_at < tuning.DEPARTURE_SECONDS
    if is_departing or not all(each.reading.alive and each.reading.steady for each in present):
        used = max(used, gpu.size_bytes + gpu.excess_bytes - reading.free_bytes)  # it is on its way back
    return replace(reading, listed=listed, used_bytes=min(used, reading.total_bytes - reading.free_bytes))


def _with_job_ram(
    state: State, gpu: Gpu, living: list[Process], reading: GpuReading
) -> tuple[NvmlProcess, ...]:
    """Return who holds the host's memory, as a GPU's. The rest of the machine's use is neither used nor free.

    A job's RAM counts towards its first process. Another namespace's entries may be ours, and are left out.
    """
    entries = {entry.pid: entry for entry in reading.listed if entry.user}
    ram = {number: use.ram_bytes for number, use in state.host.trees.items()}
    for process in living:
        pid, job = process.reading.pid, process.reading.job
        explicit, listed = process.usage(gpu.uuid).bytes, pid in entries and entries[pid].bytes
        held = max(explicit, listed) if listed else explicit + CONTEXT_BYTES
        entries[pid] = NvmlProcess(pid, held + ram.pop(job, 0), mine=True, job=job)
    return tuple(entries.values())


def allowance(process: Process, gpu: Gpu) -> int | None:
    """Return what the process may hold explicitly before it has to ask, or None if it never has to.

    The shares of the free memory add up to less than half, since they are taken unannounced.
    """
    if not gpu.reading.overcommits or _is_spilling(process, gpu):
        return None
    spare = 0 if gpu.blocked else max(0, gpu.reading.free_bytes - gpu.promised_bytes)
    return process.usage(gpu.uuid).bytes + spare // (2 * len(gpu.holders) + 2)


def must_refuse(process: Process, gpu: Gpu, size_bytes: int, free_bytes: int) -> bool:
    return gpu.reading.overcommits and size_bytes > free_bytes and not _is_spilling(process, gpu)


def _is_spilling(process: Process, gpu: Gpu) -> bool:
    return process.has_spilled and gpu.reading.free_bytes < gpu.size_bytes * FULL_SHARE
