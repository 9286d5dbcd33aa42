"""Gives a batch's job a supervisor in a session of its own, with a log for its output."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence

from elbowroom._base.errors import REFUSED, UserError
from elbowroom._base.messages import say
from elbowroom._config.options import Options
from elbowroom._jobs import program
from elbowroom._jobs.outcome import unstarted
from elbowroom._jobs.signals import Inbox
from elbowroom._jobs.supervisor import Supervisor
from elbowroom._platform.paths import Places
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import Result


def open_log(places: Places, job: int) -> int:
    path = places.log(job)
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)  # people clear old logs away
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        raise UserError(f"cannot write the log {path}: {error.strerror}; make room there") from None


def write_to(log: int) -> None:
    null = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((null, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.close(null)
    os.close(log)
    sys.stdout = sys.stderr = open(2, "w", errors="replace", closefd=False)  # noqa: SIM115 - not the display's


def fork_supervisor(
    client: Client,
    inbox: Inbox,
    job: int,
    title: str,
    argv: Sequence[str],
    environ: Mapping[str, str],
    options: Options,
    on_success: Callable[[], None],
) -> int:
    """Returns its pid. Its exit status is the job's."""
    path = program.locate(argv[0], environ)
    log, pid = open_log(client.places, job), -1
    try:
        if pid := inbox.fork():
            return pid
    except OSError as error:
        raise UserError(
            f"cannot start a process: {error.strerror}; see `ulimit -u`, and free memory"
        ) from None
    finally:
        if pid:
            os.close(log)

    status = REFUSED
    try:
        os.setsid()
        write_to(log)
        client.close()
        own = Client(client.settings, client.environ)
        own.claims = lambda: requests.Claim(jobs=[job])
        supervisor = Supervisor(own, inbox, job, title, attached=False)
        if own.join():
            try:
                status = supervisor.run(path, argv, environ, options, lambda: or_say_why(on_success))
            except UserError as refusal:
                say(str(refusal))
                supervisor.report(unstarted("failed", REFUSED, str(refusal)))
    except BaseException:
        with contextlib.suppress(OSError):
            traceback.print_exc()
    finally:
        os._exit(status)


def or_say_why(action: Callable[[], None]) -> None:
    try:
        action()
    except UserError as refusal:
        say(str(refusal))


def reap(pid: int) -> int | None:
    found, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if found else None


def verdict_from(status: int) -> Result:
    """From a supervisor's own exit status, when no governor has told us more."""
    if status < 0:
        return {"state": "lost", "exit_code": None, "reason": "its supervisor was killed"}
    return {"state": "failed" if status else "finished", "exit_code": status, "reason": None}
