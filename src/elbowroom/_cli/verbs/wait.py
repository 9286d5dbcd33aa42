from __future__ import annotations

import click

from elbowroom._base.messages import say
from elbowroom._cli import completion, options
from elbowroom._jobs import await_endings
from elbowroom._protocol.client import Client


@click.command("wait", epilog="\b\nExamples:\n  elbowroom wait\n  elbowroom wait 12 13 && python plot.py")
@completion.id_argument("jobs", "[ID]...", nargs=-1)
def command(jobs: tuple[int, ...]) -> int:
    """Wait until jobs or batches have ended.

    With no ID, it is the latest job or, if that is in a batch, the batch. The exit status is 0 if every
    job's was, and otherwise 1. Ctrl-C ends the waiting, and not the jobs.
    """
    status = 0
    for outcome in await_endings.outcomes(Client(*options.load({})), list(dict.fromkeys(jobs))):
        say(await_endings.ending(outcome))
        status |= outcome["state"] != "finished"
    return status
