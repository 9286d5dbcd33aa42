"""The demo's job, whose memory use has the shape of a training's. It only calls the CUDA driver.

It holds a model throughout, and at each step takes activations and gives them back.
Arguments: a seed, the MiB of each, and the number of steps.
"""

from __future__ import annotations

import ctypes
import sys
import time

from elbowroom._cuda import driver

_WORDS = 1 << 18  # that each step fills and checks
_STEP_SECONDS = 0.25
_LOADING_SECONDS = 0.5


def train(seed: int, model_mib: int, activation_mib: int, steps: int) -> int:
    cuda, host, total, when = driver.load(), (ctypes.c_uint32 * _WORDS)(), 0, "at the start"
    try:
        cuda.call("cuInit", 0)
        cuda.call("cuCtxSetCurrent", cuda.create("cuDevicePrimaryCtxRetain", 0))
        when = "for the model"
        model = cuda.create("cuMemAlloc_v2", model_mib << 20)
        for step in range(1, steps + 1):
            when = f"at step {step}"
            time.sleep(_LOADING_SECONDS)
            activations = cuda.create("cuMemAlloc_v2", activation_mib << 20)
            cuda.call("cuMemsetD32_v2", activations, seed * step, _WORDS)
            time.sleep(_STEP_SECONDS)
            cuda.call("cuMemcpyDtoD_v2", model, activations, ctypes.sizeof(host))
            cuda.call("cuMemFree_v2", activations)
            cuda.call("cuMemcpyDtoH_v2", host, model, ctypes.sizeof(host))
            total += sum(host) // _WORDS
    except driver.DriverError as error:
        sys.exit(f"{cuda.error_name(error.code)} {when}")
    return total


if __name__ == "__main__":
    print(train(*map(int, sys.argv[1:])))
