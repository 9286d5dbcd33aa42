"""Waits for parks and restores to finish, for `park`, `unpark` and `shutdown`."""

from __future__ import annotations

import time
from collections.abc import Callable

from elbowroom._cli import options
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import ParkState

_PAUSE_SECONDS = 0.05


def until_settled(ask: Callable[[], list[ParkState]]) -> list[ParkState]:
    jobs = ask()
    while any(job["in_motion"] for job in jobs):
        time.sleep(_PAUSE_SECONDS)
        jobs = ask()
    return jobs


def move(request: requests.Park) -> tuple[bool, ParkState]:
    """Park or unpark a job. Return whether it was parked before, and its state afterwards."""
    client = Client(*options.load({}))
    first = client.ask(request)
    [last] = until_settled(lambda: [client.ask(requests.GetParkState(job=request.job))])
    if last["has_lost_data"] and not first["had_lost_data"]:  # its process may have gone already
        last["stranded"] = True
    return first["was_away"], last
