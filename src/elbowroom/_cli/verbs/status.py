from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping

import click

from elbowroom._base.errors import UserError
from elbowroom._cli import options, output
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client


@click.command(
    "status", epilog="\b\nExamples:\n  elbowroom status\n  elbowroom status --json | jq '.jobs[].state'"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")
def command(as_json: bool) -> int:
    """Show the GPUs, the jobs, and why any of them waits."""
    client = Client(*options.load({}))
    capacity_bytes = client.settings.capacity_bytes
    if as_json:
        return output.line(client.ask(requests.Status(capacity_bytes=capacity_bytes, as_text=True))["text"])
    from elbowroom._ui.status import QUEUED_JOBS, render

    reply = client.ask(requests.Status(capacity_bytes=capacity_bytes, most_lined_up=QUEUED_JOBS))
    return output.line(render(reply, functools.partial(_last_words, client)))


def _last_words(client: Client, number: int) -> list[str]:
    from elbowroom._diagnose.job.display import last_words
    from elbowroom._flight import secrets

    job: Mapping[str, object] = {"id": number}
    with contextlib.suppress(UserError):  # the governor is of another release, or has just removed the job
        job = client.ask(requests.GetJob(job=number))
    return last_words(
        client.places.flight(number), client.places.log(number), secrets.of_job(client.places, job)
    )
