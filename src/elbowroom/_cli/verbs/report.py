from __future__ import annotations

import click

from elbowroom._base.messages import count, say
from elbowroom._cli import completion, options, output
from elbowroom._protocol.client import Client


@click.command(
    "report",
    epilog="""\b
Examples:
  elbowroom report
  elbowroom report 12 --output sweep.html
  ssh gpu-box elbowroom report --output - > night.html""",
)
@click.option(
    "--output",
    "path",
    metavar="FILE",
    type=click.Path(readable=False),
    default="elbowroom-report.html",
    help="Where to write it (default elbowroom-report.html), or - for stdout. It replaces only a report.",
)
@completion.id_argument("job", "[ID]", required=False)
def command(job: int | None, path: str) -> None:
    """Write an HTML page of what happened, and when.

    It shows GPU memory over time, waits, parks, rescues, failures and the time saved, for one job or batch.
    With no ID, it covers every job since the queue last stood empty for an hour.
    """
    from elbowroom._ui.report.gather import gather
    from elbowroom._ui.report.output import is_stdout, write
    from elbowroom._ui.report.page import render

    findings = gather(Client(*options.load({})), job)
    page = render(findings).encode()
    if is_stdout(path):
        with output.stdout() as out:
            out.write(page)
        return
    write(path, page)
    say(f"wrote {path}, on {findings.subject or count(len(findings.runs), 'job')}.")
