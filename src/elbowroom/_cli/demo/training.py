"""The demo's job, which knows nothing of Elbowroom. Its memory use has the shape of a training's.

It holds a model throughout, and at each step takes activations and gives them back.
Arguments: a seed, the MiB of each, and the number of steps.
"""

from __future__ import annotations

import ctypes
import sys
import time
from typing import Any

from cuda.bindings import driver

_WORDS = 1 << 18  # that each step fills and checks
_STEP_SECONDS = 0.25
_LOADING_SECONDS = 0.5


def _checked(what: str, result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        sys.exit(f"{result[0].name} {what}")
    return result[-1]


def train(seed: int, model_mib: int, activation_mib: int, steps: int) -> int:
    _checked("at the start", driver.cuInit(0))
    device = _checked("at the start", driver.cuDeviceGet(0))
    _checked(
        "at the start",
        driver.cuCtxSetCurrent(_checked("at the start", driver.cuDevicePrimaryCtxRetain(device))),
    )
    model = _checked("for the model", driver.cuMemAlloc(model_mib << 20))
    host, total = (ctypes.c_uint32 * _WORDS)(), 0
    for step in range(1, steps + 1):
        when = f"at step {step}"
        time.sleep(_LOADING_SECONDS)
        activations = _checked(when, driver.cuMemAlloc(activation_mib << 20))
        _checked(when, driver.cuMemsetD32(activations, seed * step, _WORDS))
        time.sleep(_STEP_SECONDS)
        _checked(when, driver.cuMemcpyDtoD(model, activations, ctypes.sizeof(host)))
        _checked(when, driver.cuMemFree(activations))
        _checked(when, driver.cuMemcpyDtoH(ctypes.addressof(host), model, ctypes.sizeof(host)))
        total += sum(host) // _WORDS
    return total


if __name__ == "__main__":
    print(train(*map(int, sys.argv[1:])))
