"""Writing to stdout, which may be closed, full, or a pipe that nobody reads."""

from __future__ import annotations

import contextlib
import shutil
import signal
import sys
from collections.abc import Iterator
from typing import BinaryIO

import click

from elbowroom._base.errors import UserError


@contextlib.contextmanager
def stdout() -> Iterator[BinaryIO]:
    try:
        with open(1, "wb", closefd=False) as out:
            yield out
    except BrokenPipeError:
        raise click.exceptions.Exit(128 + signal.SIGPIPE) from None
    except OSError as error:
        raise UserError(f"cannot write to stdout: {error.strerror}") from None


def width(least: int, most: int) -> int:
    return max(min(shutil.get_terminal_size((most, 0)).columns, most), least)


def line(text: object) -> int:
    with stdout() as out:
        out.write(f"{text}\n".encode(sys.stdout.encoding if sys.stdout else "utf-8", "backslashreplace"))
    return 0
