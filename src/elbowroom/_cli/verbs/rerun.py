from __future__ import annotations

import click

from elbowroom._cli import completion, options, output
from elbowroom._jobs import detach
from elbowroom._protocol.client import Client


@click.command(
    "rerun", epilog='\b\nExamples:\n  elbowroom rerun 12\n  elbowroom logs -f "$(elbowroom rerun 12)"'
)
@click.option("--allow-duplicate", is_flag=True, help="Start although the same command is queued or running.")
@completion.id_argument("job", "ID", completion.ENDED)
def command(job: int, allow_duplicate: bool) -> int:
    """Queue a job or a batch again, detached, and print its new id.

    Of a batch, it runs the jobs that have not finished, there or in an earlier rerun, and those below
    a `wait` that follows one of them. A batch that finished the first time is run whole.
    """
    return output.line(detach.rerun(Client(*options.load({})), job, allow_duplicate=allow_duplicate))
