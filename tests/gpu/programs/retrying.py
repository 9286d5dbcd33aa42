"""Checks `retry_on_oom`, `available` and `on_pressure` on a real GPU, one check for each line of stdin.

The answer is the check's name, then JSON: null, or the traceback. Every check leaves the caches empty.
"""

import gc
import json
import sys
import traceback
from pathlib import Path

import elbowroom

MIB = 1 << 20
SLACK_BYTES = 256 * MIB  # kernels and handles come and go


def driver_call(name, *arguments):
    from cuda.bindings import driver

    status, *values = getattr(driver, name)(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, f"{name}: {status!r}"
    return values


def free_bytes():
    return driver_call("cuMemGetInfo")[0]


def share(fraction):
    return int(free_bytes() * fraction) // (2 * MIB) * (2 * MIB)


def assert_near(found, expected, what):
    assert abs(found - expected) < SLACK_BYTES, f"{what}: {found // MIB} MiB, not {expected // MIB}"


def torch_empty(size_bytes):
    import torch

    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


def cupy_empty(size_bytes):
    import cupy

    return cupy.empty(size_bytes, dtype=cupy.uint8)


def numba_empty(size_bytes):
    from numba import cuda

    return cuda.device_array(size_bytes, "uint8")


def jax_empty(size_bytes):
    import jax.numpy as jnp

    return jnp.zeros((size_bytes // (4 * MIB), MIB), jnp.float32).block_until_ready()


EMPTY = {"torch": torch_empty, "cupy": cupy_empty, "numba": numba_empty, "jax": jax_empty}


def empty_caches():
    gc.collect()
    if "cupy" in sys.modules:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
    if "numba.cuda" in sys.modules:
        sys.modules["numba.cuda"].current_context().memory_manager.deallocations.clear()


def counted(function, **options):
    """Returns the decorated function, and a list that gets each attempt's error as text, or None."""
    attempts = []

    def attempt():
        try:
            result = function()
        except Exception as error:
            attempts.append(repr(error)[:200])
            raise
        attempts.append(None)
        return result

    return elbowroom.retry_on_oom(attempt, **options), attempts


def error_of(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError("it raised nothing")


def has_context():
    return bool(driver_call("cuDevicePrimaryCtxGetState", *driver_call("cuDeviceGet", 0))[1])


def load(frameworks, guarded):
    """Import, asking `available` before the driver is loaded, and again before there is a context."""
    try:
        assert elbowroom.available() > 1024 * MIB
        assert "libcuda.so" not in Path("/proc/self/maps").read_text(), "available() loaded the driver"
        if guarded:
            assert elbowroom.guard(), "available() made guard() too late"
        if "torch" in frameworks:
            import cupy
            import torch

            driver_call("cuInit", 0)
            assert not has_context(), "importing made a context"
            for device in (None, 0, "cuda", "cuda:0", torch.device("cuda", 0), cupy.cuda.Device(0)):
                assert elbowroom.available(device) > 1024 * MIB, device
            assert not has_context(), "available() made a context"
    finally:
        warm_up(frameworks)


def warm_up(frameworks):
    if "numba" in frameworks:
        import numpy as np

        if not hasattr(np, "row_stack"):  # gone from NumPy 2.5, but numba-cuda 0.30 still looks it up
            np.row_stack = np.vstack
    for framework in frameworks:
        EMPTY[framework](4 * MIB)
    empty_caches()
    gc.freeze()  # the checks collect dozens of times, and a framework's own objects make that slow


def counts_the_cache(framework):
    before, cached_bytes = free_bytes(), share(0.1)  # Numba defers no more than a fifth of the GPU
    assert_near(elbowroom.available(), before, "available with empty caches")
    array = EMPTY[framework](cached_bytes)
    assert_near(elbowroom.available(), before - cached_bytes, "available beside a live array")
    del array
    gc.collect()
    assert_near(elbowroom.available(), before, "available beside a cache")
    assert_near(free_bytes(), before - cached_bytes, "free beside a cache")


def finds_the_largest_size(framework):
    unit_bytes = share(1 / 12.5)

    @elbowroom.retry_on_oom(shrink="batch_size")
    def evaluate(batch_size):
        tried.append(batch_size)
        arrays = [EMPTY[framework](unit_bytes)]
        arrays.append(EMPTY[framework](batch_size * unit_bytes))
        return batch_size

    tried = []
    sizes = [evaluate(16) for _ in range(5)]
    assert sizes == [8, 8, 10, 11, 11], f"it returned {sizes}, and tried {tried}"


def frees_memory_while_the_error_is_held(framework):
    before, size_bytes = free_bytes(), share(0.6)

    def too_much():
        first = EMPTY[framework](size_bytes)
        return [(first, EMPTY[framework](size_bytes)) for _ in range(1)]

    function, attempts = counted(too_much)
    error = error_of(function)
    assert len(attempts) == 2, attempts
    assert_near(free_bytes(), before, f"free while {error!r} is held")
    assert "in too_much" in "".join(traceback.format_exception(error))


def takes_from_the_cache_of(holder, taker):
    size_bytes = share(0.6)
    EMPTY[holder](size_bytes)
    function, attempts = counted(lambda: EMPTY[taker](size_bytes).shape)
    assert function() == (size_bytes,), attempts


def calls_back(framework):
    size_bytes = share(0.6)
    cache = [EMPTY[framework](size_bytes)]
    elbowroom.on_pressure(cache.clear)
    function, attempts = counted(lambda: EMPTY[framework](size_bytes).shape)
    try:
        assert (function(), len(cache)) == ((size_bytes,), 0), attempts
    finally:
        cache.clear()


def jax_shrinks_and_falls_back():
    import jax

    unit_bytes = int(elbowroom.available(jax.devices()[0]) * 0.55)

    @elbowroom.retry_on_oom(shrink="batch_size", fallback=lambda *_: "fallback")
    def evaluate(units, batch_size):
        jax_empty(units * batch_size * unit_bytes)
        return batch_size

    outcomes = evaluate(1, 2), evaluate(2, 1)
    assert outcomes == (1, "fallback"), outcomes


def retries_a_library(name):
    """Its first use, with the GPU in CuPy's cache."""
    import torch

    ones = torch.ones(1, 8, 8, 8).cuda()
    weights = torch.ones(8, 8, 3, 3).cuda()
    operation, expected = {
        "cuBLAS": (lambda: ones[0, 0] @ ones[0, 1], 8),
        "cuFFT": (lambda: torch.fft.rfft(ones[0, 0, 0]), 8),
        "cuDNN": (lambda: torch.nn.functional.conv2d(ones, weights), 72),
    }[name]
    held = []
    while (left_bytes := free_bytes()) > 6 * MIB:
        held.append(cupy_empty(left_bytes // 2 if left_bytes > 32 * MIB else MIB))
    held.clear()
    function, attempts = counted(lambda: operation().cpu().flatten()[0].item())
    assert abs(function() - expected) < 0.1, attempts
    print(f"{name}'s attempts: {attempts}", file=sys.stderr)
    assert name != "cuBLAS" or len(attempts) == 2, f"its handle alone needs more than was free: {attempts}"


def leaves_a_capture_alone():
    import torch

    size_bytes, values = share(2), torch.zeros(1).cuda()
    function, attempts = counted(lambda: torch_empty(size_bytes), fallback=lambda: "fallback")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        values += 1
        error = error_of(function)
    graph.replay()
    assert isinstance(error, torch.OutOfMemoryError), repr(error)
    assert (len(attempts), values.item()) == (1, 1), attempts


def never_retries_a_destroyed_context():
    import torch

    def out_of_bounds():
        return torch.ones(4, device="cuda")[torch.tensor([99], device="cuda")].cpu()

    def disguised():
        raise RuntimeError("CUBLAS_STATUS_INTERNAL_ERROR")

    for fault in (out_of_bounds, disguised):
        function, attempts = counted(fault, fallback=lambda: "fallback")
        error_of(function)
        assert len(attempts) == 1, attempts


def answer(word, action):
    try:
        action()
        outcome = None
    except Exception:
        outcome = traceback.format_exc()
    print(word, json.dumps(outcome), flush=True)


def check(name, *arguments):
    try:
        globals()[name](*arguments)
    finally:
        if name != never_retries_a_destroyed_context.__name__:
            empty_caches()  # the next program needs the GPU


def main():
    answer("load", lambda: load(sys.argv[1].split(","), guarded="guarded" in sys.argv[2:]))
    for line in sys.stdin:
        words = line.split()
        answer(words[0], lambda words=words: check(*words))


if __name__ == "__main__":
    main()
