"""The driver's version, and each GPU's holders and health."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict

import pynvml

from elbowroom._cuda.nvml import Gpus, or_none
from elbowroom._doctor.facts import GpuFacts
from elbowroom._model.readings import GpuReading


def probe() -> Iterator[dict[str, object]]:
    warnings.simplefilter("ignore")  # the older calls are deprecated, and are those that every driver has
    gpus = Gpus()
    version = or_none(pynvml.nvmlSystemGetCudaDriverVersion)
    yield {
        "driver": or_none(pynvml.nvmlSystemGetDriverVersion),
        "cuda": (version // 1000, version % 1000 // 10) if version else None,
    }
    readings = gpus.read(time.monotonic(), lambda _: None, relist=True)
    yield {"error": gpus.fault}
    examined = []
    for reading in readings:
        examined.append(asdict(_examine(reading)))
        yield {"gpus": examined}


def _examine(reading: GpuReading) -> GpuFacts:
    if (handle := or_none(pynvml.nvmlDeviceGetHandleByIndex, reading.index)) is None:
        return GpuFacts(reading)
    ecc = or_none(pynvml.nvmlDeviceGetEccMode, handle)
    corrected, uncorrected = (
        or_none(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, pynvml.NVML_VOLATILE_ECC)
        for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    # Ampere and later remap rows; earlier GPUs retire pages.
    _, _, is_pending, has_failed = or_none(pynvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
    return GpuFacts(
        reading,
        capability=or_none(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        has_ecc=bool(ecc[0]) if ecc else None,
        corrected_errors=corrected,
        uncorrected_errors=uncorrected,
        repair_is_pending=bool(is_pending or or_none(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)),
        repair_has_failed=bool(has_failed),
        celsius=or_none(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        clock_mhz=or_none(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        top_clock_mhz=or_none(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        throttles=or_none(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle),
        power_limit_milliwatts=or_none(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle),
        default_power_limit_milliwatts=or_none(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, handle),
    )
