from __future__ import annotations

import io
import json
import os
import sys
from dataclasses import asdict

import click

from elbowroom._base.errors import UserError
from elbowroom._base.messages import say
from elbowroom._base.suggestions import shown
from elbowroom._cli import completion, output, stdin
from elbowroom._config.options import parse_id

_NARROWEST = 40
_NO_LOG = "name one, as in `elbowroom explain train.log`, or pipe it in"


@click.command(
    "explain",
    epilog="""\b
Examples:
  elbowroom explain
  elbowroom explain 12
  journalctl -k -b -1 | elbowroom explain -""",
)
@click.option(
    "--job",
    metavar="ID",
    help="Explain that job, from its flight record.",
    shell_complete=completion.ids(completion.ENDED),
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")
@click.argument("file", metavar="[ID|FILE|-]", required=False, shell_complete=completion.files)
def command(file: str | None, job: str | None, as_json: bool) -> None:
    """Say why a job failed, or any program from its log.

    With no argument, it is the last job that failed. A log may be any program's, a notebook or the kernel's,
    and may be compressed. With -, or a pipe that has text, it is read from stdin.
    The exit status is 0 whatever the cause.
    """
    if job is not None and file is not None:
        raise UserError("--job takes the place of a log; give one or the other")
    if file is not None and file.isdecimal():
        if os.path.exists(file) and not os.path.isdir(file):
            say(f"{file} is a file here, and is read as a log; for the job, write --job {file}.")
        else:
            job = file
    if job is not None or (file is None and not stdin.has_log()):
        output.line(_of_job(None if job is None else parse_id(job), as_json))
    else:
        output.line(_of_log(file, as_json))


def _of_log(file: str | None, as_json: bool) -> str:
    from elbowroom._base.secrets import Secrets
    from elbowroom._diagnose.display import WIDTH, render
    from elbowroom._diagnose.explain import explain_file
    from elbowroom._diagnose.log.streams import Unreadable

    secrets = Secrets.of(os.environ)
    name = "stdin" if file in (None, "-") else shown(file)
    try:
        if file is not None and file != "-":
            with open(file, "rb") as log:
                diagnosis = explain_file(log, secrets)
        elif sys.stdin is not None and isinstance(sys.stdin.buffer, io.BufferedIOBase):
            diagnosis = explain_file(sys.stdin.buffer, secrets)
        else:
            raise UserError(f"there is no log to explain; {_NO_LOG}")
    except OSError as error:
        fix = "name a log file, or - for stdin"
        raise UserError(f"cannot read {name}: {error.strerror}; {fix}") from None
    except Unreadable as error:
        raise UserError(f"cannot read {name}: {error}") from None
    return (
        json.dumps(asdict(diagnosis), indent=2)
        if as_json
        else render(diagnosis, output.width(_NARROWEST, WIDTH))
    )


def _of_job(number: int | None, as_json: bool) -> str:
    if sys.platform != "linux":
        raise UserError(f"there is no log to explain, and jobs run on Linux only; {_NO_LOG}")
    from elbowroom._cli import options
    from elbowroom._diagnose.display import WIDTH
    from elbowroom._diagnose.job import explain_job
    from elbowroom._diagnose.job.display import whole
    from elbowroom._protocol.client import Client

    client = Client(*options.load({}))
    record = explain_job.last_failed(client) if number is None else explain_job.named(client, number)
    if record is None:
        raise UserError(f"no job has failed, and there is no log to explain; {_NO_LOG}")
    diagnosis = explain_job.diagnose(client, record)
    if not as_json:
        return whole(explain_job.heading(record), diagnosis, output.width(_NARROWEST, WIDTH))
    evidence = [{"line": each.line or None, "text": each.text} for each in diagnosis.evidence]
    return json.dumps(asdict(diagnosis) | {"evidence": evidence}, indent=2)
