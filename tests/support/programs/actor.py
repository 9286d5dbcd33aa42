"""A GPU job that does as it is told: first by its arguments, then, after `-`, by the lines of its stdin.

open         makes a context; the first `take` or `cache` does that too
take:MIB     says "took MIB", or "refused MIB" if the driver is out of memory
need:MIB     the same, but a refusal ends the program with status 1
cache:MIB    takes it into an idle cache that is shaped like CuPy's
free         frees the latest block
reserve:PCT  takes that share of the GPU, as TensorFlow does unless it is told to grow on demand
write:TEXT   into the first block; `read` says what is there
work:SECONDS keeps the GPU busy; `work-until:FILE` does until that is there
launch:SECONDS launches kernels on the latest block; `stream` makes a stream
stamp        writes a different word into each MiB of its blocks; `verify` says "intact" if all are there
managed:MIB  takes that much managed memory
handle       survives SIGTERM from now on
linger:FILE  awaits that in an exit handler
system:LINE  runs that in a shell, and waits for it
touch:FILE   await:FILE   sleep:SECONDS   exit:STATUS   say:TEXT

It uses the standard library alone, and suits Python 3.8.
"""

import atexit
import ctypes
import os
import signal
import sys
import time
from types import SimpleNamespace

OUT_OF_MEMORY = 2
cuda = ctypes.CDLL("libcuda.so.1")
context = ctypes.c_void_p()
blocks, cached, sizes = [], [], {}


def say(text):
    os.write(1, f"{text}\n".encode())


def check(code):
    if code:
        sys.exit(f"CUDA error {code}")


class MemoryPool:
    def free_all_blocks(self):
        while cached:
            check(cuda.cuMemFree_v2(cached.pop()))
            say("emptied its cache")


def open_context():
    if not context:
        check(cuda.cuInit(0))
        check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
        check(cuda.cuCtxSetCurrent(context))
        say("opened")


def take(mebibytes, into):
    open_context()
    block = ctypes.c_void_p()
    code = cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(mebibytes << 20))
    if code != OUT_OF_MEMORY:
        check(code)
        into.append(block)
        sizes[block.value] = mebibytes
    say(f"{'refused' if code else 'took'} {mebibytes}")
    return not code


def reserve(percent):
    open_context()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    check(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") != "true":
        act(f"need:{(total.value >> 20) * percent // 100}")


def words():
    """Yields an address in each MiB of its blocks, as a pointer and as the word that belongs there."""
    for block in blocks:
        for mebibyte in range(sizes[block.value]):
            address = block.value + (mebibyte << 20) + 8 * mebibyte
            yield ctypes.c_void_p(address), ctypes.c_uint64(address ^ os.getpid())


def stamp():
    for address, word in words():
        check(cuda.cuMemcpyHtoD_v2(address, ctypes.byref(word), ctypes.c_size_t(8)))
    say("stamped")


def verify():
    found = ctypes.c_uint64()
    for address, word in words():
        check(cuda.cuMemcpyDtoH_v2(ctypes.byref(found), address, ctypes.c_size_t(8)))
        if found.value != word.value:
            sys.exit(f"its data has changed at {address.value:#x}")
    say("intact")


def launch(seconds):
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    check(cuda.cuModuleLoadData(ctypes.byref(module), b"image"))
    check(cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"simulated_work"))
    milliseconds = ctypes.c_uint(1)
    arguments = (ctypes.c_void_p * 2)(ctypes.addressof(blocks[-1]), ctypes.addressof(milliseconds))
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        check(
            cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None) or cuda.cuCtxSynchronize()
        )
    check(cuda.cuModuleUnload(module))
    say("launched")


def act(step):
    verb, _, value = step.strip().partition(":")
    if verb == "-":
        for line in iter(sys.stdin.readline, ""):
            act(line)
    elif verb == "open":
        open_context()
    elif verb in ("take", "need"):
        if not take(int(value), blocks) and verb == "need":
            sys.exit("out of memory")
    elif verb == "cache":
        pools = SimpleNamespace(MemoryPool=MemoryPool, get_allocator=object)
        sys.modules["cupy"] = SimpleNamespace(get_default_memory_pool=MemoryPool, cuda=pools)
        take(int(value), cached)
    elif verb == "free":
        check(cuda.cuMemFree_v2(blocks.pop()))
        say("freed")
    elif verb == "reserve":
        reserve(int(value))
    elif verb == "write":
        check(cuda.cuMemcpyHtoD_v2(blocks[0], value.encode(), ctypes.c_size_t(len(value) + 1)))
        say("wrote")
    elif verb == "read":
        text = ctypes.create_string_buffer(64)
        check(cuda.cuMemcpyDtoH_v2(text, blocks[0], ctypes.c_size_t(len(text))))
        say(f"read {text.value.decode()}")
    elif verb == "stamp":
        stamp()
    elif verb == "verify":
        verify()
    elif verb == "work":
        until = time.monotonic() + float(value)
        while time.monotonic() < until:
            check(cuda.cuMemsetD8_v2(blocks[-1], 1, ctypes.c_size_t(1)) or cuda.cuCtxSynchronize())
            time.sleep(0.005)
    elif verb == "launch":
        launch(float(value))
    elif verb == "stream":
        check(cuda.cuStreamCreate(ctypes.byref(ctypes.c_void_p()), 0))
        say("made a stream")
    elif verb == "work-until":
        while not os.path.exists(value):
            act("work:0.05")
    elif verb == "managed":
        size = ctypes.c_size_t(int(value or 0) << 20 or 8)
        check(cuda.cuMemAllocManaged(ctypes.byref(ctypes.c_void_p()), size, 1))
        say("managed")
    elif verb == "handle":
        signal.signal(signal.SIGTERM, lambda *_: None)
        say("handling")
    elif verb == "system":
        os.system(value)
    elif verb == "touch":
        open(value, "a").close()
    elif verb == "await":
        while not os.path.exists(value):
            time.sleep(0.02)
    elif verb == "linger":
        atexit.register(act, f"await:{value}")
    elif verb == "sleep":
        time.sleep(float(value))
    elif verb == "exit":
        sys.exit(int(value))
    elif verb == "say":
        say(value)
    else:
        sys.exit(f"unknown step: {step!r}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        act(argument)
