"""timed_cupy.py: tiny CuPy operations that time themselves on request.

trace WORK SECONDS  times `tiny` or `mebibyte` with the pool's own allocator, the traced one, and the first
"""

import functools
import json
import os
import sys
import time

import cupy
from pairing import SHORT_BURST, pair, time_burst

arrays = {"tiny": cupy.zeros(8, "f"), "mebibyte": cupy.zeros(1 << 18, "f")}
own = cupy.get_default_memory_pool().malloc
while cupy.cuda.get_allocator() == own:  # the shim's helper wraps it
    time.sleep(0.01)
allocators = [own, cupy.cuda.get_allocator()]
print("ready", os.getpid(), flush=True)

for _, work, seconds in map(str.split, sys.stdin):
    timer = functools.partial(
        time_burst, arrays[work].__neg__, cupy.cuda.runtime.deviceSynchronize, SHORT_BURST
    )
    timer()
    rounds = pair(lambda is_on: cupy.cuda.set_allocator(allocators[is_on]), timer, float(seconds))
    print("trace", json.dumps(rounds), flush=True)
