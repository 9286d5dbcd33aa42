"""Runs Ray's own several-nodes-on-one-machine cluster. Each line of stdin is the variables of a new node."""

import json
import os
import sys

from elbowroom._ray.connection import confine

confine()

from ray.cluster_utils import Cluster  # noqa: E402


def add_node(tries=3):
    """Ray gives a node a fixed time to start, which a busy machine can miss."""
    try:
        cluster.add_node(
            node_name=os.environ["NODE"],
            num_cpus=int(os.environ["NODE_CPUS"]),
            num_gpus=1,
            resources={"TPU": 0},
            object_store_memory=80 << 20,
            include_dashboard=False,
        )
    except Exception as error:
        if tries == 1 or "timed out during startup" not in str(error):
            raise
        add_node(tries - 1)


cluster = Cluster()
for line in sys.stdin:
    os.environ.clear()
    os.environ.update(json.loads(line))
    add_node()
    print(os.environ["NODE"], "is up at", cluster.address, flush=True)
