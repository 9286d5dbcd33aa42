"""Handles the two requests that end the governor."""

from __future__ import annotations

import signal
import time

from elbowroom._base.errors import UserError
from elbowroom._base.messages import some
from elbowroom._governor.connection import Connection
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._platform import processes
from elbowroom._protocol import notifications, requests, schema


def hand_over(jobs: Jobs, client: Connection, request: requests.Handover) -> schema.Leaving:
    """Exit for a later release, which takes over the detached queue, unless a process still needs us."""
    jobs.is_handing_over = not any(live.record.owner for live in jobs.supervised.values())
    if jobs.is_handing_over:
        jobs.launcher.set_watchdog(is_needed=False)
    return {"leaving": jobs.is_handing_over}


def shut_down(jobs: Jobs, client: Connection, request: requests.Shutdown) -> schema.Stopping:
    supervised = jobs.supervised
    if supervised and not request.force:
        names = [f"{live.record.kind} {number}" for number, live in supervised.items()]
        services = [
            name for name, live in zip(names, supervised.values(), strict=True) if live.record.spec.service
        ]
        advice = f"a service never ends by itself, so cancel {some(services)}" if services else "wait"
        raise UserError(
            f"the governor is still needed by {some(names)}; {advice}, or cancel all with --force"
        )
    jobs.closing_since = time.monotonic()
    count = sum(live.record.kind == "job" for live in supervised.values())
    for connected in {live.owner_client for live in supervised.values() if live.owner_client}:
        connected.notify(notifications.Closing())
    jobs.launcher.set_watchdog(is_needed=False)
    for owner in {live.record.owner for live in supervised.values()}:
        processes.send_signal(owner, signal.SIGCONT)  # one that is stopped could not end its job
    with jobs.store.grouped(durable=True):
        for number, live in reversed(supervised.items()):
            if live.record.kind == "job" and live.record.started_at is None:
                jobs.end(number, "cancelled", None, notifications.SHUT_DOWN)
    return {"cancelled": count}
