"""A GPU job that does as it is told: first by its arguments, then, after `-`, by the lines of its stdin.

open         makes a context; the first `take` or `cache` does that too
take:MIB     says "took MIB", or "refused MIB" if the driver is out of memory
need:MIB     the same, but a refusal ends the program with status 1
cache:MIB    takes it into an idle cache that is shaped like CuPy's
free         frees the latest block
reserve:PCT  takes that share of the GPU, as TensorFlow does unless it is told to grow on demand
write:TEXT   into the first block; `read` says what is there
work:SECONDS keeps the GPU busy
managed      takes some managed memory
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
blocks, cached = [], []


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
    say(f"{'refused' if code else 'took'} {mebibytes}")
    return not code


def reserve(percent):
    open_context()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    check(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") != "true":
        act(f"need:{(total.value >> 20) * percent // 100}")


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
    elif verb == "work":
        until = time.monotonic() + float(value)
        while time.monotonic() < until:
            check(cuda.cuMemsetD8_v2(blocks[-1], 1, ctypes.c_size_t(1)) or cuda.cuCtxSynchronize())
            time.sleep(0.005)
    elif verb == "managed":
        check(cuda.cuMemAllocManaged(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(8), 1))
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
