"""Chooses the GPU for the demo: a real one that nobody is using, or else a simulated one."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._base.sizes import GIB
from elbowroom._cuda import probe
from elbowroom._cuda.error_codes import CudaError
from elbowroom._cuda.nvml import Gpus
from elbowroom._model.readings import GpuReading

SIMULATED_BYTES = 8 * GIB
_LEAST_BYTES = 6 * GIB  # below this, the jobs' contexts alone take too much of the GPU


class DemoGpu(NamedTuple):
    description: str
    free_bytes: int
    uuid: str | None = None  # of a real GPU


def choose(environ: Mapping[str, str], *, simulate: bool) -> DemoGpu:
    try:
        if simulate:
            raise UserError("ELBOWROOM_SIMULATE is set")
        gpu = _idle_gpu(environ)
    except UserError as why:
        return DemoGpu(f"a simulated GPU, because {why}", SIMULATED_BYTES)
    return DemoGpu(f"the real GPU {gpu.index} ({gpu.name})", gpu.free_bytes, gpu.uuid)


def _idle_gpu(environ: Mapping[str, str]) -> GpuReading:
    gpus = Gpus()
    readings = {gpu.uuid: gpu for gpu in gpus.read(time.monotonic(), lambda _: None, relist=True)}
    if not readings:
        raise UserError(
            f"the real one cannot be used: {gpus.fault}" if gpus.fault else "this machine has no NVIDIA GPU"
        )
    found = probe.probe()  # in our own environment, so it lists only the GPUs that we may use
    if found.fault:
        hidden = "CUDA_VISIBLE_DEVICES" in environ and found.code == CudaError.NO_DEVICE
        raise UserError(
            "CUDA_VISIBLE_DEVICES hides the real one"
            if hidden
            else f"the real one cannot be used: {found.fault}"
        )
    visible = [readings[uuid] for uuid in found.order if uuid in readings]
    idle = [gpu for gpu in visible if _is_idle(gpu)]
    if visible and not idle:
        raise UserError("the real one is in use")
    for gpu in idle:
        if gpu.mode == "shared" and gpu.free_bytes >= _LEAST_BYTES:
            return gpu
    raise UserError("the real one is too small for it, or is not set up to be shared")


def _is_idle(gpu: GpuReading) -> bool:
    """Return whether nobody uses it. In a container, others may show only as unlisted memory."""
    unlisted_bytes = gpu.used_bytes - sum(entry.bytes or 0 for entry in gpu.listed)
    return all(entry.display for entry in gpu.listed) and unlisted_bytes <= gpu.total_bytes // 64
