from __future__ import annotations

import click

from elbowroom._base.errors import UserError
from elbowroom._cli import completion, options
from elbowroom._jobs.run import run


@click.command(
    "run",
    params=[options.detach("job"), *options.job_options()],
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  elbowroom run -- python train.py --lr 0.1
  id=$(elbowroom run --detach -- python train.py)
  elbowroom run --detach --after "$id" -- python evaluate.py""",
)
@click.argument(
    "argv",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="-- COMMAND [ARGUMENT]...",
    shell_complete=completion.command,
)
def command(argv: tuple[str, ...], detach: bool, **flags: str | bool | None) -> int:
    """Run a program when a GPU has room for it.

    If the GPU fills up later, its allocations wait instead of failing. The exit status is the program's
    own, or 124 after --timeout, or 125 if Elbowroom refused it.
    """
    if not argv:
        raise UserError("there is no command to run; write it last, as in `elbowroom run -- python train.py`")
    if detach:
        from elbowroom._cli import output, stdin
        from elbowroom._jobs.detach import run as submit

        stdin.refuse_input_to_detached(argv)
        return output.line(submit(argv, *options.load(flags)))
    return run(argv, *options.load(flags))
