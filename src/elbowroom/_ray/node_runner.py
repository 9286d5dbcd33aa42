"""A batch's process on one node: it asks the governor there for room, and gives each job a supervisor.

A job that the governor would start is only reported as ready. It begins when the batch says so, and so
never on two nodes.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from elbowroom._base.errors import UserError
from elbowroom._jobs import environment, signals, submission, tree
from elbowroom._jobs.batch import forked_supervisor
from elbowroom._jobs.outcome import unstarted
from elbowroom._jobs.signals import SignalQueue
from elbowroom._model.reasons import Code, Reason, from_text
from elbowroom._model.spec import Footprint
from elbowroom._protocol import notifications, requests
from elbowroom._protocol.notifications import SHUT_DOWN
from elbowroom._protocol.schema import Machine, Result
from elbowroom._ray import flights, node, variables
from elbowroom._ray.messages import (
    Assignment,
    BatchInfo,
    Declined,
    Finished,
    News,
    Orders,
    Output,
    Ready,
    Report,
)

_PAUSE_SECONDS = 0.25  # before a report that has no news
_RETRY_SECONDS = 60.0
_OUTPUT_BYTES = 1 << 20  # of one job, in one report


@dataclass
class _Job:
    attempt: int
    assignment: Assignment
    allowed: list[str]
    known_runs: list[dict[str, Any]]  # of its command, as it was queued
    gpus: dict[str, int] | None = None  # once it is ready
    supervisor: int | None = None
    result: Result | None = None
    sent_bytes: int = 0


class NodeRunner:
    def __init__(self, info: BatchInfo) -> None:
        try:
            os.chdir(info.directory)
        except OSError as error:
            raise UserError(
                f"cannot enter {info.directory}: {error.strerror}; every node needs the batch's directory"
                " at the same path"
            ) from None
        self._governor = node.NodeGovernor(environment.inherited())
        self._client = client = self._governor.client
        self._environ = variables.combined(client.environ, info.environ)
        self._jobs: dict[int, _Job] = {}  # by their ids here
        self._news: list[tuple[int, News]] = []
        self._machine = Machine(gpus=[], fastest_first=[], exclusive=[], driver=None)
        self._trouble: str | None = None
        self._retry_at = 0.0
        self._signals = SignalQueue()
        self._signals.catch({signal.SIGCHLD})
        self._id = client.ask(requests.NewBatch(name=info.name, directory=info.directory))
        client.claims = lambda: requests.Claim(jobs=[self._id, *self._jobs], as_supervisor=False)
        submission.submit(client, [], batch=self._id, check_only=True)  # to tell it of ELBOWROOM_CAPACITY

    def turn(self, orders: Orders) -> Report:
        self._carry_out(orders)
        is_due = (
            orders.begin or self._news or any(job.result for job in self._jobs.values() if not job.supervisor)
        )
        self._client.wait(0 if is_due else _PAUSE_SECONDS, self._signals.descriptor)
        self._catch_up()
        report = Report(self._news, is_simulated=bool(self._client.settings.simulated_gpus))
        with self._noting_trouble():
            if orders.candidates and not self._trouble:
                self._look_for_room(orders, report)
        if self._trouble and not (self._jobs or self._news):
            raise UserError(self._trouble)
        if self._trouble:
            report.fits = {
                assignment.job: {"obstacle": from_text(self._trouble)} for assignment in orders.candidates
            }
            self._trouble = self._trouble if time.monotonic() < self._retry_at else None
        self._news = []
        busy = {uuid for job in self._jobs.values() for uuid in job.gpus or job.allowed}
        report.busy_gpus = [name for name, uuid in self._governor.uuids.items() if uuid in busy]
        return report

    @contextlib.contextmanager
    def _noting_trouble(self) -> Iterator[None]:
        """If the governor fails, take no more jobs for a while. Those that are running go on."""
        try:
            yield
        except UserError as error:
            self._trouble, self._retry_at = str(error), time.monotonic() + _RETRY_SECONDS

    def _look_for_room(self, orders: Orders, report: Report) -> None:
        gpus = self._governor.identify(orders.gpus)
        for number, job in self._jobs.items():
            if job.gpus is None and job.assignment.num_gpus and not set(gpus) <= set(job.allowed):
                job.allowed = [*{*job.allowed, *gpus}]
                self._client.ask(requests.AllowGpus(job=number, gpus=gpus))
        asked = [node.confined(each.description, gpus, each.num_gpus) for each in orders.candidates]
        request = requests.CheckFit(jobs=asked, gpus=gpus, has_all=orders.has_all_gpus, batch=self._id)
        reply = self._client.ask(request)
        report.fits = dict(zip((each.job for each in orders.candidates), reply["verdicts"], strict=True))
        report.gpu_bytes = reply["gpu_bytes"]

    def _carry_out(self, orders: Orders) -> None:
        with self._noting_trouble():
            if orders.footprints:
                self._client.ask(requests.AddFootprints(footprints=orders.footprints))
        for attempt, assignment in orders.queue.items():
            if not self._queue(attempt, assignment, orders.gpus if assignment.num_gpus else []):
                self._news.append((attempt, Declined()))
        numbers = {job.attempt: number for number, job in self._jobs.items()}
        for attempt in orders.begin:
            if attempt in numbers and not self._jobs[numbers[attempt]].result:
                with self._noting_trouble():
                    self._begin(numbers[attempt])
        for attempt, number in orders.signal:
            if attempt in numbers and (supervisor := self._jobs[numbers[attempt]].supervisor):
                os.kill(supervisor, number)
        for attempt, reason in orders.withdraw:
            if attempt in numbers:
                del self._jobs[numbers[attempt]]
                with self._noting_trouble():
                    self._client.ask(requests.Withdraw(jobs=[numbers[attempt]], reason=reason))

    def _queue(self, attempt: int, assignment: Assignment, names: list[str]) -> bool:
        with self._noting_trouble():
            gpus = self._governor.identify(names)
            description = node.confined(assignment.description, gpus, assignment.num_gpus)
            reply = submission.submit(self._client, [description], batch=self._id)
            if not reply["refusals"]:
                self._machine = reply["machine"]
                self._jobs[reply["jobs"][0]] = _Job(attempt, assignment, gpus, self._runs(assignment))
                return True
        return False

    def _begin(self, number: int) -> None:
        job, client = self._jobs[number], self._client
        assignment = job.assignment
        try:
            environ = environment.for_job(
                client,
                self._environ,
                number,
                list(job.gpus or ()),
                self._machine,
                command=assignment.command,
                no_park=assignment.options.no_park,
            )
            job.supervisor = forked_supervisor.fork_supervisor(
                client,
                self._signals,
                number,
                assignment.title,
                assignment.command,
                environ,
                assignment.options,
                lambda: None,
            )
        except UserError as error:
            job.result = report = unstarted("failed", error.status, str(error))
            client.ask(requests.Ended(job=number, report=report))

    def _runs(self, assignment: Assignment) -> list[dict[str, Any]]:
        key = node.footprint_keys(assignment.description, assignment.num_gpus)[0]
        with self._noting_trouble():
            return self._client.ask(requests.GetFootprints(keys=[key]))[key]
        return []

    def _catch_up(self) -> None:
        self._signals.take()
        # Reap first: a supervisor exits only after the governor has sent us its result.
        statuses = [
            (job, forked_supervisor.reap(job.supervisor)) for job in self._jobs.values() if job.supervisor
        ]
        for message in self._client.news():
            self._handle(message)
        for job, status in statuses:
            if status is not None:
                job.supervisor, job.result = None, job.result or forked_supervisor.result_from(status)
        for number, job in list(self._jobs.items()):
            if self._forward_output(number, job) and job.result and not job.supervisor:
                self._news.append((job.attempt, self._finished(number, job, job.result)))
                del self._jobs[number]

    def _finished(self, number: int, job: _Job, result: Result) -> Finished:
        new = [run for run in self._runs(job.assignment) if run not in job.known_runs]
        footprint, flight = new[-1] if new else None, {}
        if result["state"] == "failed" or (result["reason"] and result["reason"].code is Code.PROCESS_FAILED):
            flight = flights.pack(folder := self._client.places.flight(number))
            if (wanted_bytes := flights.wanted_bytes(folder)) > (new[-1]["vram_bytes"] if new else 0):
                footprint = vars(Footprint(wanted_bytes, 0, complete=False))
        return Finished(result, footprint, job.sent_bytes, flight)

    def _handle(self, message: notifications.Notification) -> None:
        match message:
            case notifications.Closing() | notifications.Terminate(job=self._id):
                self._trouble = f"its part of the batch was {getattr(message, 'reason', SHUT_DOWN)}"
                self._retry_at = math.inf
        if not (isinstance(message, notifications.AboutJob) and (job := self._jobs.get(message.job))):
            return
        match message:
            case notifications.Start() if job.gpus is None:
                job.gpus = message.gpus
                self._news.append((job.attempt, Ready(message.job, message.gpus)))
            case notifications.StateChanged():
                self._news.append((job.attempt, message))
            case notifications.Notice():
                message.reason = message.reason.map(self._renumbered)
                self._news.append((job.attempt, message))
            case notifications.Over():
                job.result = message.result

    def _renumbered(self, reason: Reason) -> Reason:
        """Give a job of the batch the id that its user knows, and mark any other as the node's."""
        if reason.code is not Code.JOB:
            return reason
        if job := self._jobs.get(reason.fields["id"]):
            return Reason(Code.JOB, **reason.fields | {"id": job.assignment.job})
        return Reason(Code.NODE_JOB, **reason.fields)

    def _forward_output(self, number: int, job: _Job) -> bool:
        """Add a job's new output to the news, and return whether that was all of it."""
        data = b""
        with contextlib.suppress(OSError), open(self._client.places.log(number), "rb") as log:
            log.seek(job.sent_bytes)
            data = log.read(_OUTPUT_BYTES)
        if data:
            job.sent_bytes += len(data)
            self._news.append((job.attempt, Output(data)))
        return len(data) < _OUTPUT_BYTES

    def close(self) -> None:
        """End every job. One that outlived its batch would be on a GPU that Ray takes to be free."""
        supervisors = [job.supervisor for job in self._jobs.values() if job.supervisor]
        for supervisor in supervisors:
            os.kill(supervisor, signal.SIGTERM)
        queued = [number for number, job in self._jobs.items() if not job.supervisor]
        self._client.tell(requests.Withdraw(jobs=queued, reason=from_text("its batch has ended")))
        for supervisor in supervisors:
            os.waitpid(supervisor, 0)
        report = unstarted("cancelled", 1) if self._jobs else unstarted("finished", 0)
        self._client.tell(requests.Ended(job=self._id, report=report))


def main() -> None:
    # Jobs inherit how signals stand with us, and must not have them as Ray does.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signals.CATCHABLE:
        signal.signal(number, signal.SIG_DFL)
    line = Connection(int(sys.argv[1]))
    os.set_inheritable(line.fileno(), False)
    os.register_at_fork(after_in_child=line.close)
    os.register_at_fork(after_in_child=lambda: tree.signal_at_parents_death(signal.SIGTERM))
    with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as undo:
        try:
            runner = undo.enter_context(contextlib.closing(NodeRunner(line.recv())))
            while True:
                line.send(runner.turn(line.recv()))
        except UserError as error:
            line.send(error)


if __name__ == "__main__":
    main()
