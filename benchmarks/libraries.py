"""PyTorch, CuPy and NumPy behind one face, for the Executor's benchmarks and its GPU tests."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import psutil

MIB, GIB = 1 << 20, 1 << 30
_PAGE_BYTES = 2 * MIB
_CYCLES_PER_SECOND = 2e9  # about the most that any GPU's clock reaches
_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long began = clock64(); clock64() - began < cycles;) {}
}"""


def cuda(name: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    status, *values = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name}: {status!r}")
    return values[0] if values else None


class NumPy:
    name, device = "numpy", "cpu"

    def __init__(self) -> None:
        self.xp = importlib.import_module(self.name)
        self._threads = threading.local()
        self.to_host(self.zeros(1))  # the context is now this thread's

    def zeros(self, *shape: int) -> Any:
        return self.xp.zeros(shape, dtype=self.xp.float32)

    def from_host(self, values: Any) -> Any:
        return self.xp.asarray(values)

    def to_host(self, array: Any) -> Any:
        return array

    def svdvals(self, matrix: Any) -> Any:
        return self.xp.linalg.svd(matrix, compute_uv=False)

    def new_stream(self) -> Callable[[], Any]:
        """Returns what to enter, to work on it."""
        return contextlib.nullcontext

    def drain(self) -> None:
        """Wait for the current stream."""

    def spin(self, seconds: float) -> None:
        """Launch a kernel that takes at least so long, on the current stream."""

    def empty_cache(self) -> None:
        gc.collect()

    def free_bytes(self) -> int:
        return 0

    @contextlib.contextmanager
    def leaving(self, free_bytes: int | None) -> Iterator[None]:
        """Plain ballast takes the rest of the GPU."""
        self.empty_cache()
        if free_bytes is None or self.device == "cpu":
            yield
            return
        ballast = cuda("cuMemAlloc", (self.free_bytes() - free_bytes) // _PAGE_BYTES * _PAGE_BYTES)
        try:
            yield
        finally:
            cuda("cuMemFree", ballast)

    def on_own_stream(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What a careful user of a thread pool writes."""
        if not hasattr(self._threads, "stream"):
            self._threads.stream = self.new_stream()
        with self._threads.stream():
            result = function(*arguments)
            self.drain()
        return result

    def levels(self) -> tuple[int, int]:
        """Levels that rise with the host's and the device's memory."""
        return psutil.Process().memory_info().rss, -self.free_bytes()


class CuPy(NumPy):
    name, device = "cupy", "cuda"

    def to_host(self, array: Any) -> Any:
        return array.get()

    def new_stream(self) -> Callable[[], Any]:
        stream = self.xp.cuda.Stream(non_blocking=True)
        return lambda: stream

    def drain(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def spin(self, seconds: float) -> None:
        self.xp.RawKernel(_SPIN, "spin")((1,), (1,), (numpy.int64(seconds * _CYCLES_PER_SECOND),))

    def empty_cache(self) -> None:
        gc.collect()
        self.xp.get_default_memory_pool().free_all_blocks()

    def free_bytes(self) -> int:
        return cuda("cuMemGetInfo")


class Torch(CuPy):
    name = "torch"

    def zeros(self, *shape: int) -> Any:
        return self.xp.zeros(shape, dtype=self.xp.float32, device=self.device)

    def from_host(self, values: Any) -> Any:
        return self.xp.from_numpy(values).to(self.device)

    def to_host(self, array: Any) -> Any:
        return array.cpu().numpy()

    def svdvals(self, matrix: Any) -> Any:
        return self.xp.linalg.svdvals(matrix)

    def new_stream(self) -> Callable[[], Any]:
        stream = self.xp.cuda.Stream()
        return lambda: self.xp.cuda.stream(stream)

    def drain(self) -> None:
        self.xp.cuda.current_stream().synchronize()

    def spin(self, seconds: float) -> None:
        self.xp.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))

    def empty_cache(self) -> None:
        gc.collect()
        self.xp._C._cuda_clearCublasWorkspaces()
        self.xp.cuda.empty_cache()


LIBRARIES = {each.name: each for each in (CuPy, Torch, NumPy)}


def report(library: NumPy, measure: str, result: str, is_met: bool | None = None) -> None:
    verdict = "" if is_met is None else "  [met]" if is_met else "  [NOT MET]"
    print(f"{library.name:6} {measure:34} {result}{verdict}", flush=True)


def judge_on_gpu(library: NumPy, is_right: bool, is_fast: bool) -> bool | None:
    """The target is for a GPU: elsewhere only a wrong value misses it."""
    return is_right and (None if library.device == "cpu" else is_fast)


def watch_growth(library: NumPy, unit: str, advance: Callable[[int], None]) -> None:
    """Over 100,000 of them, once 10,000 have filled the caches."""
    advance(10_000)
    before = library.levels()
    for count in range(25_000, 100_001, 25_000):
        advance(25_000)
        host, device = ((after - level) / MIB for after, level in zip(library.levels(), before, strict=True))
        is_met = max(host, device) < 32 if count == 100_000 else None
        report(library, f"{count:,} {unit}", f"host {host:+.1f} MiB, device {device:+.1f} MiB", is_met)


def main(about: str | None, parts: Mapping[str, Callable[[NumPy], None]], usual: list[str]) -> None:
    """Each library gets a process of its own."""
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=usual, metavar="PART", help=f"default: {' '.join(usual)}")
    parser.add_argument("--library", choices=LIBRARIES, help="default: cupy, then torch; numpy is on the CPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    if options.library is None:
        commands = ([sys.executable, *sys.argv, "--library", name] for name in ("cupy", "torch"))
        sys.exit(max(bool(subprocess.run(command, timeout=300).returncode) for command in commands))
    library = LIBRARIES[options.library]()
    for name in options.parts:
        began = time.monotonic()
        parts[name](library)
        print(f"{'':6} ({name} took {time.monotonic() - began:.0f} s)", flush=True)
