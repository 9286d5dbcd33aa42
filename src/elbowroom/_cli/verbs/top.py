from __future__ import annotations

import os

import click

from elbowroom._base.errors import UserError
from elbowroom._cli import options
from elbowroom._protocol.client import Client


@click.command("top", epilog="\b\nExamples:\n  elbowroom top\n  ssh -t gpu-box elbowroom top")
def command() -> int:
    """Watch the GPUs and the jobs, live.

    \b
    Choose a job with the arrow keys, and then press
      l  to read its log       p  to park or unpark it
      e  to explain its state  c  to cancel it
    t switches between light and dark, and q leaves.
    """
    if not all(map(os.isatty, (0, 1, 2))) or os.environ.get("TERM") == "dumb":
        raise UserError("`top` needs a terminal; use `elbowroom status`, or `ssh -t` from another machine")
    from elbowroom._ui.top.app import Top
    from elbowroom._ui.top.feed import Feed

    feed = Feed(Client(*options.load({})))
    top = Top(feed, feed.overview())
    top.run()
    return top.return_code or 0
