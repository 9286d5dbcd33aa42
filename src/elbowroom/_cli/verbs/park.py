from __future__ import annotations

import click

from elbowroom._base.errors import UserError
from elbowroom._base.messages import say
from elbowroom._base.sizes import size
from elbowroom._cli import completion, parking
from elbowroom._protocol import requests


@click.command("park", epilog="\b\nExample:\n  elbowroom park 12")
@completion.id_argument("job", "ID", completion.LIVE)
def command(job: int) -> None:
    """Pause a job, and move its GPU memory to host RAM until `unpark`."""
    _, now = parking.move(requests.Park(job=job))
    if now["unparkable"] or not now["parked"]:
        why = now["unparkable"] or now["reason"] or "it was brought back meanwhile"
        raise UserError(f"{now['title']} cannot be parked: {why}")
    memory, back = now["memory"], f"`elbowroom unpark {job}`"
    moved_bytes = memory["swapped_bytes"] + memory["overflow_bytes"]
    if not (moved_bytes or memory["gpu_bytes"]):
        say(f"{now['title']} is parked: it runs on until it uses a GPU, and then waits for {back}.")
        return
    moved = f"{size(moved_bytes)} is in host RAM" if moved_bytes else "nothing could move to host RAM"
    stays = f"{size(memory['gpu_bytes'])} stays on the GPU (contexts, and memory that cannot move)"
    say(f"{now['title']} is parked: {moved}, and {stays}. {back} brings it back.")
