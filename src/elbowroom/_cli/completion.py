"""What a shell offers at the Tab key, beyond the verbs and options that Click knows."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, get_args

import click

from elbowroom._base.errors import UserError
from elbowroom._base.messages import printable
from elbowroom._config.options import parse_id
from elbowroom._model.states import EndState, LiveState

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from elbowroom._protocol.schema import JobRecord

    Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]

LIVE, ENDED = get_args(LiveState), get_args(EndState)
_MOST_NAMED = 5


def _item(value: str, **more: str) -> CompletionItem:
    from click.shell_completion import CompletionItem

    return CompletionItem(value, **more)


def _latest_jobs(states: Collection[str]) -> list[JobRecord]:
    """Return the latest jobs in those states. This starts no governor, and does not wait long for one."""
    from elbowroom._config import settings
    from elbowroom._protocol import requests, wire
    from elbowroom._protocol.client import Client

    with contextlib.suppress(UserError):
        client = Client(settings.load({}, os.environ), os.environ)
        client.closing = True
        jobs = client.ask(requests.ListJobs(most=wire.PAGE, quietly=True), timeout=2)
        return [job for job in jobs if job["state"] in states]
    return []


def ids(states: Collection[str]) -> Completer:
    def offer(_context: click.Context, _parameter: click.Parameter, begun: str) -> list[CompletionItem]:
        return [
            _item(str(job["id"]), help=printable(f"{job['state']}: {job['label'] or job['name']}"))
            for job in _latest_jobs(states)
            if str(job["id"]).startswith(begun)
        ]

    return offer


def _parse_id(word: str, states: Collection[str]) -> int:
    """Parse an id. If the word is what jobs are called, the error has their ids."""
    try:
        return parse_id(word)
    except UserError as error:
        named = [str(job["id"]) for job in _latest_jobs(states) if word in (job["label"], job["name"])]
        if not named:
            raise
        raise UserError(f"{error}. Did you mean {' or '.join(named[-_MOST_NAMED:])}?") from None


def id_argument(
    name: str, metavar: str, states: Collection[str] = LIVE + ENDED, **how: Any
) -> Callable[[Any], Any]:
    """Return an argument that takes ids, and offers those of the jobs in `states`."""
    return click.argument(
        name,
        metavar=metavar,
        type=lambda word: _parse_id(str(word), states),
        shell_complete=ids(states),
        **how,
    )


def files(_context: click.Context, _parameter: click.Parameter, begun: str) -> list[CompletionItem]:
    return [_item(begun, type="file")]


def command(context: click.Context, parameter: click.Parameter, begun: str) -> list[CompletionItem]:
    """Offer programs for the first word, and files for the rest."""
    if context.params.get(parameter.name or "") or "/" in begun:
        return files(context, parameter, begun)
    names: set[str] = set()
    for folder in os.get_exec_path():
        with contextlib.suppress(OSError):
            names.update(name for name in os.listdir(folder) if name.startswith(begun))
    return list(map(_item, sorted(names)))
