"""Works out from an observation who holds what.

The shim counts explicit allocations exactly. NVML's figure for the same process, less that count, is its
implicit memory. What NVML lists and we cannot match to one of our processes is foreign.
"""

from __future__ import annotations

from collections.abc import Mapping

from elbowroom._base.sizes import GIB, MIB
from elbowroom._core import dependencies, foreign_activity, pid_matching, tuning
from elbowroom._core.job import NEVER, RunningJob
from elbowroom._core.pid_matching import MOST_IMPLICIT_BYTES
from elbowroom._core.pressure import parkability
from elbowroom._core.state import ForeignProcess, Gpu, Process, State
from elbowroom._model.events import Observed
from elbowroom._model.readings import (
    GpuReading,
    GpuUsage,
    NvmlProcess,
    ParkBlocker,
    ParkReason,
    ProcessReading,
    Residency,
)
from elbowroom._model.reasons import Code, Reason

Previous = dict[int, tuple[Mapping[str, GpuUsage], dict[str, int]]]  # explicit and implicit, by process
_NOT_OBEYED = (Residency.PARKING, Residency.RESIDENT), (Residency.RESTORING, Residency.PARKED)


def observe(state: State, seen: Observed) -> None:
    elapsed = seen.now - state.now
    state.now, state.host, state.stopped = seen.now, seen.host, seen.stopped
    state.foreign_needs = seen.foreign_needs
    before, state.processes = state.processes, {}
    previous = {key: (process.reading.holdings, dict(process.implicit)) for key, process in before.items()}
    for reading in seen.processes:
        state.processes[reading.key] = _update_process(state, before.get(reading.key), reading)
    state.gpus = {reading.uuid: state.gpus.get(reading.uuid) or Gpu(reading) for reading in seen.gpus}
    for gpu_reading in seen.gpus:
        _update_gpu(state, state.gpus[gpu_reading.uuid], gpu_reading)
    _update_jobs(state, previous, elapsed)
    state.processes = {key: process for key, process in state.processes.items() if process.reading.alive}
    dependencies.update(state, seen.dependencies)


def _update_process(state: State, process: Process | None, reading: ProcessReading) -> Process:
    if process is None:
        process = Process(reading, seen_at=state.now, park_reason=reading.park_reason)
        if reading.park_reason == ParkReason.MANUAL and (job := state.running.get(reading.job)):
            job.is_paused = True
        noted = {uuid: holding.implicit_bytes for uuid, holding in reading.holdings.items()}
        process.implicit = {uuid: count for uuid, count in noted.items() if count}
        if reading.residency != Residency.RESIDENT:
            process.moved_at, process.parks = state.now, 1
            process.doubtful_bytes = MOST_IMPLICIT_BYTES // 2
    _note_move(state, process, reading)
    process.reading = reading
    process.estimated.clear()
    if reading.worked:
        process.worked_at = state.now
    if reading.is_ending and process.ending_since == NEVER:
        process.ending_since = state.now
    return process


def _note_move(state: State, process: Process, reading: ProcessReading) -> None:
    """Record a park or restore that has completed since the last reading, or that was not obeyed."""
    before, after = Residency.PARKING if process.ordered else process.reading.residency, reading.residency
    process.ordered = False
    if after == Residency.PARKED and before in (Residency.RESIDENT, Residency.PARKING):
        process.moved_at, process.parks, process.refusals = state.now, process.parks + 1, 0
        process.fitted_at = NEVER
        # Too low a figure would lose its data at the restore, so unlisted memory counts as possibly its own.
        unowned = [state.gpus[uuid].unlisted_bytes for uuid in process.estimated & state.gpus.keys()]
        process.doubtful_bytes = min(max(unowned, default=0), MOST_IMPLICIT_BYTES)
    elif (before, after) in _NOT_OBEYED:
        process.refused_at, process.refusals = state.now, process.refusals + 1
    elif after == Residency.RESIDENT and before != after:
        process.moved_at = process.worked_at = state.now
        process.refusals = 0
    elif after == Residency.RESIDENT and any(each.since > process.refused_at for each in reading.requests):
        process.refusals = 0  # it has been continued
    if after == Residency.RESIDENT and process.park_reason != ParkReason.MANUAL:
        process.park_reason = ParkReason.NONE


