"""What a detached job inherits from its submitter, in a file that only the owner can read."""

from __future__ import annotations

import contextlib
import json
import os
import resource
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from elbowroom._base.errors import Unanswered, UserError
from elbowroom._platform import native
from elbowroom._platform.paths import Places

_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK")


class Ticket(NamedTuple):
    environ: dict[str, str]
    umask: int
    nice: int
    cores: list[int]
    limits: dict[str, list[int]]

    def assume(self) -> None:
        """Apply it to this process, as far as the governor's own hard limits and niceness allow."""
        os.umask(self.umask)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.nice)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, self.cores)
        for name, wanted in self.limits.items():
            kind = getattr(resource, f"RLIMIT_{name}")
            most = resource.getrlimit(kind)[1]
            soft, hard = (each if most < 0 or 0 <= each <= most else most for each in wanted)
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(kind, (soft, hard))


def of_this_process(environ: Mapping[str, str]) -> Ticket:
    os.umask(umask := os.umask(0o077))
    return Ticket(
        native.without_shim(environ),
        umask,
        os.getpriority(os.PRIO_PROCESS, 0),
        sorted(os.sched_getaffinity(0)),
        {name: list(resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))) for name in _LIMITS},
    )


def read(places: Places, token: str) -> Ticket:
    path = places.ticket(token)
    try:
        with open(path) as file:
            stored = json.load(file)
        return Ticket(**{name: stored[name] for name in Ticket._fields})
    except (OSError, ValueError, KeyError, TypeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise UserError(f"cannot read its stored environment, {path}: {why}; submit it anew") from None


@contextlib.contextmanager
def issued(places: Places, ticket: Ticket) -> Iterator[str]:
    """Store a ticket and yield its token, by which a governor also recognises a repeated submission."""
    places.create()
    path = places.ticket(token := os.urandom(12).hex())
    try:
        _write(path, ticket)
        yield token
    except UserError as error:
        if not isinstance(error, Unanswered):
            with contextlib.suppress(OSError):
                os.unlink(path)
        raise


def _write(path: str, ticket: Ticket) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(ticket._asdict(), file)
            file.flush()
            os.fsync(file.fileno())
        os.fsync(folder := os.open(os.path.dirname(path), os.O_RDONLY))
        os.close(folder)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}; make room there, or set another ELBOWROOM_HOME"
        ) from None
