"""guard_stress.py RESCUES SECONDS: eight threads work at the edge of memory until either count is reached.

Their live arrays fit in the room that is left. Their caches, one for each pool and stream, do not.
"""

import faulthandler
import gc
import random
import re
import sys
import threading
import time
import traceback
from collections import Counter

import torch
from guard_common import MIB, Driver, rescues, say

# isort: split
import cupy  # after PyTorch, which needs its own copies of the CUDA libraries

THREADS = 8
ROOM_BYTES = 512 * MIB
BLOCK_MIB = (32, 56)
WIDTH = 256
STALL_SECONDS = 15  # longer than any of the guard's own timeouts
NO_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|OUT_OF_MEMORY", re.I)


def fill_in_torch(count, mark):
    block = torch.full((count,), mark, dtype=torch.int32, device="cuda")
    return block[-1].item() == mark


def fill_in_cupy(count, mark):
    block = cupy.full(count, mark, dtype=cupy.int32)
    return block[-1].item() == mark


def backward(count, _):
    rows = count // WIDTH // 4
    weights = torch.ones(WIDTH, WIDTH, device="cuda", requires_grad=True)
    (torch.ones(rows, WIDTH, device="cuda") @ weights).sum().backward()
    return weights.grad[-1, -1].item() == rows


def poll_statistics(*_):
    """This holds the GIL while it waits for the allocator's lock: a careless rescue deadlocks on that."""
    statistics = torch.cuda.memory_stats()
    return statistics["reserved_bytes.all.current"] >= statistics["allocated_bytes.all.current"]


# CuPy's share is double: most of PyTorch's failures end with a flush of its own, which is no rescue.
STEPS = (fill_in_torch, fill_in_cupy, fill_in_cupy, backward, poll_statistics)


class Worker(threading.Thread):
    def __init__(self, seed, warm, stop):
        super().__init__(daemon=True)
        self.random, self.warm, self.stop = random.Random(seed), warm, stop
        self.counts = Counter()
        self.stepped_at = time.monotonic()

    def run(self):
        with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
            for step in STEPS:
                self.attempt(step)
            self.counts.clear()
            self.warm.wait()
            self.warm.wait()  # the GPU has been cut down in between
            while not self.stop.is_set():
                self.attempt(self.random.choice(STEPS))

    def attempt(self, step):
        count = self.random.randint(*BLOCK_MIB) * MIB // 4
        try:
            ending = step.__name__ if step(count, self.random.randrange(1 << 30)) else "wrong_results"
        except Exception as error:
            ending = "out_of_memory" if NO_MEMORY.search(str(error)) else "other_errors"
            if not self.counts[ending]:
                traceback.print_exc(limit=-2)
        self.counts[ending] += 1
        self.stepped_at = time.monotonic()


def cut_down_the_gpu():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
    driver = Driver()
    if not driver.take(driver.free_bytes() - ROOM_BYTES):
        sys.exit("the ballast did not fit")


def main(wanted, limit_seconds):
    torch.zeros(1, device="cuda")
    fill_in_cupy(8, 1)  # or all eight would compile it
    warm, stop = threading.Barrier(THREADS + 1, timeout=30), threading.Event()
    workers = [Worker(seed, warm, stop) for seed in range(THREADS)]
    for worker in workers:
        worker.start()
    warm.wait()
    cut_down_the_gpu()
    gc.freeze()  # a collection then skips the frameworks' own objects, and takes no time
    say("ready", None)
    warm.wait()

    began = reported = time.monotonic()
    while rescues() < wanted and (now := time.monotonic()) < began + limit_seconds:
        # The watchdog needs no GIL, so it prints the stacks even if this thread is stuck too.
        idle_seconds = now - max(began, min(worker.stepped_at for worker in workers))
        faulthandler.dump_traceback_later(max(0.01, STALL_SECONDS - idle_seconds), exit=True)
        if now > reported + 5:
            say("progress", rescues())
            reported = now
        time.sleep(0.1)
    stop.set()
    faulthandler.dump_traceback_later(STALL_SECONDS, exit=True)
    for worker in workers:
        worker.join()
    counts = sum((worker.counts for worker in workers), Counter())
    least = min(worker.counts[step.__name__] for worker in workers for step in STEPS)
    seconds = round(time.monotonic() - began, 1)
    say("outcome", {"rescues": rescues(), "seconds": seconds, "least_of_any_step": least, "counts": counts})


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