def _update_gpu(state: State, gpu: Gpu, reading: GpuReading) -> None:
    gpu.reading = reading
    usable = reading.used_bytes + reading.free_bytes
    gpu.size_bytes = min(usable, state.capacity_bytes or usable)
    gpu.excess_bytes = usable - gpu.size_bytes

    listed = {entry.pid: entry for entry in reading.listed}
    unseen = _measure_processes(state, gpu, listed)
    for process in unseen:
        process.estimated.add(gpu.uuid)
    gpu.leaving &= listed.keys()
    leaving_bytes = sum(listed.pop(pid).bytes or 0 for pid in gpu.leaving)
    for entry in [entry for entry in listed.values() if entry.job in state.running]:
        _adopt_without_shim(state, gpu, listed.pop(entry.pid))
    _update_foreign(state, gpu, listed)

    known_bytes = sum(entry.bytes or 0 for entry in reading.listed)
    unlisted_before = gpu.unlisted_bytes
    _estimate_unseen(gpu, unseen, reading.used_bytes - known_bytes)
    # A rise may be implicit memory of our processes that NVML does not show us. What was there before is not.
    gpu.hidden_bytes = max(
        0,
        gpu.unlisted_bytes - len(unseen) * min(GIB, usable // 16),
        gpu.hidden_bytes - max(0, unlisted_before - gpu.unlisted_bytes),
    )
    foreign_activity.track_idleness(state, gpu)
    has_departure = state.now - gpu.departure_at < tuning.DEPARTURE_SECONDS
    gpu.permanent_bytes = 0 if has_departure else foreign_activity.permanent_bytes(gpu)
    is_real = gpu.has_hidden_user or has_departure
    unlisted_bytes = gpu.unlisted_bytes - gpu.permanent_bytes if is_real else 0
    within_capacity = gpu.foreign_bytes + unlisted_bytes - gpu.excess_bytes
    if gpu.excess_bytes and within_capacity < gpu.size_bytes // 100:  # the excess is never filled exactly
        within_capacity = 0
    gpu.releasable_bytes = within_capacity + leaving_bytes
    ours = sum(process.held(gpu.uuid) for process in state.processes.values() if process.reading.alive)
    if ours or gpu.releasable_bytes > 0 or state.queue:
        gpu.needed_at = state.now
    gpu.free_bytes = reading.free_bytes
    if gpu.excess_bytes:
        gpu.free_bytes = max(0, min(reading.free_bytes, gpu.size_bytes - ours - gpu.releasable_bytes))


def _measure_processes(state: State, gpu: Gpu, listed: dict[int, NvmlProcess]) -> list[Process]:
    """Take our processes' entries out of `listed`. Return the holders for which NVML gives no size."""
    unseen = []
    present = [process for process in state.processes.values() if gpu.uuid in process.reading.holdings]
    pid_matching.match(present, gpu, listed)
    for process in present:
        holding = process.reading.holdings[gpu.uuid]
        if process.reading.residency == Residency.PARKING:
            gpu.departure_at = state.now
        if process.is_parked and process.reading.alive:
            continue
        if not process.reading.alive:
            gpu.leaving.add(process.nvml_pid or process.reading.pid)
            gpu.departure_at = state.now
        elif entry := listed.pop(process.nvml_pid or 0, None):
            if entry.bytes is None:
                unseen.append(process)
            elif process.is_moving:  # a part may have gone, or not have come yet
                if process.reading.steady:
                    implicit = max(process.implicit.get(gpu.uuid, 0), entry.bytes - holding.bytes)
                    process.implicit[gpu.uuid] = implicit
            elif process.reading.steady or gpu.uuid not in process.implicit:
                process.implicit[gpu.uuid] = max(0, entry.bytes - holding.bytes)
        elif holding.contexts or holding.bytes or not process.reading.steady:
            unseen.append(process)
        else:
            process.implicit.pop(gpu.uuid, None)
    return unseen


def _estimate_unseen(gpu: Gpu, unseen: list[Process], unknown_bytes: int) -> None:
    """Set the implicit memory of new contexts that NVML gives no size for, from the rise in the GPU's use."""
    if not all(process.reading.steady and not process.is_moving for process in unseen):
        return
    remainder = max(0, unknown_bytes - sum(process.held(gpu.uuid) for process in unseen))
    new = [process for process in unseen if gpu.uuid not in process.implicit]
    rise = max(0, remainder - gpu.unlisted_bytes)
    for process in new:
        process.implicit[gpu.uuid] = min(rise // len(new), MOST_IMPLICIT_BYTES)
        remainder -= process.implicit[gpu.uuid]
    gpu.unlisted_bytes = remainder


def _adopt_without_shim(state: State, gpu: Gpu, entry: NvmlProcess) -> None:
    """Count a process as its job's, although it bypasses the shim or has not found this governor yet."""
    assert entry.job is not None
    reading = ProcessReading(key=-entry.pid, pid=entry.pid, job=entry.job, holdings={})
    process = state.processes.setdefault(
        reading.key, Process(reading, state.now, has_shim=False, worked_at=state.now)
    )
    process.implicit[gpu.uuid] = entry.bytes or 0


def _update_foreign(state: State, gpu: Gpu, listed: dict[int, NvmlProcess]) -> None:
    if gpu.foreign.keys() - listed.keys():
        gpu.departure_at = state.now
    gpu.foreign = {
        pid: gpu.foreign.get(pid) or ForeignProcess(entry, state.now) for pid, entry in listed.items()
    }
    for pid, foreign in gpu.foreign.items():
        if foreign.seen_at == state.now or (listed[pid].bytes or 0) > foreign.peak_bytes:
            foreign.grew_at = state.now
        foreign.listed = listed[pid]
        lapsed = foreign.listed.mine and state.now - foreign.peak_at > tuning.OWN_FOREIGN_PEAK_SECONDS
        if foreign.bytes >= foreign.peak_bytes or lapsed:
            foreign.peak_bytes, foreign.peak_at = foreign.bytes, state.now


def _update_jobs(state: State, previous: Previous, elapsed: float) -> None:
    members: dict[int, list[Process]] = {number: [] for number in state.running}
    for process in state.processes.values():
        if job := state.running.get(process.reading.job):
            for each in state.lineage(job):
                members[each.id].append(process)
    for job in state.running.values():
        own = members[job.id]
        if job.allocated and job.held and not job.is_blocked:
            level = _rounded_up(max(job.held.values()))
            job.seconds_at[level] = job.seconds_at.get(level, 0.0) + elapsed
        _update_gpu_use(state, job, own, previous)
        _update_residency(state, job, own)
        job.shared_gpu |= any(
            gpu.size_bytes - gpu.free_bytes - job.held.get(gpu.uuid, 0) > gpu.size_bytes // 20
            for gpu in state.gpus.values()
            if gpu.uuid in job.gpus
        )
        if use := state.host.trees.get(job.id):
            job.ram_bytes, job.cores = use.ram_bytes, use.cores
            if any(
                state.now - each.moved_at < tuning.RAM_LAG_SECONDS or not each.is_resident for each in own
            ):
                continue  # parked GPU data is in its RAM, and is no part of its footprint
            if use.ram_bytes > job.ram_peak_bytes * 1.05:
                job.ram_grew_at = state.now
            job.ram_peak_bytes = max(job.ram_peak_bytes, use.ram_bytes)


def _rounded_up(count: int) -> int:
    """Round up to five binary digits, so that a week's run has few distinct sizes."""
    shift = max(0, count.bit_length() - 5)
    return -(-count >> shift) << shift


def _update_residency(state: State, job: RunningJob, members: list[Process]) -> None:
    users = [each for each in members if each.reading.alive and each.reading.holdings]
    parked = [each for each in users if each.reading.residency in (Residency.PARKED, Residency.RESTORING)]
    is_paused = state.paused_by(job) is not None
    job.is_parked = (bool(parked) or is_paused) and all(
        each in parked or not (parkability.gpus_of(each) or (each.reading.requests and not is_paused))
        for each in users
    )
    if any(each.reading.residency == Residency.RESTORE_FAILED and not each.reading.alive for each in members):
        job.failure = Reason(Code.RESTORE_FAILED)
    job.was_parked |= bool(parked)
    is_new = state.now - job.since <= tuning.DEPARTURE_SECONDS  # its shims may yet find a new governor
    job.is_unparkable |= any(
        each.reading.blockers != ParkBlocker.CAPTURE and parkability.blocker(state, each) is not None
        for each in members
        if each.has_shim or not is_new
    )


def _update_gpu_use(state: State, job: RunningJob, members: list[Process], previous: Previous) -> None:
    alive = [process for process in members if process.reading.alive]
    job.held = {uuid: total for uuid in state.gpus if (total := sum(process.held(uuid) for process in alive))}
    peaks = [job.peak_bytes, *job.held.values()]
    for process in members:
        job.worked_at = max(job.worked_at, process.worked_at)
        job.uses_gpu |= bool(process.reading.requests or job.held)
        if job.uses_gpu and job.arrived_at is None:
            job.arrived_at = state.now
        job.allocated |= not process.has_shim
        holdings_before, implicit_before = previous.get(process.reading.key, ({}, {}))
        for uuid, holding in process.reading.holdings.items():
            job.allocated |= holding.peak_bytes > 0
            if uuid in holdings_before and holding.peak_bytes <= holdings_before[uuid].peak_bytes:
                continue
            # A peak between two samples. A pool may keep the freed bytes, which then look implicit.
            implicit = process.implicit.get(uuid, 0)
            others = sum(
                other.held(uuid) for other in alive if other is not process and other.reading.key in previous
            )
            peaks.append(others + holding.peak_bytes + min(implicit, implicit_before.get(uuid, implicit)))
    job.peak_bytes = max(peaks)
    if job.peak_bytes and job.entered_at is None:
        job.entered_at = state.now
    if job.peak_bytes > job.grown_to_bytes * 1.02 + MIB:
        job.grown_to_bytes, job.grew_at = job.peak_bytes, state.now
