"""Reads a governor's records a page at a time, so that it can serve waiting jobs in between."""

from __future__ import annotations

from elbowroom._protocol import requests, wire
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import JobRecord

ALL = 1 << 62


def latest(
    client: Client, most: int, batch: int | None = None, nested_above: int | None = None
) -> list[JobRecord]:
    """Return the latest jobs and batches, or the jobs of one batch, oldest first."""
    found: list[JobRecord] = []
    while (wanted := min(most - len(found), wire.PAGE)) > 0:
        below = found[-1]["id"] if found else None
        page = client.ask(requests.ListJobs(most=wanted, batch=batch, below=below, nested_above=nested_above))
        found += reversed(page)
        if len(page) < wanted:
            break
    return found[::-1]


def family(client: Client, number: int) -> list[JobRecord]:
    """Return one job, or a batch and then its jobs."""
    record = client.ask(requests.GetJob(job=number))
    return [record, *(latest(client, ALL, number) if record["kind"] == "batch" else ())]


def with_nested(client: Client, number: int) -> list[JobRecord]:
    """Return the same, with the jobs that were started inside those."""
    found = {each["id"]: each for each in family(client, number)}
    for record in latest(client, ALL, nested_above=number):
        if record["parent"] in found or record["script"] in found:
            found[record["id"]] = record
    return [found[each] for each in sorted(found)]
