"""A node's own governor, and submissions to it. Its settings are those that Ray was started with there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from elbowroom._config import settings
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import Submission


class NodeGovernor:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.client = Client(settings.load({}, environ), environ)
        self.uuids: dict[str, str] = {}  # by Ray's names

    def identify(self, names: Sequence[str]) -> list[str]:
        if not self.uuids.keys() >= set(names):
            by_bus = self.client.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
            self.uuids |= self.client.ask(requests.IdentifyGpus(names=list(names), by_bus=by_bus))
        return [self.uuids[name] for name in names]


def confined(description: Submission, gpus: Sequence[str], count: int) -> Submission:
    """Return a job confined to `count` of those GPUs. Its submitter sees to duplicates and limits."""
    spec = description["spec"] | {"allow_duplicate": True, "stage": 0}
    spec |= dict.fromkeys(("batch_jobs", "batch_gpus", "halt_after"))
    placement = description["placement"] | {"variable": ",".join(gpus), "num_gpus": count}
    return {"spec": spec, "placement": placement, "by_bus": description["by_bus"]}


def footprint_keys(description: Submission, count: int) -> tuple[str, str]:
    """Return the keys under which a governor keeps the footprints of that command, and of its family."""
    spec = description["spec"]
    return f"{count}:command:{spec['exact_key']}", f"{count}:family:{spec['family_key']}"
