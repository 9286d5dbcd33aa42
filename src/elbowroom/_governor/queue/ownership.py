"""Which process answers for each job, and what becomes of a job when that process has gone."""

from __future__ import annotations

import contextlib
import json
import os
import signal

import msgspec

from elbowroom._governor.connection import Peer
from elbowroom._governor.queue.jobs import FORGOTTEN, Jobs
from elbowroom._governor.queue.live import Live
from elbowroom._model import released_reasons
from elbowroom._model.reasons import Code, Reason
from elbowroom._platform import processes
from elbowroom._protocol import notifications
from elbowroom._protocol.schema import ExitReport


def claim(jobs: Jobs, peer: Peer, numbers: list[int], *, as_supervisor: bool) -> None:
    """A command says which jobs are its own, and is told again where each stands."""
    for number in numbers:
        if live := jobs.live.get(number):
            _attend(jobs, live, peer, as_supervisor=as_supervisor)
            continue
        peer.notify(notifications.Over(job=number, result=jobs.result(number)))
        jobs.store.skip_ids([number])  # in case it is from a store that has been lost
    known = set(numbers)
    for number, live in list((jobs.minded if as_supervisor else jobs.live).items()):
        if live.record.holder != peer.identity or number in known:
            continue
        if live.record.spec.batch and live.record.started_at is not None:
            _end_without_supervisor(jobs, live, watched=False)  # it had one that never reached us
        else:  # the command never heard that it was accepted, and will submit it again
            jobs.end(number, "cancelled", None, Reason(Code.GOVERNOR_DIED))


def _attend(jobs: Jobs, live: Live, peer: Peer, *, as_supervisor: bool) -> None:
    record = live.record
    batch = jobs.live.get(record.spec.batch or 0)
    if as_supervisor and record.spec.batch and not live.has_tree and record.started_at is not None:
        record.holder = peer.identity
        jobs.store.save(record)
        jobs.plant(live)
    if record.holder == peer.identity:
        live.holder, live.shown = peer, ("", False)
    if batch and batch.record.holder == peer.identity:
        live.batch = peer
    if peer not in (live.holder, live.batch):  # its number is from a store that has been lost
        peer.notify(notifications.Over(job=record.id, result=FORGOTTEN))
    elif record.started_at is not None and record.kind == "job":
        peer.notify(notifications.Start(job=record.id, gpus=record.gpus))
    if live.cancelled and peer is live.holder:
        peer.notify(notifications.Terminate(job=record.id, reason=live.cancelled))


def is_held_by(jobs: Jobs, number: int, peer: Peer) -> bool:
    return number in jobs.live and jobs.live[number].record.holder == peer.identity


def part_with(jobs: Jobs, peer: Peer) -> None:
    held = [number for number, live in jobs.minded.items() if live.holder is peer]
    for number in [*held, *(member for each in held for member in jobs.members.get(each, ()))]:
        live = jobs.live[number]
        live.holder = None if live.holder is peer else live.holder
        live.batch = None if live.batch is peer else live.batch
    for number in peer.watches:
        jobs.watchers.get(number, set()).discard(peer)
    if jobs.launcher.watchdog is peer:
        jobs.launcher.watchdog = None


def unattended(jobs: Jobs) -> list[Live]:
    return [
        live
        for live in jobs.minded.values()
        if live.record.holder and not live.standalone and (live.holder is None or live.holder.gone)
    ]


def end_orphans(jobs: Jobs, *, watched: bool = True) -> list[int]:
    """End what nobody answers for any more. Returns the jobs that a restart of the machine has cost."""
    candidates = unattended(jobs)
    dead = {name for name in {live.record.holder for live in candidates} if not processes.pid_of(name)}
    if not dead:
        return []
    numbers = {live.record.id for live in candidates}
    numbers.update(*(jobs.members.get(number, ()) for number in list(numbers)))
    deserted = [jobs.live[number] for number in sorted(numbers, reverse=True)]  # a batch after its jobs
    with jobs.store.together():
        for live in deserted:
            record = live.record
            if record.holder not in dead or record.id not in jobs.live:
                continue
            if record.kind == "batch" or (record.spec.remote and record.started_at is not None):
                jobs.end(record.id, "lost", None, _gone(record.holder, "command"))
            elif live.has_tree or os.path.exists(jobs.places.exit_file(record.id)):
                _end_without_supervisor(jobs, live, watched=watched)
            else:
                jobs.end(record.id, "cancelled", None, Reason(Code.LEFT_QUEUE))
    ended = (live.record for live in deserted if live.record.kind == "job")
    return sorted(each.id for each in ended if each.reason and each.reason.code is Code.MACHINE_RESTARTED)


def _gone(holder: str, owner: str) -> Reason:
    """Return why a job's owner has gone. `owner` is the word for that process."""
    return Reason(
        Code.OWNER_KILLED if processes.is_of_this_boot(holder) else Code.MACHINE_RESTARTED, owner=owner
    )


def _end_without_supervisor(jobs: Jobs, live: Live, *, watched: bool) -> None:
    number = live.record.id
    if report := _exit_file(jobs, number):
        conclude(jobs, number, report, watched=watched)
        return
    members = jobs.observer.trees.fell(number) + processes.marked(f"{number}:{jobs.places.notify_socket}")
    processes.signal_all(members, signal.SIGKILL)
    owner = "supervisor" if live.record.has_log else "`elbowroom run`"
    jobs.end(number, "lost", None, _gone(live.record.holder, owner))


def _exit_file(jobs: Jobs, number: int) -> ExitReport | None:
    try:
        with open(jobs.places.exit_file(number)) as file:
            return msgspec.convert(json.load(file), ExitReport)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def conclude(jobs: Jobs, number: int, report: ExitReport, *, watched: bool = True) -> None:
    """Take a supervisor's word for how its job ended."""
    if number in jobs.state.running:
        jobs.look()  # the shared pages outlive their processes, and have the final peak
    watched = watched and report["watched"]
    reason = released_reasons.parse(report["reason"]) if report["reason"] else None  # TRANSITIONAL
    jobs.end(number, report["state"], report["exit_code"], reason, report["ram_bytes"], watched)
    jobs.store.once_saved(lambda: discard_exit_file(jobs, number))


def discard_exit_file(jobs: Jobs, number: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(jobs.places.exit_file(number))
