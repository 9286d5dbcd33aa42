"""Handles the two requests that end the governor."""

from __future__ import annotations

import signal
import time

from elbowroom._base.errors import UserError
from elbowroom._governor.connection import Peer
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._model import released_reasons
from elbowroom._platform import processes
from elbowroom._protocol import notifications, requests, schema


def hand_over(jobs: Jobs, peer: Peer, request: requests.Handover) -> schema.Leaving:
    """Exit for a later release, which takes over the detached queue, unless a process still needs us."""
    jobs.is_handing_over = not any(live.record.holder for live in jobs.kept.values())
    if jobs.is_handing_over:
        jobs.launcher.post_watchdog(is_needed=False)
    return {"leaving": jobs.is_handing_over}


def shut_down(jobs: Jobs, peer: Peer, request: requests.Shutdown) -> schema.Stopping:
    kept = jobs.kept
    if kept and not request.force:
        names = [f"{live.record.kind} {number}" for number, live in kept.items()]
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        raise UserError(f"the governor is still needed by {listed}; wait, or cancel with --force")
    jobs.closing_since = time.monotonic()
    count = sum(live.record.kind == "job" for live in kept.values())
    for connected in {live.holder for live in kept.values() if live.holder}:
        connected.notify(notifications.Closing())
    jobs.launcher.post_watchdog(is_needed=False)
    for holder in {live.record.holder for live in kept.values()}:
        processes.send_signal(holder, signal.SIGCONT)  # one that is stopped could not end its job
    with jobs.store.together(for_good=True):
        for number, live in reversed(kept.items()):
            if live.record.kind == "job" and live.record.started_at is None:
                jobs.end(number, "cancelled", None, released_reasons.parse(notifications.SHUT_DOWN))
    return {"cancelled": count}
