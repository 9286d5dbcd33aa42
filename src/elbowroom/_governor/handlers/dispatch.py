"""Answers each request. `wire` lists them."""

from __future__ import annotations

import signal
import time

from elbowroom._base.errors import UserError
from elbowroom._governor.connection import Peer
from elbowroom._governor.handlers import background, cluster, control, parking, status
from elbowroom._governor.handlers.overview import overview
from elbowroom._governor.handlers.submit import Reception, batch_record
from elbowroom._governor.queue import ownership
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._jobs.outcome import SHUT_DOWN
from elbowroom._platform import processes
from elbowroom._protocol import wire
from elbowroom._protocol.wire import Message

_OF_SUPERVISORS = ("keep", "ended", "again", "withdraw", "begin", "background")
_UNREAD = (
    *_OF_SUPERVISORS,
    "overview",
    "cluster",
    "enrol",
)  # nobody would see what is said in reply to these


class Requests:
    def __init__(self, jobs: Jobs, reception: Reception, notices: list[str]) -> None:
        self._jobs, self._reception, self._notices = jobs, reception, notices
        self.closing_since: float | None = None
        self.is_handing_over = False

    def answer(self, peer: Peer, message: Message) -> Message:
        if message["kind"] not in _OF_SUPERVISORS and peer.has_hung_up():
            return {}  # the command gave up on us, and its user takes the request to have failed
        try:
            reply = self._answer(peer, message)
        except UserError as refusal:
            reply = {"refused": str(refusal), "version": wire.VERSION}
        if self._notices and message["kind"] not in _UNREAD and not message.get("quietly"):
            reply["say"], self._notices = self._notices, []
        return reply

    def _answer(self, peer: Peer, message: Message) -> Message:
        jobs, reception, kind = self._jobs, self._reception, message["kind"]
        if kind not in _OF_SUPERVISORS:
            ownership.find_deserted(jobs)
        # Every release keeps these as they are, so that any command can see, and stop, any governor.
        if kind == "status":
            reception.offer_capacity(message.get("capacity_bytes"))
            jobs.look()
            if message.get("as_text"):  # which spares the command the decoding of a long queue
                return {"text": status.as_text(status.snapshot(jobs))}
            most = message.get("most_lined_up")
            reply: Message = {"status": status.snapshot(jobs, most), "fault": reception.known_fault()}
            if most is not None:
                unlisted = max(0, len(jobs.live) - len(jobs.minded) - most)
                reply |= {"batches": status.batches(jobs), "unlisted": unlisted}
            return reply
        if kind == "summon":
            return parking.summon_all(jobs)
        if kind == "shutdown":
            return self._shut_down(force=message["force"])
        if kind == "handover":
            return self._hand_over()
        if message["version"] != wire.VERSION:
            raise UserError(
                "the governor is of another Elbowroom release; use that one until its running jobs end,"
                " or cancel them with `elbowroom shutdown --force`"
            )
        if kind in _OF_SUPERVISORS:
            return self._answer_supervisor(peer, message)
        if kind == "overview":
            jobs.look()
            return {"overview": overview(jobs, message), "fault": reception.known_fault()}
        if kind == "records":
            return {"records": status.records(jobs, message)}
        if kind == "watch":
            return control.watch(jobs, peer, message["ids"], may_be_inside=message["may_be_inside"])
        if kind == "logs":
            return control.logs(jobs, message["job"], message["above"])
        if kind == "cancel":
            return control.cancel(jobs, message["ids"])
        if kind == "origin":
            record = control.find(jobs, message["job"])
            return {"title": control.title(record), "ticket": record.spec.ticket}
        if self.closing_since is not None:
            raise UserError("the governor is shutting down; try again in a moment")
        if kind in ("park", "unpark", "whereabouts"):
            return parking.handle(jobs, kind, message["job"])
        if kind == "batch":
            record = batch_record(message["name"], message["directory"], peer.identity)
            jobs.add([record], peer)
            return {"batch": record.id}
        if kind == "submit":
            return reception.submit(peer, message)
        if kind == "rerun":
            return reception.rerun(
                message["job"], message["ticket"], allow_duplicate=message["allow_duplicate"]
            )
        if kind == "enrol":
            return reception.enrol(peer, message["specs"], message["batch"])
        if kind == "cluster":
            return cluster.handle(jobs, peer, message)
        if kind == "check":
            return reception.check(peer, message)
        if kind == "survivors":
            return {"survivors": reception.survivors(message["directory"])}
        raise ValueError(kind)

    def _answer_supervisor(self, peer: Peer, message: Message) -> Message:
        jobs, kind = self._jobs, message["kind"]
        if kind == "keep":
            if message.get("as_watchdog"):
                jobs.launcher.greet_watchdog(peer)
            ownership.keep(jobs, peer, message["jobs"], as_supervisor=message["as_supervisor"])
            if self.closing_since is not None:
                peer.send("closing")
        elif kind == "begin":
            return self._reception.begin(peer, message["job"], message["holdup"])
        elif kind == "background":
            return {"use": background.handle(jobs, message["job"], message["notice"])}
        elif kind == "withdraw":
            with jobs.store.together():
                for number in message["jobs"]:
                    if ownership.is_held_by(jobs, number, peer):
                        jobs.end(number, "cancelled", None, message["reason"], watched=False)
        elif not ownership.is_held_by(jobs, message["job"], peer):
            if kind == "ended" and message["job"] not in jobs.live:
                ownership.discard_exit_file(jobs, message["job"])
        elif kind == "ended":
            ownership.conclude(jobs, message["job"], message["report"])
        else:
            jobs.queue_again(message["job"])
        return {}

    def _hand_over(self) -> Message:
        """To a later release, which takes the detached queue as it is. No process may still need us."""
        jobs = self._jobs
        self.is_handing_over = not any(live.record.holder for live in jobs.kept.values())
        if self.is_handing_over:
            jobs.launcher.post_watchdog(is_needed=False)
        return {"leaving": self.is_handing_over}

    def _shut_down(self, *, force: bool) -> Message:
        jobs, kept = self._jobs, self._jobs.kept
        if kept and not force:
            names = [f"{live.record.kind} {number}" for number, live in kept.items()]
            listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
            raise UserError(f"the governor is still needed by {listed}; wait, or cancel with --force")
        self.closing_since = time.monotonic()
        count = sum(live.record.kind == "job" for live in kept.values())
        for peer in {live.holder for live in kept.values()}:
            if peer:
                peer.send("closing")
        jobs.launcher.post_watchdog(is_needed=False)
        for holder in {live.record.holder for live in kept.values()}:
            processes.send_signal(holder, signal.SIGCONT)  # one that is stopped could not end its job
        with jobs.store.together(for_good=True):
            for number, live in reversed(kept.items()):
                if live.record.kind == "job" and live.record.started_at is None:
                    jobs.end(number, "cancelled", None, SHUT_DOWN)
        return {"cancelled": count}
