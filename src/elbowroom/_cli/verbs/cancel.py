from __future__ import annotations

import click

from elbowroom._base.errors import UserError
from elbowroom._base.messages import say
from elbowroom._cli import completion, options
from elbowroom._jobs import await_endings
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client


@click.command("cancel", epilog="\b\nExample:\n  elbowroom cancel 12 13")
@completion.id_argument("jobs", "ID...", completion.LIVE, nargs=-1)
def command(jobs: tuple[int, ...]) -> None:
    """End jobs or whole batches, and wait until they are gone.

    A running job's processes get SIGTERM, and SIGKILL 10 s later.
    """
    if not jobs:
        raise UserError("there is nothing to cancel; name a job or a batch by its id in `elbowroom status`")
    client, numbers = Client(*options.load({})), list(dict.fromkeys(jobs))
    were_live = client.ask(requests.Cancel(ids=numbers))
    for outcome in await_endings.outcomes(client, numbers, cancelling=True):
        say(
            await_endings.ending(outcome)
            if outcome["id"] in were_live
            else f"{await_endings.ending(outcome)} It had already ended."
        )
