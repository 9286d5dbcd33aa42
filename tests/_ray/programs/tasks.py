"""Four tasks at once on two GPUs. Two would overflow either GPU, and do so only after all have met."""

import json
import os

import gpu_work
import ray

import elbowroom.ray


@elbowroom.ray.remote(num_gpus=1, num_returns=2)
def grow(folder, name, tensor, size=2500):
    gpu_work.take(10)
    gpu_work.meet(folder, name, 4)
    gpu_work.take(size * (2 if os.environ["NODE"] == "large" else 1))
    return name, os.environ["NODE"]


@elbowroom.ray.remote
def countdown(number):
    if number:
        yield from (ray.get(each) for each in countdown.remote(number - 1))
    yield number


@elbowroom.ray.remote
def fail():
    gpu_work.take(1 << 20)


ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.path.dirname(__file__)}})
calls = [grow.remote(os.getcwd(), ray.put(name), gpu_work.Tensor()) for name in "abcd"]
seen = {"grown": dict(ray.get(call) for call in calls), "counted": [*map(ray.get, countdown.remote(1))]}
try:
    ray.get(fail.remote())
except MemoryError as error:
    seen["error"] = str(error.cause)
with open("seen.json", "w") as file:
    json.dump(seen, file)
