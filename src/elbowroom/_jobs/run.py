"""Runs one attached job: queues it, and then becomes its supervisor."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Mapping, Sequence

from elbowroom._base.errors import REFUSED, UserError
from elbowroom._base.messages import gpu_names, say
from elbowroom._config.settings import Settings
from elbowroom._jobs import environment, program, signals, submission
from elbowroom._jobs.outcome import unstarted
from elbowroom._jobs.signals import SignalQueue
from elbowroom._jobs.supervisor import Supervisor
from elbowroom._model.reasons import Code, Reason, job_title
from elbowroom._protocol import requests
from elbowroom._protocol.client import BRIEF_SECONDS, Client
from elbowroom._protocol.notifications import Closing, Notice, Over, Start, Unreachable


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
    description = submission.describe(argv, settings.options, environ, submission.redirected_streams())
    path = program.locate(argv[0], environ)
    jobs: list[int] = []
    client.claims = lambda: requests.Claim(jobs=jobs)
    reply = submission.submit(client, [description])
    for refused in reply["refusals"]:
        raise UserError(refused["text"] + settings.origins_of(refused["options"]))
    jobs += reply["jobs"]
    for notice in (*reply["notices"], *submission.notes(argv)):
        say(notice)
    title = str(job_title(jobs[0], description["spec"]["label"], description["spec"]["name"]))
    machine, simulated = reply["machine"], settings.simulated_gpus

    gpus, has_waited = _await_start(client, title)
    if has_waited or (gpus and (machine["gpus"] > 1 or simulated)):
        say(f"{title} starts on {gpu_names(list(gpus.values()), simulated=bool(simulated))}.")
    signal_queue.take()
    supervisor = Supervisor(client, signal_queue, jobs[0], title, attached=True)
    try:
        job_environ = environment.for_job(client, environ, jobs[0], list(gpus), machine)
        status = supervisor.run(path, argv, job_environ, settings.options)
    except UserError as error:
        supervisor.report(unstarted("failed", error.status, str(error)))
        raise
    if supervisor.died_of_interrupt:
        signals.pass_on_interrupt()
    return status


def _await_start(client: Client, title: str) -> tuple[dict[str, int], bool]:
    """Return the job's GPUs, and whether the user was told that it waits."""
    has_waited = has_warned = False
    while True:
        client.wait(None)
        news = client.news()
        for position, message in enumerate(news):
            match message:
                case Start(gpus=gpus):
                    client.put_back(
                        [*(each for each in news if isinstance(each, Closing)), *news[position + 1 :]]
                    )
                    return gpus, has_waited
                case Notice(reason=reason):
                    has_waited = True
                    say(str(reason))
                case Unreachable(text=text) if not has_warned:
                    has_warned = True
                    say(f"{title} stays queued, but has no governor: {text}")
                case Over(result=result):
                    prefix = "" if result["state"] == "failed" else f"{title} will not start: "
                    raise UserError(f"{prefix}{result['reason']}", REFUSED)
        if client.closing and not client.socket:
            raise UserError(f"{title} will not start: the governor was shut down")
