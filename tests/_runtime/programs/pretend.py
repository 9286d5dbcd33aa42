"""Stand-ins for frameworks, whose memory is on the simulated GPU. A test's program imports this."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

MIB = 1 << 20


def driver_is_loaded():
    return "libcuda.so" in Path("/proc/self/maps").read_text()


def call(name, *arguments):
    code = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    if code:
        raise RuntimeError("CUDA error: out of memory" if code == 2 else f"CUDA error {code}")


def use(ordinal=0):
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
    call("cuCtxSetCurrent", context)


def current():
    ordinal = ctypes.c_int()
    call("cuCtxGetDevice", ctypes.byref(ordinal))
    return ordinal.value


def free_mebibytes():
    free = ctypes.c_size_t()
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(ctypes.c_size_t()))
    return free.value // MIB


class Block:
    def __init__(self, mebibytes):
        self.pointer, self.size, self.ordinal = ctypes.c_void_p(), mebibytes * MIB, current()
        self._free = ctypes.CDLL("libcuda.so.1").cuMemFree_v2
        call("cuMemAlloc_v2", ctypes.byref(self.pointer), ctypes.c_size_t(self.size))

    def __del__(self):
        if self.pointer:
            self._free(self.pointer)


def cache_in_the_drivers_pool(mebibytes):
    pool, pointer, release_threshold = ctypes.c_void_p(), ctypes.c_void_p(), 4
    call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), current())
    call("cuMemPoolSetAttribute", pool, release_threshold, ctypes.byref(ctypes.c_int64(-1)))
    call("cuMemAllocAsync", ctypes.byref(pointer), ctypes.c_size_t(mebibytes * MIB), None)
    call("cuMemFreeAsync", pointer, None)


def cache_in_cupy(mebibytes):
    class MemoryPool:
        def free_bytes(self):
            return sum(block.size for block in blocks if block.ordinal == current())

        total_bytes = free_bytes

        def free_all_blocks(self):
            blocks.clear()

    blocks, pool = [Block(mebibytes)], MemoryPool()
    cuda = SimpleNamespace(MemoryPool=MemoryPool, get_allocator=object)
    sys.modules["cupy"] = SimpleNamespace(get_default_memory_pool=lambda: pool, cuda=cuda)


def cache_in_numba(mebibytes):
    pending = [Block(mebibytes)]
    deallocations = SimpleNamespace(_size=mebibytes * MIB, clear=pending.clear)
    manager = SimpleNamespace(deallocations=deallocations, allocations={})
    device = SimpleNamespace(primary_context=SimpleNamespace(memory_manager=manager))
    sys.modules["numba.cuda.cudadrv.driver"] = SimpleNamespace(
        driver=SimpleNamespace(devices={current(): device})
    )


def cache_in_torch(mebibytes, *, is_capturing=False, **details):
    def stats(ordinal):
        held = sum(block.size for block in blocks if block.ordinal == ordinal)
        active = held and segment["allocated_size"]
        gaps = held - active if active and not segment["is_expandable"] else 0
        figures = {"reserved_bytes": held, "active_bytes": active, "inactive_split_bytes": gaps}
        return {name: {"all": {"current": value}} for name, value in figures.items()}

    blocks = [Block(mebibytes)]
    segment = {"device": current(), "allocated_size": 0, "segment_pool_id": (0, 0), "is_expandable": False}
    segment |= details
    sys.modules["torch.cuda"] = sys.modules.setdefault("torch", SimpleNamespace()).cuda = SimpleNamespace(
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: is_capturing,
        empty_cache=blocks.clear,
        get_allocator_backend=lambda: "native",
        memory_stats_as_nested_dict=stats,
        memory_snapshot=lambda: [segment | {"total_size": block.size} for block in blocks],
    )
