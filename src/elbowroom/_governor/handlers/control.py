"""The governor's side of `cancel`, `wait` and `logs`. Each takes a job or a whole batch."""

from __future__ import annotations

import signal
from collections import Counter

from elbowroom._base.errors import UserError
from elbowroom._governor.connection import Peer
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._governor.queue.live import Live, over
from elbowroom._governor.queue.redaction import shown
from elbowroom._governor.queue.store import Record
from elbowroom._platform import processes
from elbowroom._protocol.wire import PAGE, Message

CANCELLED = "cancelled by `elbowroom cancel`"
_NAMED_FAILURES = 8


def find(jobs: Jobs, number: int) -> Record:
    if record := jobs.live[number].record if number in jobs.live else jobs.store.get(number):
        return record
    if 0 < number <= jobs.store.highest_id():
        raise UserError(f"job {number} ended so long ago that its record has been removed")
    raise UserError(f"there is no job {number}; `elbowroom status` lists them")


def title(record: Record) -> str:
    noun = "batch" if record.kind == "batch" else "job"
    return f"{noun} {record.id} ({record.spec.label or record.spec.name})"


def is_under_way(jobs: Jobs, number: int) -> bool:
    """The jobs of a batch whose command was killed go on without it."""
    return number in jobs.live or number in jobs.members


def cancel(jobs: Jobs, numbers: list[int]) -> Message:
    """Those that have begun are ended by their supervisors, which takes a moment."""
    records = [find(jobs, number) for number in numbers]
    for record in records:
        if record.kind == "guest" and record.id in jobs.live:
            pid = processes.pid_of(record.holder)
            raise UserError(f"{title(record)} was not started through Elbowroom; end it with `kill {pid}`")
    chosen = {each for number in numbers for each in (number, *jobs.members.get(number, ()))}
    were_live = [number for number in numbers if is_under_way(jobs, number)]
    with jobs.store.together(for_good=True):
        for number in sorted(chosen, reverse=True):  # dependents first, so that they have this reason too
            if live := jobs.live.get(number):
                cancel_one(jobs, live, CANCELLED)
    return {"were_live": were_live}


def cancel_one(jobs: Jobs, live: Live, reason: str) -> None:
    record = live.record
    if record.kind == "job" and record.started_at is None:
        jobs.end(record.id, "cancelled", None, reason)
    elif record.holder:  # a detached batch has none, and ends with its last job
        live.cancelled = reason
        if live.holder:
            live.holder.send("cancel", job=record.id, reason=reason)
        processes.send_signal(record.holder, signal.SIGCONT)  # one that is stopped could not end its job


def watch(jobs: Jobs, peer: Peer, numbers: list[int], *, may_be_inside: bool) -> Message:
    """The outcomes so far. The peer is sent "over" as each of the others ends."""
    if not numbers:
        numbers = [(latest := _latest(jobs)).spec.batch or latest.id]
    records = [find(jobs, number) for number in numbers]
    for record in records:
        if not may_be_inside and record.id in enclosing(jobs, peer):
            raise UserError(f"this command is a part of {title(record)}, so it would wait for itself")
    for record in records:
        if is_under_way(jobs, record.id):
            jobs.watchers.setdefault(record.id, set()).add(peer)
            peer.watches.add(record.id)
    return {"watched": [_outcome(jobs, record) for record in records]}


def enclosing(jobs: Jobs, peer: Peer) -> set[int]:
    """The jobs that a command runs inside, and their batches."""
    if not (job := jobs.state.running.get(jobs.observer.trees.job_of(peer.pid) or 0)):
        return set()
    family = (job, *jobs.state.ancestors(job.spec))
    return {number for each in family for number in (each.id, each.spec.batch) if number}


def _outcome(jobs: Jobs, record: Record) -> Message:
    is_over = not is_under_way(jobs, record.id)
    states = jobs.store.states(record.id) if is_over and record.kind == "batch" else None
    summary = {"tally": None} if states is None else summarise(states)
    return {"id": record.id, "title": title(record), "is_over": is_over, **summary, **over(record)}


def summarise(states: dict[int, str]) -> Message:
    failures = [number for number, state in states.items() if state in ("failed", "lost")]
    return {"tally": Counter(states.values()), "failures": failures[:_NAMED_FAILURES]}


def _latest(jobs: Jobs) -> Record:
    if record := jobs.store.latest_submitted():
        return record
    raise UserError("there are no jobs yet; start one with `elbowroom run`")


def logs(jobs: Jobs, number: int | None, above: int) -> Message:
    """The jobs with a higher id than `above`, and which of all may still write."""
    record = _latest(jobs) if number is None else find(jobs, number)
    if record.kind != "batch" and not record.has_log:
        raise UserError(
            f"{title(record)} has no log, as its output went to its own terminal; `run --detach` keeps one"
        )
    is_batch = record.kind == "batch"
    new = jobs.store.members(record.id, above, PAGE) if is_batch else [record] * (record.id > above)
    live = jobs.members.get(record.id, set()) if is_batch else {record.id} & jobs.live.keys()
    return {
        "id": record.id,
        "title": title(record),
        "is_batch": is_batch,
        "new": [(each.id, shown(jobs.places, each.spec).command) for each in new],
        "running": [each for each in jobs.state.running if each in live],
        "has_more": len(new) == PAGE,
        "live": list(live),
        "is_over": not is_under_way(jobs, record.id),
        **over(record),
    }
