"""A job's record as it may be shown: without its secrets."""

from __future__ import annotations

import functools
from typing import NamedTuple

from elbowroom._flight import secrets
from elbowroom._model.spec import Spec
from elbowroom._platform.paths import Places


class Shown(NamedTuple):
    command: str
    label: str | None


def shown(places: Places, spec: Spec) -> Shown:
    """Return the command and the label with their secrets hidden. A job's submitter has usually done that."""
    if spec.shown_command is None:
        return _hidden_here(places, spec.command, spec.label, spec.ticket)
    return Shown(spec.shown_command or spec.command, spec.label)


@functools.lru_cache(maxsize=1024)  # `top` asks once a second
def _hidden_here(places: Places, command: str, label: str | None, ticket: str | None) -> Shown:
    known = secrets.of_submission(places, command, ticket)
    return Shown(known.hide(command), label and known.hide(label))
