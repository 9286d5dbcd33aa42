"""How much a job is expected to take, and how much is kept for it while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from elbowroom._core.pressure import parkability
from elbowroom._core.state import BUSY_SECONDS, Gpu, Job, State
from elbowroom._model.events import Footprint, Learn

REMEMBERED_RUNS = 16
EXACT_RUNS = 3
SETTLE_SECONDS = 2.5  # no growth for this long, and a job has shown its size
GROWTH_SECONDS = 30.0  # one that goes on growing holds up its neighbours for no longer
PROVEN_SECONDS = 30.0  # no growth for this long, and it keeps no room for a late peak
STARTING_SECONDS = 60.0
ARRIVING_SECONDS = 5.0  # a job that may never use its GPU keeps room for no longer; the gate is behind it
FORGOTTEN_SECONDS = 300.0  # idle for this long, and it keeps no room for a peak that it once had
USUAL_SHARE = 0.5  # for this much of its time, a job holds no more than its usual size

Basis = Literal["declared", "exact", "family", "none"]


@dataclass(frozen=True)
class Estimate:
    bytes: int
    basis: Basis
    samples: int = 0

    @property
    def is_guess(self) -> bool:
        return self.basis in ("family", "none")


def _from_runs(exact: Sequence[tuple[int, bool]], family: Sequence[int]) -> Estimate:
    """`exact` has the sizes of the same command, each with whether that run finished."""
    recent = exact[-EXACT_RUNS:]
    floor = max((size for size, _ in recent), default=0)
    if any(complete for _, complete in recent):
        return Estimate(floor, "exact", len(recent))
    if family:
        # The median: a few giants in the family must not make all the others run alone.
        return Estimate(max(floor, sorted(family)[len(family) // 2]), "family", len(family))
    return Estimate(floor, "none")


def vram(state: State, job: Job, gpu: Gpu, *, from_siblings: bool = True, usual: bool = False) -> Estimate:
    """Its peak, or its usual size."""
    spec = job.spec
    if spec.declares_vram:
        return Estimate(spec.vram_bytes or int(spec.vram_fraction * gpu.size_bytes), "declared")

    def runs(key: str) -> list[Footprint]:
        """Once it uses a GPU, runs that did not (`--help`, say) tell nothing of its size."""
        return [run for run in state.history.get(key, ()) if run.vram_bytes or not job.uses_gpu]

    def size(run: Footprint) -> int:
        return (usual and run.complete and run.usual_bytes) or run.vram_bytes

    exact = [(size(run), run.complete) for run in runs(spec.exact_key)]
    if (estimate := _from_runs(exact, ())).basis == "exact":
        return estimate
    family = [size(run) for run in runs(spec.family_key) if run.complete]
    if from_siblings:
        family += [
            (usual and _usual_bytes(other)) or other.peak_bytes
            for other in state.running.values()
            if other.allocated
            and other is not job
            and other.spec.family_key == spec.family_key
            and not _is_growing(state, other)
        ]
    return _from_runs(exact, family)


def _usual_bytes(job: Job) -> int:
    seconds_left = USUAL_SHARE * sum(job.seconds_at.values())
    for level, seconds in sorted(job.seconds_at.items()):
        if (seconds_left := seconds_left - seconds) < 0:
            return min(level, job.peak_bytes)
    return job.peak_bytes


def can_park(state: State, job: Job, gpu: Gpu) -> bool:
    """As far as can be told, also before it has started."""
    spec = job.spec
    if job.tied or spec.service or spec.sizes_itself or job.wants_whole(gpu):
        return False
    runs = [*state.history.get(spec.family_key, ()), *state.history.get(spec.exact_key, ())]
    latest = next((run for run in reversed(runs) if run.vram_bytes), None)
    was_tied = latest is not None and latest.usual_bytes is None
    return not was_tied and parkability.spare_ram(state) >= gpu.size_bytes // 2


def lasting_part(state: State, job: Job, gpu: Gpu, claim: int) -> int:
    """The rest of a claim is for a passing peak. If two such peaks meet, one waits, or is parked."""
    held = job.held.get(gpu.uuid, 0)
    if claim <= held or job.spec.declares_vram or not can_park(state, job, gpu):
        return claim
    usual = vram(state, job, gpu, usual=True)
    if usual.is_guess and job.allocated and not _is_growing(state, job):
        return held
    return max(held, min(claim, gpu.size_bytes // 4 if usual.basis == "none" else usual.bytes))


def ram(state: State, job: Job) -> Estimate:
    if job.spec.ram_bytes:
        return Estimate(job.spec.ram_bytes, "declared")
    return _from_runs(
        [(run.ram_bytes, run.complete) for run in state.history.get(job.spec.exact_key, ())],
        [run.ram_bytes for run in state.history.get(job.spec.family_key, ()) if run.complete],
    )


def is_busy(state: State, job: Job) -> bool:
    return state.now - job.worked_at < BUSY_SECONDS


def vram_to_start(estimate: Estimate, gpu: Gpu) -> int:
    return max(estimate.bytes, gpu.size_bytes // 8) if estimate.basis == "none" else estimate.bytes


def _is_growing(state: State, job: Job) -> bool:
    if job.entered_at is None or state.now - job.entered_at > GROWTH_SECONDS:
        return False
    if state.now - max(job.grew_at, job.entered_at) < SETTLE_SECONDS:
        return True
    # Busy, but not on the GPU: it is loading data or compiling, and its real work is still to come.
    return job.is_computing and job.worked_at < max(job.grew_at, job.entered_at) + SETTLE_SECONDS


def _may_grow(state: State, job: Job, gpu: Gpu) -> bool:
    """A job can be stopped just as it is started, and would then keep its room unused for ever."""
    return gpu.uuid in job.gpus and not job.away and (job.uses_gpu or job.id not in state.stopped)


def firm_claim(state: State, job: Job, gpu: Gpu) -> int:
    """What is kept for a running job against everyone, declared sizes included."""
    held = job.held.get(gpu.uuid, 0)
    if not _may_grow(state, job, gpu):
        return held
    estimate = vram(state, job, gpu)
    if job.at_gate:
        return vram_to_start(estimate, gpu)
    still_to_come = (
        job.peak_bytes < estimate.bytes * 0.95
        and state.now - max(job.worked_at, job.since) < FORGOTTEN_SECONDS
    )
    if estimate.basis == "declared" or (estimate.basis == "exact" and still_to_come):
        return max(held, estimate.bytes)
    return held


def likely_claim(state: State, job: Job, gpu: Gpu) -> int:
    """What is kept for a running job against jobs whose own size is not declared."""
    claims = [firm_claim(state, job, gpu)]
    if not _may_grow(state, job, gpu):
        return claims[0]
    estimate = vram(state, job, gpu, from_siblings=not job.allocated)
    busy = is_busy(state, job)
    if busy:
        claims.append(job.peak_bytes)
    if estimate.is_guess and state.now - job.since < STARTING_SECONDS and job.peak_bytes < estimate.bytes:
        claims.append(estimate.bytes)
    patience = STARTING_SECONDS if job.uses_gpu else ARRIVING_SECONDS
    if estimate.basis == "none" and state.now - job.since < patience and not job.allocated:
        claims.append(gpu.size_bytes // 4)
    if estimate.is_guess and busy and state.now - job.grew_at < PROVEN_SECONDS:
        # Evaluation and optimiser state come late, and can be twice what it has taken so far.
        claims.append(job.peak_bytes + min(2 * job.peak_bytes, gpu.size_bytes // 3))
    return max(claims)


def growth_claim(state: State, job: Job, gpu: Gpu) -> int:
    """What is kept for a job against another's first use of the GPU.

    A job of unknown size that is still growing may take anything. After n of its family, the chance that
    it is the largest yet is 1 in n + 1, and it keeps that share of the rest of the GPU.
    """
    claim = likely_claim(state, job, gpu)
    estimate = vram(state, job, gpu)
    if estimate.is_guess and gpu.uuid in job.gpus and _is_growing(state, job):
        return max(claim, estimate.bytes + (gpu.size_bytes - estimate.bytes) // (estimate.samples + 1))
    return claim


def ram_claim(state: State, job: Job, *, firm: bool) -> int:
    estimate = ram(state, job)
    claims = [job.ram_bytes]
    if estimate.basis == "declared" or (
        estimate.basis == "exact" and job.ram_peak_bytes < estimate.bytes * 0.95
    ):
        claims.append(estimate.bytes)
    if estimate.is_guess and not firm:
        if state.now - job.since < STARTING_SECONDS:
            claims.append(estimate.bytes)
        if state.now - max(job.ram_grew_at, job.since) < SETTLE_SECONDS:
            claims.append(2 * job.ram_bytes)
            claims.append(0 if estimate.samples else state.host.total_bytes // 16)
    return max(claims)


def learn(state: State, job: Job, *, complete: bool) -> list[Learn]:
    footprint = Footprint(
        max(job.peak_bytes, job.wanted_bytes),
        job.ram_peak_bytes,
        complete,
        None if job.tied else _usual_bytes(job),
        0.0 if job.arrived_at is None else job.arrived_at - job.since,
        0.0 if job.entered_at is None else state.now - job.entered_at,
    )
    if not (job.spec.exact_key and (complete or job.allocated)):  # a standalone process has no key
        return []
    keys = [job.spec.exact_key, job.spec.family_key] if complete else [job.spec.exact_key]
    for key in keys:
        state.history[key] = (*state.history.get(key, ()), footprint)[-REMEMBERED_RUNS:]
    return [Learn(key, footprint) for key in keys]
