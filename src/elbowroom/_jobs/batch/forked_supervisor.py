"""Gives a batch's job a supervisor in a session of its own, with a log for its output."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Mapping

from elbowroom._base.errors import REFUSED, UserError
from elbowroom._base.messages import say
from elbowroom._config.options import Options
from elbowroom._config.shell import background
from elbowroom._jobs import program, submission
from elbowroom._jobs.mps import session
from elbowroom._jobs.outcome import unstarted
from elbowroom._jobs.signals import SignalQueue
from elbowroom._jobs.supervisor import Supervisor
from elbowroom._model.reasons import Code, Reason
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
    signal_queue: SignalQueue,
    job: int,
    title: str,
    line: str,
    environ: Mapping[str, str],
    options: Options,
    on_success: Callable[[], None],
    mps_plan: session.Plan | None = None,
) -> int:
    """Start a supervisor for a line, and return its pid. Its exit status is the job's."""
    argv = submission.argv_of(background.awaited(line))
    path = program.locate(argv[0], environ)
    log, pid = open_log(client.places, job), -1
    try:
        if pid := signal_queue.fork():
            return pid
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
        mps = session.Session(own, job, title, mps_plan) if mps_plan else None
        supervisor = Supervisor(own, signal_queue, job, title, attached=False, mps=mps)
        if own.join():
            try:
                status = supervisor.run(path, argv, environ, options, on_success)
            except UserError as error:
                say(str(error))
                supervisor.report(unstarted("failed", REFUSED, str(error)))
    except BaseException:
        with contextlib.suppress(OSError):
            traceback.print_exc()
    finally:
        os._exit(status)


def reap(pid: int) -> int | None:
    found, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if found else None


def result_from(status: int) -> Result:
    """Return a job's result from its supervisor's exit status, for when no governor has reported it."""
    if status < 0:
        return {"state": "lost", "exit_code": None, "reason": Reason(Code.OWNER_KILLED, owner="supervisor")}
    return {"state": "failed" if status else "finished", "exit_code": status, "reason": None}
