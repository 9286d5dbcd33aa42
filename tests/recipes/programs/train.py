"""The user's own code in docs/recipes.md. It takes 5 of a GPU's 8 GiB, and keeps them until `go` exists."""

import ctypes
import os
import sys
import time


def train(lr):
    cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(5 << 30)) == 0, "out of memory"
    open("holding", "a").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
    assert cuda.cuMemFree_v2(block) == 0
    if os.path.exists(f"fail-{lr}"):
        sys.exit("it diverged")
    with open("trained", "a") as trained:
        print(lr, file=trained)
    return 2 * lr


if __name__ == "__main__":
    print("loss", train(float(sys.argv[sys.argv.index("--lr") + 1])))
