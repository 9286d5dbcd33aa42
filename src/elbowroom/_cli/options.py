"""The options that `run` and `batch` share. `_input` parses their values, as it does a settings file's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from elbowroom._base.errors import UserError
from elbowroom._base.messages import say
from elbowroom._cli import completion
from elbowroom._config import settings
from elbowroom._jobs.environment import inherited

_OPTIONS = (
    ("--vram", "SIZE", "GPU memory to find room for, per GPU: 20G, 512M or 50%. A hint, never a cap."),
    ("--ram", "SIZE", "Host memory to find room for. A hint, never a cap."),
    ("--num-gpus", "N", "How many GPUs (default 1). Several are given to the job alone."),
    ("--devices", "0,2", "The GPUs to choose from, numbered as in nvidia-smi."),
    ("--alone", None, "No other job of yours on its GPUs."),
    ("--share", None, "It may join a GPU that another user is on."),
    ("--service", None, "It never ends, so nobody waits for its memory."),
    ("--label", "TEXT", "A name for messages and `status`."),
    ("--priority", "N", "Higher goes first in the queue (default 0)."),
    ("--after", "ID", "Start when that job or batch has succeeded, and be cancelled if it does not."),
    ("--timeout", "TIME", "End it after this much running time: 90s, 10m or 2h."),
    ("--max-wait", "TIME", "Give up after being queued or blocked for this long at a stretch."),
    ("--idle-after", "TIME", "Time without GPU work before it may be parked for another job (5m, or never)."),
    ("--restartable", None, "It may be run again from the start, to break a deadlock that parking cannot."),
    ("--allow-duplicate", None, "Start although the same command is queued or running."),
    ("--debug", None, "Make launches synchronous, so that an error is raised at its true line. Slow."),
    ("--sanitize", None, "Run it under compute-sanitizer, and sum up what that finds. Very slow."),
)


_PECULIARITIES: dict[str, dict[str, Any]] = {
    "--after": {
        "multiple": True,
        "callback": lambda _context, _parameter, values: ",".join(values) if values else None,
        "shell_complete": completion.ids(completion.LIVE),
    }
}


def job_options() -> list[click.Parameter]:
    return [
        click.Option([flag], metavar=metavar, help=text, **_PECULIARITIES.get(flag, {}))
        if metavar
        else click.Option([flag], is_flag=True, help=text)
        for flag, metavar, text in _OPTIONS
    ]


def detach(what: str) -> click.Option:
    return click.Option(
        ["--detach"], is_flag=True, help=f"Print the {what}'s id and return. It outlives the terminal."
    )


def load(flags: Mapping[str, str | bool | None]) -> tuple[settings.Settings, dict[str, str]]:
    """The settings, and the environment that they were read from."""
    # Click takes the next word whatever it is, and a label is the one value that could be anything.
    if flags.get("label") in ("--", *(flag for flag, _, _ in _OPTIONS)):
        raise UserError(f"--label has no text before {flags['label']}; give it one")
    environ = inherited()
    for variable in settings.strangers(environ):
        say(f"{variable} is not a setting, and is ignored.")
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    return settings.load(given, environ), environ
