"""Waits for jobs and batches to end, through any number of governors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from elbowroom._protocol.client import Client
from elbowroom._protocol.wire import Message


def outcomes(client: Client, numbers: Sequence[int], *, cancelling: bool = False) -> Iterator[Message]:
    """Each as it ends. With no numbers, the latest job, or its batch."""
    while True:
        watched = client.ask("watch", ids=numbers, may_be_inside=cancelling)["watched"]
        yield from (each for each in watched if each["is_over"])
        if not (numbers := [each["id"] for each in watched if not each["is_over"]]):
            return
        line = client.socket
        while client.socket is line and not any(each["kind"] == "over" for each in client.news()):
            if client.socket is line:
                client.wait(None)
        if cancelling and client.socket is not line:  # the order may have died with its governor
            client.ask("cancel", ids=numbers)
