"""Tasks and an Executor's calls of which two cannot be at their peaks together on the real GPU."""

import json
import time

import pynvml
import ray
import torch

import elbowroom.ray


def peak(seed, size_bytes):
    total = seed.cuda().sum()
    time.sleep(1)
    block = torch.ones(size_bytes, dtype=torch.uint8, device="cuda")
    time.sleep(1)
    return int(total + block[-1])


pynvml.nvmlInit()
size_bytes = int(0.6 * pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free)
seeds = [torch.tensor([number]) for number in range(3)]  # these import torch as they arrive
ray.init()
task = elbowroom.ray.remote(num_gpus=1)(peak)
seen = {"tasks": ray.get([task.remote(seed, size_bytes) for seed in seeds])}
with elbowroom.ray.Executor() as executor:
    seen["executor"] = list(executor.map(peak, seeds, [size_bytes] * 3))
with open("seen.json", "w") as file:
    json.dump(seen, file)
