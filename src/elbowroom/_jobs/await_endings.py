"""Waits for jobs and batches to end, through any number of governors."""

from __future__ import annotations

from collections.abc import Iterator

from elbowroom._base.messages import tally
from elbowroom._model.reasons import Code
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.notifications import Over
from elbowroom._protocol.schema import Watched


def outcomes(client: Client, numbers: list[int], *, cancelling: bool = False) -> Iterator[Watched]:
    """Yield each outcome as it comes. With no numbers, watch the latest job, or its batch."""
    while True:
        watched = client.ask(requests.Watch(ids=numbers, may_be_inside=cancelling))
        yield from (each for each in watched if each["is_over"])
        if not (numbers := [each["id"] for each in watched if not each["is_over"]]):
            return
        line = client.socket
        while client.socket is line and not any(isinstance(each, Over) for each in client.news()):
            if client.socket is line:
                client.wait(None)
        if cancelling and client.socket is not line:  # the order may have died with its governor
            client.ask(requests.Cancel(ids=numbers))


def ending(outcome: Watched) -> str:
    """Return the sentence that says how a job or a batch ended."""
    title, state, reason, code = outcome["title"], outcome["state"], outcome["reason"], outcome["exit_code"]
    verb = f"was {state}" if state in ("cancelled", "lost") else state
    if outcome["tally"] is not None:
        why = f", as {reason}" if state == "lost" else ""
        return f"{title} {verb}{why}: {tally(outcome)}."
    if reason and reason.code is Code.CANCELLED_BY:
        return f"{title} was {reason}."
    if reason and reason.code in (Code.CANNOT_START, Code.QUEUE_TIMED_OUT):  # these name the job themselves
        return f"{reason}."
    return f"{title} {verb}" + (f": {reason}." if reason else f" with exit status {code}." if code else ".")
