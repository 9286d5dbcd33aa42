from __future__ import annotations

import click

from elbowroom._base.errors import UserError
from elbowroom._base.messages import count, say
from elbowroom._cli import options, parking
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client


def _restore_the_parked(client: Client, *, force: bool) -> None:
    """Unpark every job. Do so even for --force, so that a job can save its work as it ends."""
    for title in client.ask(requests.UnparkAll())["paused"]:
        say(f"{title} is no longer held parked.")
    jobs = parking.until_settled(lambda: client.ask(requests.UnparkAll())["jobs"])
    if not force and (job := next((job for job in jobs if job["parked"]), None)):
        raise UserError(
            f"the governor is still needed by {job['title']}, which is parked ({job['reason']});"
            " make room for it, or use --force"
        )


@click.command("shutdown", epilog="\b\nExample:\n  elbowroom shutdown --force")
@click.option("--force", is_flag=True, help="Cancel the jobs that are queued or running.")
def command(force: bool) -> None:
    """Bring back what is parked, and stop the governor. It also leaves by itself when idle."""
    client = Client(*options.load({}))
    if not client.connect():
        say("no governor is running.")
        return
    client.closing = True
    try:
        _restore_the_parked(client, force=force)
        cancelled = client.ask(requests.Shutdown(force=force))["cancelled"]
    except UserError:
        if client.socket or client.connect():
            raise
        cancelled = 0  # it was leaving already
    while client.socket:
        client.wait(None)
        client.news()
    say("the governor has stopped" + (f", and cancelled {count(cancelled, 'job')}." if cancelled else "."))
