"""Runs one attached job: queues it, and then becomes its supervisor."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Mapping, Sequence

from elbowroom._base.errors import UserError
from elbowroom._base.messages import gpu_names, say
from elbowroom._config.settings import Settings
from elbowroom._jobs import environment, program, signals, submission
from elbowroom._jobs.outcome import unstarted
from elbowroom._jobs.signals import SignalQueue
from elbowroom._jobs.supervisor import Supervisor
from elbowroom._model.reasons import Code, Reason, job_title
from elbowroom._protocol import requests
from elbowroom._protocol.client import BRIEF_SECONDS, Client


class _Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _: object) -> None:
    raise _Interrupted(number)


def run(argv: Sequence[str], settings: Settings, environ: Mapping[str, str]) -> int:
    signal_queue, client = SignalQueue(), Client(settings, environ)
    try:
        for number in signals.ENDINGS - signal_queue.ignored:
            signal.signal(number, _interrupt)
        return _run(argv, client, signal_queue)
    except _Interrupted as interrupted:
        _withdraw(client, interrupted.number)
        if interrupted.number == signal.SIGINT:
            signals.pass_on_interrupt()
        return 128 + interrupted.number


def _withdraw(client: Client, number: int) -> None:
    """Cancel the job explicitly. If the governor has just started it, a hangup would make it `lost`."""
    client.closing = True
    with contextlib.suppress(UserError, _Interrupted):
        if client.socket and (claims := client.claims()):
            reason = Reason(Code.CANCELLED_BY, what=signal.Signals(number).name, when="before it began")
            client.ask(requests.Withdraw(jobs=claims.jobs, reason=reason), BRIEF_SECONDS)


def _run(argv: Sequence[str], client: Client, signal_queue: SignalQueue) -> int:
    settings, environ = client.settings, client.environ
    streams, more = submission.redirected_streams(), submission.if_interactive(argv, environ)
    description = submission.describe(argv, settings.options, environ, streams, **more)
    path = program.locate(argv[0], environ)
    reply = submission.submit_own(client, description)
    [job] = reply["jobs"]
    for notice in (*reply["notices"], *submission.notes(argv)):
        say(notice)
    title = str(job_title(job, description["spec"]["label"], description["spec"]["name"]))
    machine, simulated = reply["machine"], settings.simulated_gpus

    told: list[str] = []

    def tell(text: str) -> None:
        if told[-1:] != [text]:
            told.append(text)
            say(text)

    while (gpus := submission.poll_start(client, title, tell)) is None:
        client.wait(None)
    if told or (gpus and (len(machine["gpus"]) > 1 or simulated)):
        say(f"{title} starts on {gpu_names(list(gpus.values()), simulated=bool(simulated))}.")
    signal_queue.take()
    supervisor = Supervisor(client, signal_queue, job, title, attached=True)
    try:
        job_environ = environment.for_job(
            client, environ, job, list(gpus), machine, command=argv, no_park=settings.options.no_park
        )
        status = supervisor.run(path, argv, job_environ, settings.options)
    except UserError as error:
        supervisor.report(unstarted("failed", error.status, str(error)))
        raise
    if supervisor.died_of_interrupt:
        signals.pass_on_interrupt()
    return status
