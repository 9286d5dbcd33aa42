"""A batch: submit each line, give each job that starts a supervisor, and follow them all to their ends."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Mapping
from typing import NamedTuple

from elbowroom._base.errors import REFUSED, UserError
from elbowroom._config.settings import Settings
from elbowroom._config.shell import background
from elbowroom._core.queue.redo import Need
from elbowroom._jobs import environment, program, signals, submission
from elbowroom._jobs.batch import forked_supervisor, line_diagnostics
from elbowroom._jobs.batch.backlog import Backlog
from elbowroom._jobs.batch.journal import Journal
from elbowroom._jobs.batch.line_diagnostics import Remark
from elbowroom._jobs.batch.line_inputs import inputs_of
from elbowroom._jobs.batch.source import Entry, Lot, Source, faults_in
from elbowroom._jobs.outcome import of_batch, unstarted
from elbowroom._jobs.signals import Inbox
from elbowroom._protocol import notifications, requests
from elbowroom._protocol.client import BRIEF_SECONDS, Client
from elbowroom._protocol.notifications import SHUT_DOWN
from elbowroom._protocol.schema import ExitReport, Machine, Result, Submitted
from elbowroom._ui.progress import Progress, Row

SCRATCH_VARIABLE = "_ELBOWROOM_SCRATCH"  # set by the demo, whose logs do not outlast it


class _Survivor(NamedTuple):
    """A line that a killed batch left running."""

    text: str | None
    fingerprint: str


class Batch:
    def __init__(
        self, source: Source, settings: Settings, environ: Mapping[str, str], *, resume: bool
    ) -> None:
        self._source, self._settings, self._environ = source, settings, environ
        self._client = Client(settings, environ)
        self._client.claims = self._claims
        self._directory, self._resume = submission.current_directory(), resume
        self._journal = Journal(self._client.places.shared, self._directory, environ, resume=resume)
        self._survivors: dict[int, _Survivor] = {}  # by job
        self._backlog = Backlog()
        self._last_stage = 0  # of the lines that have been read, and are to be run
        self._inbox = Inbox()
        logs = None if SCRATCH_VARIABLE in environ else os.path.dirname(self._client.places.log(0))
        self._progress = Progress(logs, simulated=bool(settings.simulated_gpus), may_draw=not source.is_typed)
        self._id: int | None = None
        self._machine = Machine(gpus=0, driver=None)
        self._entries: dict[int, Entry] = {}  # of the jobs that have not ended
        self._supervisors: dict[int, int] = {}  # pids, by job
        self._verdicts: dict[int, Result] = {}  # on jobs whose supervisors have yet to be reaped
        self._interrupted_by: int | None = None
        self._cancelled: str | None = None  # by another command

    def _claims(self) -> requests.Claim:
        return requests.Claim(jobs=[*([self._id] if self._id else []), *self._entries], as_supervisor=False)

    def run(self) -> int:
        program.locate("bash", self._environ)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        whole = self._source.read() if self._source.is_whole else None
        if whole and whole.faults:
            raise line_diagnostics.refusal(whole.faults, self._source.name, self._progress.say)
        if whole and not any(whole.stages):
            self._progress.say(f"{self._source.name} has no jobs; write one command on each line.")
            return 0
        if self._resume:
            # In this order, a job that finishes meanwhile is seen in one or the other.
            self._survivors = self._ask_for_survivors()
            self._journal.read()
        self._id = self._client.ask(requests.NewBatch(name=self._source.name, directory=self._directory))
        self._inbox.catch(signals.INTERRUPTS - self._inbox.ignored | {signal.SIGCHLD, signal.SIGCONT})
        if whole and (faults := self._submit_whole(whole)):
            self._report(self._id, unstarted("failed", REFUSED, ": ".join(faults[0])))
            raise line_diagnostics.refusal(faults, self._source.name, self._progress.say)
        with self._progress.showing(self._id, self._source.name):
            while self._entries or self._progress.held or self._source.descriptor is not None:
                self._turn()
            if self._cancelled:
                self._progress.say(f"batch {self._id} is {self._cancelled}.")
        report = of_batch(self._interrupted_by, self._cancelled, all_is_well=self._progress.all_is_well)
        self._report(self._id, report)
        if self._interrupted_by == signal.SIGINT:
            signals.pass_on_interrupt()
        return report["exit_code"] or 0

    def _turn_down(self, faults: list[Remark]) -> None:
        for fault in faults:
            self._progress.refuse(": ".join(fault))

    def _submit_whole(self, lot: Lot) -> list[Remark]:
        """Returns what was refused, in which case nothing has been submitted."""
        self._enlist(lot)
        if lot.faults:
            return lot.faults
        if self._backlog.is_waiting and (entries := self._backlog.entries):
            reply = submission.check(self._client, [entry.description for entry in entries], self._id)
            if faults := faults_in(reply, entries, self._settings):
                return faults
        entries = self._backlog.entries
        if faults := self._submit(self._release(), all_or_none=True):
            return faults
        self._begin(entries)  # those that are held too, in case we never come to them
        self._announce(lot.notes)
        return []

    def _enlist(self, lot: Lot) -> None:
        """Put in the backlog the lines that have to be run. It adds to the lot's notes and faults."""
        needs = iter(self._journal.needs(lot.entries))
        for position, stage in enumerate(lot.stages):
            if position:
                self._backlog.add_wait()
            for entry in stage:
                running = (job for job, each in self._survivors.items() if each.text == entry.line.text)
                if (need := next(needs)) is Need.NOTHING:
                    self._progress.skipped += 1
                elif job := next(running, None):
                    self._meet_survivor(job, entry, need, lot)
                else:
                    self._backlog.add(entry)
                    self._progress.held += 1
                    self._last_stage = entry.stage

    def _meet_survivor(self, job: int, entry: Entry, need: Need, lot: Lot) -> None:
        """Leave a line to the job that is running it, or refuse it if that job's result may not count."""
        is_same = self._survivors.pop(job).fingerprint == entry.description["spec"]["fingerprint"]
        self._backlog.add_survivor(job)
        running, fix = f"it is still running as job {job}", "wait for that job, or cancel it"
        if need is Need.RUN_AFTER_ABOVE:
            lot.faults.append(Remark(entry.place, f"{running}, but has to follow its `wait` anew; {fix}"))
        elif not is_same and inputs_of(entry.line.command, self._directory, self._environ):
            lot.faults.append(Remark(entry.place, f"{running}, with another environment; {fix}"))
        else:
            self._progress.left_running += 1
            lot.notes.append(Remark(entry.place, f"{running}, and is left alone"))

    def _announce(self, notes: list[Remark]) -> None:
        for line in line_diagnostics.grouped(notes):
            self._progress.say(line)

    def _ask_for_survivors(self) -> dict[int, _Survivor]:
        survivors = self._client.ask(requests.Survivors(directory=self._directory))
        return {job: _Survivor(text, fingerprint) for job, text, fingerprint in survivors}

    def _release(self) -> list[Entry]:
        try:
            entries = self._backlog.release(is_idle=not self._entries, survivors=self._ask_for_survivors)
        except UserError:  # with no governor nothing could start, and the next turn asks again
            return []
        self._progress.held -= len(entries)
        return entries

    def _submit(self, entries: list[Entry], *, all_or_none: bool) -> list[Remark]:
        """Returns what was refused."""
        faults: list[Remark] = []
        while entries:
            jobs = [entry.description for entry in entries]
            try:
                reply = submission.submit(self._client, jobs, self._id, last_stage=self._last_stage)
            except UserError as refusal:
                return faults + [
                    Remark(entry.place, str(refusal)) for entry in entries[: 1 if all_or_none else None]
                ]
            faults += faults_in(reply, entries, self._settings)
            refused = {each["position"] for each in reply["refusals"]}
            if not refused:
                self._accept(entries, reply)
            if all_or_none or not refused:
                break
            entries = [entry for position, entry in enumerate(entries) if position not in refused]
        return faults

    def _accept(self, entries: list[Entry], reply: Submitted) -> None:
        self._machine = reply["machine"]
        for job, entry in zip(reply["jobs"], entries, strict=True):
            self._entries[job] = entry
            spec, log = entry.description["spec"], self._client.places.log(job)
            self._progress.add(Row(job, spec["name"], entry.place, entry.line.command, log, spec["label"]))
        for notice in reply["notices"]:
            self._progress.say(notice)
        self._begin(entries)

    def _begin(self, entries: list[Entry]) -> None:
        try:
            self._journal.begin((entry.line.text, entry.line.command) for entry in entries)
        except UserError as refusal:
            self._progress.say(str(refusal))

    def _turn(self) -> None:
        watched = [self._inbox.descriptor, *self._source.to_watch(len(self._entries) + self._progress.held)]
        ready = self._client.wait(self._progress.refresh(), *watched)
        for number in self._inbox.take():
            if number in signals.INTERRUPTS:
                self._interrupt(number)
            elif number == signal.SIGCONT:
                self._progress.resume()
        if self._source.descriptor in ready:
            self._enlist(lot := self._source.read())
            self._turn_down(lot.faults)
            self._announce(lot.notes)
        # Reap first: a supervisor exits only after the governor has sent us its verdict.
        statuses = {
            job: status
            for job, pid in self._supervisors.items()
            if (status := forked_supervisor.reap(pid)) is not None
        }
        for message in self._client.news():
            self._hear(message)
        unheard_of = statuses.keys() - self._verdicts.keys()
        for job, status in statuses.items():
            self._conclude(job, self._verdicts.pop(job, forked_supervisor.verdict_from(status)))
        if unheard_of:  # if a supervisor never reached the governor, that still takes the job for ours
            self._client.claim()
        if self._client.closing:
            self._cancelled = SHUT_DOWN
        if self._cancelled:
            self._cancel_the_rest(self._cancelled)
        self._turn_down(self._submit(self._release(), all_or_none=False))

    def _hear(self, message: notifications.Notification) -> None:
        match message:
            case notifications.Unreachable(text=text):
                self._progress.say(f"no job can start until there is a governor: {text}")
            case notifications.Terminate(job=self._id, reason=reason):
                self._cancelled = reason
            case notifications.AboutJob(job=job) if job not in self._entries:
                pass
            case notifications.Start(job=job, gpus=gpus):
                if job not in self._supervisors and not (self._client.closing or self._cancelled):
                    self._start(job, gpus)
            case notifications.Notice(job=job, text=text):
                self._progress.tell(job, text)
            case notifications.StateChanged(job=job, state=state):
                self._progress.rows[job].state = state
            case notifications.Over(job=job, result=result) if job in self._supervisors:
                self._verdicts[job] = result
            case notifications.Over(job=job, result=result):
                self._conclude(job, result)

    def _start(self, job: int, gpus: dict[str, int]) -> None:
        entry, client = self._entries[job], self._client
        try:
            environ = environment.for_job(
                self._environ, job, list(gpus), self._machine, client.places, self._settings.simulated_gpus
            )
            self._supervisors[job] = forked_supervisor.fork_supervisor(
                client,
                self._inbox,
                job,
                self._progress.rows[job].title,
                submission.argv_of(background.awaited(entry.line.command)),
                environ,
                entry.options,
                self._journal.on_success(entry.line.text, entry.line.command),
            )
        except UserError as refusal:
            self._report(job, report := unstarted("failed", refusal.status, str(refusal)))
            self._conclude(job, report)
        else:
            self._progress.start(job, list(gpus.values()), time.monotonic())

    def _conclude(self, job: int, verdict: Result) -> None:
        del self._entries[job]
        self._supervisors.pop(job, None)
        self._progress.end(job, verdict, time.monotonic())

    def _interrupt(self, number: int) -> None:
        """A supervisor that is asked a second time kills its job."""
        if self._supervisors and not self._interrupted_by:
            self._progress.say("ending the running jobs; interrupt again to kill them.")
        self._interrupted_by = self._interrupted_by or number
        for pid in self._supervisors.values():
            os.kill(pid, number)
        self._cancel_the_rest(f"its batch was ended by {signal.Signals(number).name}")

    def _cancel_the_rest(self, reason: str) -> None:
        self._source.close()
        self._progress.cancel_held()
        self._backlog = Backlog()
        if queued := [job for job in self._entries if job not in self._supervisors]:
            with contextlib.suppress(UserError):
                self._client.ask(requests.Withdraw(jobs=queued, reason=reason), BRIEF_SECONDS)
            for job in queued:
                self._conclude(job, {"state": "cancelled", "exit_code": None, "reason": reason})

    def _report(self, number: int, report: ExitReport) -> None:
        with contextlib.suppress(UserError):
            self._client.ask(requests.Ended(job=number, report=report), BRIEF_SECONDS)
