"""A real Ray cluster on this machine's loopback. Each node has a home, a governor and a GPU of its own."""

import json
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from support.harness import Machine

PROGRAMS = Path(__file__).parent / "programs"
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_worker_niceness": "0",  # or on a busy machine a worker takes minutes to start
}
_INHERITED = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if name in os.environ}
_QUICK_TO_MISS_A_NODE = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}


class Cluster:
    def __init__(self, root):
        self._root = root
        self._folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # short, for its sockets
        self._host = self.address = None
        self.nodes = {}

    def add(self, name, gpu, cpus=2):
        """The first is the head. With no `gpu`, it has the machine's first real one."""
        (self._root / name).mkdir()
        node = self.nodes[name] = Machine(self._root / name)
        node.environ |= PRIVATE | _QUICK_TO_MISS_A_NODE | {"RAY_TMPDIR": self._folder}
        node.environ |= _INHERITED | {"ELBOWROOM_SIMULATE": gpu or "", "NODE": name, "NODE_CPUS": str(cpus)}
        self._host = self._host or node.spawn(sys.executable, PROGRAMS / "host.py")
        self.address = self._host.tell(json.dumps(node.environ)).prints(f"{name} is up at").out.split()[-1]
        node.peek()  # so that it knows which runtime folder to clear away
        return node

    def kill(self, name):
        """As a power cut would: Ray, the governor and the jobs."""
        self.nodes.pop(name).close()

    def admit(self, machine):
        """Make it a place from which to use the cluster. It has no GPUs of its own."""
        machine.environ |= PRIVATE | _INHERITED | {"ELBOWROOM_SIMULATE": None, "RAY_ADDRESS": self.address}
        return machine

    def close(self):
        for name in reversed(list(self.nodes)):
            self.kill(name)
        shutil.rmtree(self._folder, ignore_errors=True)
