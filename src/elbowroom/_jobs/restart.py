"""Between the two runs of a `--restartable` job, when its supervisor has no process to keep."""

from __future__ import annotations

from elbowroom._base.errors import REFUSED, UserError
from elbowroom._base.messages import say
from elbowroom._jobs import signals
from elbowroom._jobs.outcome import TERMINATED, Verdict, cancelled_by
from elbowroom._jobs.signals import Inbox
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.notifications import SHUT_DOWN, Closing, Notice, Over, Start, StateChanged


def interrupted(number: int) -> Verdict:
    """The status is not that of the first run, which we killed ourselves."""
    return Verdict("cancelled", cancelled_by(number), 128 + number)


def await_second_turn(client: Client, inbox: Inbox, job: int, *, attached: bool) -> Verdict | None:
    """Queue the job again. Returns None once it may start, or else why it never will."""
    try:
        client.ask(requests.Requeue(job=job))
    except UserError as refusal:
        return Verdict("cancelled", f"it could not be queued again: {refusal}", REFUSED)
    is_queued = False  # a "start" from before that is a new governor's greeting
    while True:
        client.wait(None, inbox.descriptor)
        for number in inbox.take():
            if number in signals.ENDINGS - inbox.ignored:
                return interrupted(number)
            if attached and number in signals.STOPS:
                signals.stop_like(number)
        news = client.news()
        for position, message in enumerate(news):
            match message:
                case StateChanged(state="queued"):
                    is_queued = True
                case Notice(text=text):
                    say(text)
                case Over(result=result):
                    return Verdict(
                        "cancelled", result["reason"] or SHUT_DOWN, result["exit_code"] or TERMINATED
                    )
                case Closing():
                    return Verdict("cancelled", SHUT_DOWN, TERMINATED)
                case Start() if is_queued:
                    client.put_back(news[position + 1 :])
                    return None
