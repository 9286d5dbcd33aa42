"""The Executor's ways, on two GPUs of which one is too small for some tasks."""

import json
import os
import threading
import time

import gpu_work
import ray

from elbowroom.ray import Executor


def use(mebibytes):
    block = gpu_work.take(mebibytes)
    time.sleep(0.1)
    gpu_work.cuda.cuMemFree_v2(block)
    return os.environ["NODE"]


def meet(folder):
    """Returns once a task has come to each node."""
    gpu_work.meet(folder, os.environ["NODE"], 2)
    return os.environ["NODE"]


def crash_once(path):
    if not os.path.exists(path):
        open(path, "x").close()
        os._exit(1)
    return "survived"


ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.path.dirname(__file__)}})
with Executor(max_workers=2) as executor:
    seen = {"nodes": sorted(set(executor.map(meet, [os.getcwd()] * 4)))}
    seen["squares"] = list(executor.map(pow, range(30), [2] * 30, buffersize=8))
    seen["large"] = list(executor.options(retry=True).map(use, [6000] * 4))
    seen["fallback"] = executor.options(fallback=lambda _: "on the CPU").submit(use, 20_000).result()
    failures = [
        executor.submit(use, 20_000),
        executor.submit(divmod, 1, 0),
        executor.submit(id, threading.Lock()),
    ]
    seen["errors"] = [type(future.exception()).__name__ for future in failures]
    seen["crash"] = executor.options(retry=True).submit(crash_once, os.path.abspath("crashed")).result()
    seen["errors"].append(type(executor.submit(os._exit, 1).exception()).__name__)
with open("seen.json", "w") as file:
    json.dump(seen, file)
