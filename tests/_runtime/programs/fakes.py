"""Stand-ins for the frameworks, with caches of real driver memory. It suits Python 3.8."""

import contextlib
import ctypes
import os
import sys
import threading
from types import SimpleNamespace

cuda = ctypes.CDLL("libcuda.so.1")
context = ctypes.c_void_p()


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def enter():
    cuda.cuInit(0)
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    cuda.cuCtxSetCurrent(context)


def size(mebibytes):
    return ctypes.c_size_t(mebibytes << 20)


def block(mebibytes):
    address = ctypes.c_void_p()
    assert cuda.cuMemAlloc_v2(ctypes.byref(address), size(mebibytes)) == 0
    return address


def result():
    return ctypes.byref(ctypes.c_void_p())


class Cache:
    def __init__(self, name, mebibytes):
        self.name, self.lock = name, threading.RLock()
        self.blocks = [block(mebibytes)] if mebibytes else []

    def clear(self):
        with self.lock:
            while self.blocks:
                cuda.cuMemFree_v2(self.blocks.pop())
                say("emptied", self.name)

    free_all_blocks = clear


class Garbage(Cache):
    def __init__(self, mebibytes):
        super().__init__("garbage", mebibytes)
        self.itself = self

    __del__ = Cache.clear


def cupy(mebibytes):
    cache = Cache("cupy", mebibytes)
    pools = SimpleNamespace(MemoryPool=Cache, get_allocator=object)
    sys.modules["cupy"] = SimpleNamespace(get_default_memory_pool=lambda: cache, cuda=pools)
    return cache


def numba(mebibytes):
    manager = SimpleNamespace(deallocations=Cache("numba", mebibytes))
    device = SimpleNamespace(primary_context=SimpleNamespace(memory_manager=manager))
    sys.modules["numba.cuda.cudadrv.driver"] = SimpleNamespace(driver=SimpleNamespace(devices={0: device}))


class Torch(Cache):
    """Its allocator holds its lock across the driver call, and retries unless a private pool is open."""

    def __init__(self, mebibytes):
        super().__init__("torch", mebibytes)
        self.in_private_pool = False
        sys.modules["torch.cuda"] = SimpleNamespace(is_initialized=lambda: True, empty_cache=self.clear)
        sys.modules["torch.cuda.memory"] = SimpleNamespace(use_mem_pool=Torch.use_mem_pool)

    @contextlib.contextmanager
    def use_mem_pool(self):
        self.in_private_pool = True
        yield
        self.in_private_pool = False

    def take(self, mebibytes):
        through = ctypes.CDLL(os.environ["TORCH_POOL"]).from_torch_pool
        with self.lock:
            code = through(cuda.cuMemAlloc_v2, result(), size(mebibytes))
            if code and not self.in_private_pool:
                self.clear()
                code = through(cuda.cuMemAlloc_v2, result(), size(mebibytes))
        return code
