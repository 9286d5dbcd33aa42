"""Which process owns each job, and what becomes of a job when that process has gone."""

from __future__ import annotations

import contextlib
import json
import os
import signal

import msgspec

from elbowroom._governor.connection import Connection
from elbowroom._governor.queue import programs
from elbowroom._governor.queue.jobs import FORGOTTEN, Jobs
from elbowroom._governor.queue.live_job import LiveJob
from elbowroom._model import released_reasons
from elbowroom._model.reasons import Code, Reason, from_json
from elbowroom._platform import mps, processes, procfs
from elbowroom._platform.native import JOB_VARIABLE
from elbowroom._protocol import notifications
from elbowroom._protocol.schema import ExitReport


def claim(jobs: Jobs, client: Connection, numbers: list[int], *, as_supervisor: bool) -> None:
    """Connect a command to the jobs that it owns, and send it each one's state."""
    for number in numbers:
        if live := jobs.live.get(number):
            _reconnect(jobs, live, client, as_supervisor=as_supervisor)
            continue
        client.notify(notifications.Over(job=number, result=jobs.result(number)))
        jobs.store.skip_ids([number])  # in case it is from a store that has been lost
    known = set(numbers)
    for number, live in list((jobs.active if as_supervisor else jobs.live).items()):
        if live.record.owner != client.identity or number in known:
            continue
        if live.record.spec.batch and live.record.started_at is not None:
            _end_without_supervisor(jobs, live, watched=False)  # it had one that never reached us
        else:  # the command never heard that it was accepted, and will submit it again
            jobs.end(number, "cancelled", None, Reason(Code.GOVERNOR_DIED))


def _reconnect(jobs: Jobs, live: LiveJob, client: Connection, *, as_supervisor: bool) -> None:
    record = live.record
    batch = jobs.live.get(record.spec.batch or 0)
    if as_supervisor and record.spec.batch and not live.has_tree and record.started_at is not None:
        record.owner = client.identity
        jobs.store.save(record)
        jobs.track_tree(live)
    if record.owner == client.identity:
        live.owner_client, live.notified_state = client, ("", False)
    if batch and batch.record.owner == client.identity:
        live.batch_client = client
    if client not in (live.owner_client, live.batch_client):  # its number is from a store that has been lost
        client.notify(notifications.Over(job=record.id, result=FORGOTTEN))
    elif record.started_at is not None and record.kind == "job":
        client.notify(notifications.Start(job=record.id, gpus=jobs.gpus_to_show(record)))
    if live.cancelled and client is live.owner_client:
        client.notify(notifications.Terminate(job=record.id, reason=live.cancelled))


def is_owned_by(jobs: Jobs, number: int, client: Connection) -> bool:
    return number in jobs.live and jobs.live[number].record.owner == client.identity


def on_disconnect(jobs: Jobs, client: Connection) -> None:
    owned = [number for number, live in jobs.active.items() if live.owner_client is client]
    for number in [*owned, *(member for each in owned for member in jobs.members.get(each, ()))]:
        live = jobs.live[number]
        live.owner_client = None if live.owner_client is client else live.owner_client
        live.batch_client = None if live.batch_client is client else live.batch_client
    for number in client.watches:
        jobs.watchers.get(number, set()).discard(client)
    if jobs.launcher.watchdog is client:
        jobs.launcher.watchdog = None


def disconnected(jobs: Jobs) -> list[LiveJob]:
    """Return the jobs whose owners are not connected."""
    return [
        live
        for live in jobs.active.values()
        if live.record.owner and not (live.standalone or live.record.spec.script)
        if live.owner_client is None or live.owner_client.gone
    ]


def end_orphans(jobs: Jobs, *, watched: bool = True) -> list[int]:
    """End the jobs whose owners have died. Return those that were lost in a restart of the machine."""
    programs.end_exited(jobs)
    candidates = disconnected(jobs)
    dead = {name for name in {live.record.owner for live in candidates} if not processes.pid_of(name)}
    if not dead:
        return []
    numbers = {live.record.id for live in candidates}
    numbers.update(*(jobs.members.get(number, ()) for number in list(numbers)))
    orphans = [jobs.live[number] for number in sorted(numbers, reverse=True)]  # a batch after its jobs
    with jobs.store.grouped():
        for live in orphans:
            record = live.record
            if record.owner not in dead or record.id not in jobs.live:
                continue
            if record.kind == "batch" or (record.spec.remote and record.started_at is not None):
                jobs.end(record.id, "lost", None, _gone(record.owner, "command"))
            elif live.has_tree or os.path.exists(jobs.places.exit_file(record.id)):
                _end_without_supervisor(jobs, live, watched=watched)
            else:
                jobs.end(record.id, "cancelled", None, Reason(Code.LEFT_QUEUE))
    ended = (live.record for live in orphans if live.record.kind == "job")
    return sorted(each.id for each in ended if each.reason and each.reason.code is Code.MACHINE_RESTARTED)


def _gone(identity: str, owner: str) -> Reason:
    """Return why a job's owner has gone. `owner` is the word for that process."""
    return Reason(
        Code.OWNER_KILLED if processes.is_of_this_boot(identity) else Code.MACHINE_RESTARTED, owner=owner
    )


def _end_without_supervisor(jobs: Jobs, live: LiveJob, *, watched: bool) -> None:
    number = live.record.id
    if report := _exit_file(jobs, number):
        conclude(jobs, number, report, watched=watched)
        return
    marked = procfs.with_variable(JOB_VARIABLE, f"{number}:{jobs.places.notify_socket}")
    found = jobs.observer.trees.untrack(number) + marked
    if mps.release(each.pid for each in found):
        procfs.signal_all(found, signal.SIGKILL)
    owner = "supervisor" if live.record.has_log else "`elbowroom run`"
    jobs.end(number, "lost", None, _gone(live.record.owner, owner))


def _exit_file(jobs: Jobs, number: int) -> ExitReport | None:
    try:
        with open(jobs.places.exit_file(number)) as file:
            report = json.load(file, object_hook=from_json)
        if isinstance(sentence := report["reason"], str):
            report["reason"] = released_reasons.parse(sentence) if sentence else None
        return msgspec.convert(report, ExitReport)
    except (OSError, LookupError, TypeError, ValueError, msgspec.ValidationError):
        return None


def conclude(jobs: Jobs, number: int, report: ExitReport, *, watched: bool = True) -> None:
    """End a job as its supervisor reports."""
    programs.end_exited(jobs)
    if number in jobs.state.running:
        jobs.poll()  # the shared pages outlive their processes, and have the final peak
    watched = watched and report["watched"]
    jobs.end(number, report["state"], report["exit_code"], report["reason"], report["ram_bytes"], watched)
    jobs.store.once_saved(lambda: discard_exit_file(jobs, number))


def discard_exit_file(jobs: Jobs, number: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(jobs.places.exit_file(number))
