from __future__ import annotations

import click

from elbowroom._base.errors import UserError
from elbowroom._base.messages import say
from elbowroom._cli import completion, parking
from elbowroom._protocol import requests


@click.command("unpark", epilog="\b\nExample:\n  elbowroom unpark 12")
@completion.id_argument("job", "ID", completion.LIVE)
def command(job: int) -> None:
    """Bring a parked job back to its GPU, now or as soon as there is room."""
    was_away, now = parking.move(requests.Park(job=job, unpark=True))
    if now["stranded"]:
        raise UserError(
            f"{now['title']} could not be brought back, and its GPU data is lost; it has to be run again"
        )
    if now["parked"]:
        say(f"{now['title']} comes back as soon as it can ({now['reason']}).")
    else:
        say(f"{now['title']} is {'back on its GPU' if was_away else 'not parked'}.")
