"""What `park`, `unpark` and `shutdown` share."""

from __future__ import annotations

import time
from collections.abc import Callable

from elbowroom._cli import options
from elbowroom._protocol.client import Client
from elbowroom._protocol.wire import Message

_PAUSE_SECONDS = 0.05


def until_still(ask: Callable[[], list[Message]]) -> list[Message]:
    jobs = ask()
    while any(job["in_motion"] for job in jobs):
        time.sleep(_PAUSE_SECONDS)
        jobs = ask()
    return jobs


def move(kind: str, job: int) -> tuple[bool, Message]:
    """Whether the job was away before, and its whereabouts once it has stopped moving."""
    client = Client(*options.load({}))
    first = client.ask(kind, job=job)
    [last] = until_still(lambda: [client.ask("whereabouts", job=job)])
    if last.get("has_lost_data") and not first.get("had_lost_data"):  # its process may have gone already
        last["stranded"] = True
    return first["was_away"], last
