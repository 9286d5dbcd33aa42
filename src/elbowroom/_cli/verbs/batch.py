from __future__ import annotations

import click

from elbowroom._base.errors import UserError
from elbowroom._cli import completion, options, output
from elbowroom._jobs.batch.local import LocalBackend
from elbowroom._jobs.batch.runner import Batch
from elbowroom._jobs.batch.source import JobSource
from elbowroom._jobs.detach import batch as detached_batch
from elbowroom._protocol.client import Client


@click.command(
    "batch",
    params=[options.detach("batch"), *options.job_options()],
    epilog="""\b
Examples:
  elbowroom batch jobs.txt
  elbowroom batch --detach --timeout 2h jobs.txt
  for lr in 0.1 0.01; do echo python train.py --lr $lr; done | elbowroom batch -""",
)
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Run at most this many at once.")
@click.option(
    "--max-gpus", type=click.IntRange(min=1), metavar="N", help="Use at most this many GPUs at once."
)
@click.option(
    "--halt-after", type=click.IntRange(min=1), metavar="N", help="Start no more jobs once N have failed."
)
@click.option("--resume", is_flag=True, help="Skip lines that have finished here, and are up to date.")
@click.option(
    "--ray", metavar="ADDRESS", help="Spread the jobs over a Ray cluster: HOST:PORT, auto or local."
)
@click.argument("file", metavar="FILE|-", shell_complete=completion.files)
def command(
    file: str,
    jobs: int | None,
    max_gpus: int | None,
    halt_after: int | None,
    resume: bool,
    detach: bool,
    ray: str | None,
    **flags: str | bool | None,
) -> int:
    """Run each line of a file as a job, as many at once as fit.

    Each line is a bash command, and has a log of its own. With -, lines are taken from stdin as they
    arrive. The exit status is 0 if every job's was, and otherwise 1.
    """
    if detach and ray is not None:
        raise UserError(
            "--detach does not work with --ray, where this command deals out the jobs; use nohup or tmux"
        )
    settings, environ = options.load(flags)
    limits = {"batch_jobs": jobs, "batch_gpus": max_gpus, "halt_after": halt_after}
    source = JobSource(file, settings, environ, limits)
    if detach:
        number = detached_batch(source, settings, environ, resume=resume)
        return 0 if number is None else output.line(number)
    client = Client(settings, environ)
    if ray is None:
        return Batch(source, LocalBackend(client, source, resume=resume)).run()
    from elbowroom._ray.backend import RayBackend

    return Batch(source, RayBackend(ray, client, source, resume=resume)).run()
