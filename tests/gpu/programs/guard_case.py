"""Runs one operation on a GPU that has nothing free, or several on a GPU with room.

guard_case.py MODE HOLDER [--fork] CASE   says `ready`, waits for a line, fills the GPU, says `outcome`
guard_case.py --with-room CASE...         says `outcome` for each

A case, such as `torch.first_matmul`, is a function of guard_torch.py. It prepares its inputs, calls
`squeeze()`, and has its operation on the very next line: the line that a rescue has to name.
"""

import gc
import importlib
import os
import resource
import sys
import traceback

import numpy as np
from guard_common import MIB, Driver, begin, rescues, say


class Holder:
    """Takes memory, and leaves it where the guard should find it."""

    def __init__(self):
        self.blocks = []
        self.allocate(1)  # makes the context

    def sizes(self, free_bytes):
        """Many blocks, since a pool cannot give back one that the operation is using a corner of."""
        halves = (free_bytes >> shift for shift in range(1, 16))
        return [MIB] * 32 + [size for size in halves if size >= 256 * MIB]

    def take(self, free_bytes):
        self.blocks.extend(map(self.allocate, self.sizes(free_bytes)))

    def let_go(self):
        self.blocks.clear()


class TorchCache(Holder):
    def allocate(self, size_bytes):
        import torch

        return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


class CupyCache(Holder):
    def allocate(self, size_bytes):
        import cupy

        return cupy.empty(size_bytes, dtype=cupy.uint8)


class NumbaDeferredFrees(Holder):
    def allocate(self, size_bytes):
        from guard_numba import cuda

        return cuda.device_array(size_bytes, np.uint8)

    def sizes(self, free_bytes):
        return [free_bytes // 40] * 4  # Numba defers up to ten frees, and up to a fifth of the GPU


class StreamOrderedPool(TorchCache):
    def take(self, free_bytes):
        import torch

        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        super().take(free_bytes // 8)  # such a pool is slow to grow


class ReferenceCycle(TorchCache):
    def let_go(self):
        gc.disable()  # or a collection that happened to be due would do the guard's work
        self.blocks.append(self.blocks)
        self.blocks = []


class LiveTensors(TorchCache):
    def let_go(self):
        pass


class UsersCache(LiveTensors):
    def __init__(self):
        import elbowroom

        super().__init__()
        elbowroom.on_pressure(self.blocks.clear)


HOLDERS = {
    "torch": TorchCache,
    "cupy": CupyCache,
    "numba": NumbaDeferredFrees,
    "pool": StreamOrderedPool,
    "cycle": ReferenceCycle,
    "callback": UsersCache,
    "live": LiveTensors,
}


def load(name):
    framework, function = name.split(".")
    return getattr(importlib.import_module(f"guard_{framework}"), function)


def import_torch_first(names):
    """It needs its own copies of the CUDA libraries, and CuPy might load the system's."""
    if any(name.startswith("torch") for name in names):
        importlib.import_module("torch")


def fingerprint(result):
    """A few sums, to which every element of every array contributes by its value and its position."""
    if isinstance(result, dict):
        return result
    if isinstance(result, tuple):
        return [number for part in result for number in fingerprint(part)]
    if hasattr(result, "cpu"):
        result = result.detach().cpu().numpy()
    else:
        result = result.get() if hasattr(result, "get") else result.copy_to_host()
    values = result.ravel()
    sizes = np.abs(values) + values.real / 2  # never negative, so that no sum cancels down to its noise
    return [float((part * np.linspace(1, 2, part.size)).sum()) for part in np.array_split(sizes, 8)]


def with_room(names):
    import_torch_first(names)
    for name in names:
        try:
            say("outcome", {"result": fingerprint(load(name)(lambda: None))})
        except Exception as error:
            traceback.print_exc()
            say("outcome", {"error": repr(error)[:300]})


def under_pressure(holder_name, name, *, in_child):
    import_torch_first([holder_name, name])
    if in_child and (child := os.fork()):
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    holder, outcome = HOLDERS[holder_name](), {}
    driver = Driver.unguarded()

    def squeeze():
        caller = sys._getframe(1)
        say("ready", f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno + 1}")
        input()
        driver.call("cuCtxSynchronize")
        holder.take(driver.free_bytes())
        driver.take_the_rest()
        holder.let_go()
        outcome.update(free_bytes=driver.free_bytes(), rescues_before=rescues())

    try:
        result = load(name)(squeeze)
        outcome["rescues"] = rescues()
        outcome["result"] = fingerprint(result)
        driver.release()
    except Exception as error:
        traceback.print_exc()
        say("outcome", outcome | {"error": repr(error)[:300]})
        os._exit(1)  # the quickest way to give the GPU back
    say("outcome", outcome)
    sys.stdin.read()  # to leave now would free memory in the middle of another program's turn


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # unguarded, MAGMA may crash
    if sys.argv[1] == "--with-room":
        with_room(sys.argv[2:])
    else:
        begin(sys.argv[1])
        under_pressure(sys.argv[2], sys.argv[-1], in_child="--fork" in sys.argv)
