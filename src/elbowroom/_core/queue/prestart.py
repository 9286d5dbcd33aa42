"""Starts a batch's next jobs before there is room, so that their imports overlap the work of those ahead.

They wait at the gate, owning nothing. It pays only for short jobs: a long one would sit there for hours,
bound to one GPU.
"""

from __future__ import annotations

import math
from statistics import median

from elbowroom._core import estimates
from elbowroom._core.state import Gpu, Job, State

LEAST_LEAD_SECONDS = 2.0
LEAST_LEAD_SHARE = 0.05


def gpu_for(state: State, job: Job) -> Gpu | None:
    """For a job that lacks only memory."""
    spec = job.spec
    runs = [run for run in state.history.get(spec.family_key, ()) if run.usual_bytes and run.gpu_seconds]
    if spec.batch is None or spec.parent is not None or spec.declares_vram or not runs:
        return None
    lead_seconds = median(run.lead_seconds for run in runs)
    share = lead_seconds / median(run.gpu_seconds for run in runs)
    if lead_seconds < LEAST_LEAD_SECONDS or share < LEAST_LEAD_SHARE:
        return None

    def vacancies(gpu: Gpu) -> int:
        """Twice as many as leave the GPU while one gets ready, since they leave in bursts."""
        mates = [other for other in state.jobs_on(gpu) if other.spec.batch == spec.batch]
        early = [other for other in mates if other.early and other.entered_at is None]
        ready = sum(other.at_gate for other in early)
        return 0 if ready > 1 else math.ceil(2 * share * (len(mates) - len(early))) - len(early)

    gpus = [
        gpu
        for gpu in map(state.gpus.__getitem__, job.lacks)
        if job.lacks[gpu.uuid] < gpu.total_bytes
        and estimates.can_park(state, job, gpu)
        and vacancies(gpu) > 0
    ]
    return max(gpus, key=vacancies, default=None)
