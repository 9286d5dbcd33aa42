"""Reads a governor's records a page at a time, so that it can serve waiting jobs in between."""

from __future__ import annotations

from elbowroom._protocol import requests, wire
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import JobRecord


def latest(client: Client, most: int, batch: int | None = None) -> list[JobRecord]:
    """Return the latest jobs and batches, or the jobs of one batch, oldest first."""
    found: list[JobRecord] = []
    while (wanted := min(most - len(found), wire.PAGE)) > 0:
        below = found[-1]["id"] if found else None
        page = client.ask(requests.ListJobs(most=wanted, batch=batch, below=below))
        found += reversed(page)
        if len(page) < wanted:
            break
    return found[::-1]


def family(client: Client, number: int) -> list[JobRecord]:
    """Return one job, or a batch and then its jobs."""
    record = client.ask(requests.GetJob(job=number))
    return [record, *(latest(client, 1 << 62, number) if record["kind"] == "batch" else ())]
