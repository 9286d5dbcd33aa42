"""Reads a governor's records, a page at a time, so that no waiting job goes unserved meanwhile."""

from __future__ import annotations

from elbowroom._protocol import wire
from elbowroom._protocol.client import Client
from elbowroom._protocol.wire import Message


def latest(client: Client, most: int, batch: int | None = None) -> list[Message]:
    """Jobs and batches, or the jobs of one batch. Oldest first."""
    found: list[Message] = []
    while (wanted := min(most - len(found), wire.PAGE)) > 0:
        below = found[-1]["id"] if found else None
        page = client.ask("records", most=wanted, batch=batch, below=below)["records"]
        found += reversed(page)
        if len(page) < wanted:
            break
    return found[::-1]


def family(client: Client, number: int) -> list[Message]:
    """One job, or a batch and then its jobs."""
    [record] = client.ask("records", job=number)["records"]
    return [record, *(latest(client, 1 << 62, number) if record["kind"] == "batch" else ())]
