"""Threads of one process that share a GPU in the way that the first argument names. Sizes are in MiB."""

import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from actor import check, context, cuda, open_context, say


def take(mebibytes):
    check(cuda.cuCtxSetCurrent(context))
    block = ctypes.c_void_p()
    if cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(mebibytes << 20)):
        raise MemoryError
    return block


def free(block):
    check(cuda.cuCtxSetCurrent(context) or cuda.cuMemFree_v2(block))


def grow(number, sizes, seconds):
    """Takes each size in turn, with work between, and returns whether its data was kept."""
    blocks, word, found = [], ctypes.c_uint64(number + 1), ctypes.c_uint64()
    try:
        for size in sizes:
            blocks.append(take(size))
            check(cuda.cuMemcpyHtoD_v2(blocks[-1], ctypes.byref(word), ctypes.c_size_t(8)))
            time.sleep(seconds)
        for block in blocks:
            check(cuda.cuMemcpyDtoH_v2(ctypes.byref(found), block, ctypes.c_size_t(8)))
            assert found.value == word.value
        return True
    except MemoryError:
        return False
    finally:
        for block in blocks:
            free(block)


def together(count, *sizes):
    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(lambda number: grow(number, sizes, 0.3 / count), range(count)))
    say(f"finished {sum(results)}")


def in_step(count, size, *, is_locked=False):
    """Each takes its block, waits for all the others to have theirs, and frees it."""
    lock, barrier = threading.Lock() if is_locked else contextlib.nullcontext(), threading.Barrier(count)

    def work(number):
        time.sleep(0.02 * number)
        with lock:
            block = take(size)
        barrier.wait()
        with lock:
            free(block)

    with ThreadPoolExecutor(count) as pool:
        say(f"finished {len(list(pool.map(work, range(count))))}")


def under_one_lock(count, size):
    in_step(count, size, is_locked=True)


def beside_a_sleeper(held, wanted):
    block = take(held)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(grow, 0, [wanted], 0)
        time.sleep(1)
        free(block)
    say(f"finished {result.result():d}")


def beside_a_busy_thread(*sizes):
    def work():
        while True:
            free(take(2))
            time.sleep(0.01)

    threading.Thread(target=work, daemon=True).start()
    say(f"finished {grow(0, sizes, 0.05):d}")
    os._exit(0)


def beside_idle_weights(held, wanted):
    take(held)
    time.sleep(0.05)
    together(1, wanted)


def producing(count, size):
    blocks = queue.SimpleQueue()

    def consume():
        for _ in range(count):
            time.sleep(0.05)
            free(blocks.get())
        say(f"finished {count}")

    threading.Thread(target=consume, daemon=True).start()
    blocks.put(take(size))
    time.sleep(0.2)
    for _ in range(count - 1):
        blocks.put(take(size))
    time.sleep(0.05 * count)


open_context()
globals()[sys.argv[1]](*map(int, sys.argv[2:]))
