"""How much memory a new task could have."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

from elbowroom._base.errors import UserError
from elbowroom._base.visible_devices import visible_uuids
from elbowroom._config import settings
from elbowroom._cuda import driver, driver_errors, free_memory, own_page, probe, simulator
from elbowroom._platform import native, paths
from elbowroom._platform.host import ProcessMemory
from elbowroom._runtime import device_names, frameworks
from elbowroom._runtime.frameworks.base import Pool


def available(device: object = None) -> int:
    """The bytes that a new task could have on `device`: those free, and those in this process's caches.

    `device` is "cuda:0", "cuda", 0, "cpu", or a framework's device; by default, the current GPU. GPUs are
    numbered as CUDA numbers them in this process. It frees nothing, makes no context, and may be called
    before `guard()`. A device that does not exist is a ValueError; no usable GPU at all, a RuntimeError.
    The room that this process's parked or overflowed memory needs on its return is not counted.
    """
    wanted = device_names.parse(device)
    if not wanted.is_gpu:
        return ProcessMemory().read()[1]
    try:
        return _on_gpu(wanted.ordinal)
    except UserError as why:
        raise RuntimeError(f"elbowroom.available(): {why}") from None


def _on_gpu(ordinal: int | None) -> int:
    chosen = settings.load({}, os.environ)
    cuda = driver.loaded()
    levels = _read(chosen.simulated_gpus, in_process=cuda is not None or sys.platform != "linux")
    if cuda and cuda.is_parked:  # any call would bring it back
        cuda = None
    gpus = _visible(levels, cuda)
    if ordinal is None:
        ordinal = (cuda.current_ordinal() if cuda else None) or 0
    device_names.check_exists(ordinal, len(gpus), _restriction())
    gpu = gpus[ordinal]
    if gpu.is_mig:
        raise UserError(f"cuda:{ordinal} is in MIG mode, which Elbowroom cannot measure")
    cached = _cached(cuda, ordinal) if cuda else Pool()
    free_bytes = ProcessMemory().read()[1] if gpu.free_bytes is None else gpu.free_bytes
    returning_bytes = own_page.in_host_ram_bytes(own_page.find(), ordinal)
    if chosen.capacity_bytes is not None:
        # Other processes' memory is counted against the part of the GPU above the capacity first.
        own_bytes = gpu.own_bytes or max(0, cached.held_bytes - returning_bytes)
        free_bytes = min(free_bytes, chosen.capacity_bytes - own_bytes)
    return max(0, free_bytes - returning_bytes + cached.idle_bytes)


def _cached(cuda: driver.Driver, ordinal: int) -> Pool:
    with cuda.entered(ordinal) as has_context:
        if not has_context:
            return Pool()
        held_bytes, idle_bytes, _ = frameworks.caches(ordinal)
        pooled_bytes = cuda.idle_pool_bytes(ordinal)
    return Pool(held_bytes + pooled_bytes, idle_bytes + pooled_bytes)


def _read(simulated: tuple[int, ...], *, in_process: bool) -> list[free_memory.Level]:
    library, variables = free_memory.LIBRARY, {}
    if simulated:
        found = paths.find(os.environ, simulated)
        found.create()
        library = str(simulator.libraries() / free_memory.LIBRARY)
        variables = simulator.environment(simulated, Path(found.runtime))
    if in_process and variables.items() <= os.environ.items():
        gpus, code = free_memory.read(library)
    else:
        gpus, code = free_memory.read_elsewhere(library, native.without_shim(os.environ) | variables)
    if code and (fault := driver_errors.of_nvml(code, driver_errors.nvidia_on_the_bus())):
        raise UserError(f"the GPU cannot be used: {fault}")
    if not gpus:
        raise UserError('there is no NVIDIA GPU; ask for "cpu", or set ELBOWROOM_SIMULATE=8G')
    return gpus


def _visible(gpus: list[free_memory.Level], cuda: driver.Driver | None) -> list[free_memory.Level]:
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    # Once CUDA is initialised it knows best: it ignores any later change to the variables.
    uuids = cuda.uuids() if cuda else None
    if uuids is None:
        # CUDA puts the fastest first, and GPUs that are alike in the order of the bus.
        is_mixed = len({gpu.name for gpu in gpus}) > 1
        order = _fastest_first() if is_mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" else ()
        uuids = visible_uuids(list(order or by_uuid), os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not uuids:
        raise UserError(f"this process sees no GPU{_restriction()}")
    if not by_uuid.keys() >= set(uuids):
        raise UserError(
            "CUDA is using a device that NVML does not list; is ELBOWROOM_SIMULATE set by mistake?"
        )
    return [by_uuid[uuid] for uuid in uuids]


@functools.cache
def _fastest_first() -> tuple[str, ...]:
    environ = native.without_shim(os.environ)
    environ.pop("CUDA_VISIBLE_DEVICES", None)
    return probe.probe(environ=environ).order


def _restriction() -> str:
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if value is None else f" (CUDA_VISIBLE_DEVICES={value!r})"
