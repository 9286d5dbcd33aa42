"""Waits between the two runs of a `--restartable` job, when its supervisor has no process."""

from __future__ import annotations

from elbowroom._base.errors import REFUSED, UserError
from elbowroom._base.messages import say
from elbowroom._jobs import signals
from elbowroom._jobs.outcome import TERMINATED, ForcedEnd, cancelled_by
from elbowroom._jobs.signals import SignalQueue
from elbowroom._model.reasons import from_text
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.notifications import SHUT_DOWN, Closing, Notice, Over, Start, StateChanged


def interrupted(number: int) -> ForcedEnd:
    """Return the end of a job that a signal cancelled, with that signal's status and not the job's."""
    return ForcedEnd("cancelled", cancelled_by(number), 128 + number)


def await_second_turn(
    client: Client, signal_queue: SignalQueue, job: int, *, attached: bool
) -> ForcedEnd | None:
    """Queue the job again. Return None once it may start, or else why it never will."""
    try:
        client.ask(requests.Requeue(job=job))
    except UserError as error:
        return ForcedEnd("cancelled", from_text(f"it could not be queued again: {error}"), REFUSED)
    is_queued = False  # a "start" from before that is a new governor's greeting
    while True:
        client.wait(None, signal_queue.descriptor)
        for number in signal_queue.take():
            if number in signals.ENDINGS - signal_queue.ignored:
                return interrupted(number)
            if attached and number in signals.STOPS:
                signals.stop_like(number)
        news = client.news()
        for position, message in enumerate(news):
            match message:
                case StateChanged(state="queued"):
                    is_queued = True
                case Notice(reason=reason):
                    say(str(reason))
                case Over(result=result):
                    return ForcedEnd(
                        "cancelled", result["reason"] or SHUT_DOWN, result["exit_code"] or TERMINATED
                    )
                case Closing():
                    return ForcedEnd("cancelled", SHUT_DOWN, TERMINATED)
                case Start() if is_queued:
                    client.put_back(news[position + 1 :])
                    return None
