"""The ids that the queue's verbs take."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import click

from elbowroom._cli import completion
from elbowroom._config.options import parse_id

LIVE, ENDED = completion.LIVE, completion.ENDED


def argument(
    name: str, metavar: str, states: Collection[str] = LIVE + ENDED, **how: Any
) -> Callable[[Any], Any]:
    return click.argument(
        name,
        metavar=metavar,
        type=lambda word: parse_id(str(word)),
        shell_complete=completion.ids(states),
        **how,
    )
