from __future__ import annotations

import click

from elbowroom._cli import completion, options, output
from elbowroom._jobs import logs
from elbowroom._protocol.client import Client


@click.command("logs", epilog="\b\nExamples:\n  elbowroom logs -f\n  elbowroom logs 12 | tail")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until it has ended.")
@completion.id_argument("job", "[ID]", required=False)
def command(job: int | None, follow: bool) -> None:
    """Print the output of a job, or of all jobs of a batch.

    With no ID, it is the latest job. Those of `batch` and `run --detach` have a log.
    """
    client = Client(*options.load({}))
    with output.stdout() as out:
        logs.show(client, job, out, follow=follow)
