"""timed_torch.py IMAGES SIDE: a ResNet-18 training that times itself on request.

step               answers with the median seconds of a few steps
next_steps         answers with the seconds of each of the next steps, with no warm-up
find_routes        prepares for the two below, in a governed process
pair WORK SECONDS  times `step` or `operation` past the shim and its tracing, through both and past them again
trace WORK SECONDS likewise without the tracing of memory, with it and without it again
is_bypass_whole    answers whether no launch passed the shim where none should have
"""

import ctypes
import functools
import json
import os
import statistics
import sys
import time

import torch
import torchvision
from pairing import SHORT_BURST, pair, time_burst

REPEATS = 3

count, side = map(int, sys.argv[1:])
model = torchvision.models.resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
images, labels = torch.randn(count, 3, side, side).cuda(), torch.randint(10, (count,)).cuda()
counter, mebibyte = torch.zeros(8).cuda(), torch.zeros(1 << 18).cuda()


def time_step() -> float:
    started = time.perf_counter()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def trace(is_on: bool) -> None:
    ctypes.CDLL("libcuda.so.1").elbowroom_trace_torch(is_on)


def choose_route(shim: bool) -> None:
    """Tracing hooks PyTorch and not the driver, so it needs a switch of its own."""
    bypass.choose(shim)
    trace(shim)


timers = {
    "step": time_step,
    "operation": lambda: time_burst(functools.partial(counter.add_, 1), torch.cuda.synchronize),
    "tiny": lambda: time_burst(counter.neg, torch.cuda.synchronize, SHORT_BURST),
    "mebibyte": lambda: time_burst(mebibyte.neg, torch.cuda.synchronize, SHORT_BURST),
}
for timer in [*timers.values()] * 5:
    timer()
print("ready", os.getpid(), flush=True)

for request in map(str.split, sys.stdin):
    match request:
        case ["step"]:
            time_step()  # another process has just had the GPU
            answer = statistics.median(time_step() for _ in range(REPEATS))
        case ["next_steps"]:
            answer = json.dumps([time_step() for _ in range(REPEATS)])
        case ["find_routes"]:
            from bypass import Bypass

            bypass = Bypass()
            answer = f"{len(bypass.entries)} of the libraries' pointers lead to the shim"
        case ["pair", work, seconds]:
            answer = json.dumps(pair(choose_route, timers[work], float(seconds)))
        case ["trace", work, seconds]:
            answer = json.dumps(pair(trace, timers[work], float(seconds)))
        case ["is_bypass_whole"]:
            answer = bypass.is_whole(time_step)
        case _:
            sys.exit(f"unknown request: {request}")
    print(request[0], answer, flush=True)
