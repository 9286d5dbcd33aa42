"""regions.py LIBRARY keep:MIB use:MIB ...: takes tensors as TensorFlow, JAX and ONNX Runtime do.

`use` frees its tensor at once. The driver is called from LIBRARY. The limit is JAX's on a GPU of 8 GiB.
"""

import ctypes
import sys

from actor import cuda, open_context, say

LIMIT = 6144
library = ctypes.CDLL(sys.argv[1])
spare, taken, next_region = [], 0, 2  # what each region has left, and their sum, in MiB


def is_granted(size):
    address = ctypes.byref(ctypes.c_void_p())
    return not library.from_torch_pool(cuda.cuMemAlloc_v2, address, ctypes.c_size_t(size << 20))


open_context()
for verb, _, number in (step.partition(":") for step in sys.argv[2:]):
    need = int(number)
    if need > max(spare, default=0):
        doubles_after = need <= next_region
        while need > next_region:
            next_region *= 2
        size = min(next_region, LIMIT - taken)
        while size >= need and not is_granted(size):
            size = int(size * 0.9)
        if size < need:
            sys.exit(f"out of memory for {need}")
        say(f"region {size}")
        spare.append(size)
        taken, next_region = taken + size, next_region * (1 + doubles_after)
    if verb == "keep":
        spare[spare.index(min(each for each in spare if each >= need))] -= need
