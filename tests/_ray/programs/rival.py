"""Plain Ray work that wants whole GPUs. For each line of stdin it takes one, or with `try` only asks."""

import os
import sys

import ray


@ray.remote(num_gpus=1, num_cpus=0)
class Holder:
    def node(self):
        return os.environ["NODE"]


ray.init(log_to_driver=False)
holders = []
for line in sys.stdin:
    holders.append(Holder.remote())
    try:
        print("has", ray.get(holders[-1].node.remote(), timeout=3 if "try" in line else None), flush=True)
    except ray.exceptions.GetTimeoutError:
        ray.kill(holders.pop())
        print("none is free", flush=True)
