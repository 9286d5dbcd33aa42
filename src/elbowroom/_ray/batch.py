"""`batch --ray`: reads the lines, hears signals and the local governor, and keeps the campaign moving."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING

from elbowroom._base.errors import REFUSED, UserError
from elbowroom._config.settings import Settings
from elbowroom._config.shell import commands
from elbowroom._jobs import signals, submission
from elbowroom._jobs.batch import line_diagnostics
from elbowroom._jobs.batch.journal import Journal
from elbowroom._jobs.batch.line_diagnostics import Remark
from elbowroom._jobs.batch.source import Entry, Lot, Source, faults_in
from elbowroom._jobs.outcome import of_batch, unstarted
from elbowroom._jobs.signals import Inbox
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.notifications import SHUT_DOWN, Closing, Over, Terminate
from elbowroom._ray import connection, variables
from elbowroom._ray.dispatch import Dispatcher
from elbowroom._ray.display import ClusterProgress
from elbowroom._ray.messages import Brief
from elbowroom._ray.records import Books

if TYPE_CHECKING:
    from elbowroom._ray.agent_pool import Fleet

_NO_GPU = "this cluster has no GPU, so jobs are governed by host RAM and CPU load alone."


def run(address: str, source: Source, settings: Settings, environ: Mapping[str, str], *, resume: bool) -> int:
    connection.require_ray()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    client = Client(settings, environ)
    progress = ClusterProgress(f"{client.places.state}/logs", simulated=False, may_draw=not source.is_typed)
    whole = _read(source) if source.is_whole else None
    if whole and whole.faults:
        raise line_diagnostics.refusal(whole.faults, source.name, progress.say)
    if whole and not any(whole.stages):
        progress.say(f"{source.name} has no jobs; write one command on each line.")
        return 0
    directory = submission.current_directory()
    journal = Journal(client.places.shared, directory, environ, resume=resume)
    if resume:
        journal.read()
    inbox = Inbox()  # before Ray has put in handlers of its own
    with connection.connected(address, for_commands=True):
        from elbowroom._ray.agent_pool import Fleet

        fleet = Fleet(Brief(source.name, directory, variables.to_send(environ)))
        status = _Batch(source, client, inbox, journal, progress, fleet).run(whole)
    if status == 128 + signal.SIGINT:
        signals.pass_on_interrupt()
    return status


def _read(source: Source) -> Lot:
    """With the lines that only one machine could run among the faults."""
    lot = source.read()
    for stage in lot.stages:
        objections = [_objection(entry) for entry in stage]
        lot.faults.extend(
            Remark(entry.place, text) for entry, text in zip(stage, objections, strict=True) if text
        )
        stage[:] = [entry for entry, text in zip(stage, objections, strict=True) if not text]
    return lot


def _objection(entry: Entry) -> str | None:
    own = commands.own_gpus(entry.line.command)
    if entry.options.devices:
        return "with --ray it is Ray that gives out the GPUs; leave out --devices"
    if own.is_unreadable or own.variable not in (None, "", "-1"):
        return "with --ray it is Ray that gives out the GPUs; take CUDA_VISIBLE_DEVICES out of the line"
    if (count := entry.options.num_gpus or 0) > (most := entry.description["spec"]["batch_gpus"] or count):
        return f"it needs {count} GPUs, but --max-gpus is {most}; raise that"
    if entry.options.after:
        return "--after does not go with --ray; use `elbowroom wait ID && elbowroom batch --ray ...`"
    return None


class _Batch:
    def __init__(
        self,
        source: Source,
        client: Client,
        inbox: Inbox,
        journal: Journal,
        progress: ClusterProgress,
        fleet: Fleet,
    ) -> None:
        from elbowroom._ray.coordinator import Campaign

        self._source, self._client, self._inbox = source, client, inbox
        self._journal, self._progress, self._fleet = journal, progress, fleet
        self._books, self._dispatcher = Books(client), Dispatcher()
        self._campaign = Campaign(fleet, self._dispatcher, self._books, journal, progress)
        self._id = client.ask(requests.NewBatch(name=source.name, directory=submission.current_directory()))
        client.claims = lambda: requests.Claim(jobs=[self._id, *self._campaign.errands], as_supervisor=False)
        self._interrupted_by: int | None = None
        self._cancelled: str | None = None  # by another command

    def run(self, whole: Lot | None) -> int:
        progress = self._progress
        self._inbox.catch(signals.INTERRUPTS - self._inbox.ignored | {signal.SIGCONT})
        if whole and (faults := self._enrol(whole, all_or_none=True)):
            self._books.close(self._id, unstarted("failed", REFUSED, ": ".join(faults[0])))
            raise line_diagnostics.refusal(faults, self._source.name, progress.say)
        if not self._fleet.had_gpus:
            progress.say(_NO_GPU)
        with progress.showing(self._id, self._source.name):
            self._campaign.advance()
            while self._campaign.errands or self._source.descriptor is not None:
                self._turn()
            if self._cancelled:
                progress.say(f"batch {self._id} is {self._cancelled}.")
        self._fleet.dismiss_all()
        report = of_batch(self._interrupted_by, self._cancelled, all_is_well=progress.all_is_well)
        self._books.close(self._id, report)
        return report["exit_code"] or 0

    def _enrol(self, lot: Lot, *, all_or_none: bool) -> list[Remark]:
        """Returns what was refused."""
        entries = self._journal.to_run(lot.entries)
        self._progress.skipped += len(lot.entries) - len(entries)
        faults = list(lot.faults)
        while entries:
            try:
                reply = self._books.enrol([entry.description for entry in entries], self._id)
            except UserError as refusal:
                return faults + [Remark(entry.place, str(refusal)) for entry in entries]
            faults += faults_in(reply, entries, self._client.settings)
            if not (refused := {each["position"] for each in reply["refusals"]}):
                self._accept(entries, reply["jobs"])
                break
            if all_or_none:
                return faults
            entries = [entry for position, entry in enumerate(entries) if position not in refused]
        for line in line_diagnostics.grouped(lot.notes):
            self._progress.say(line)
        return faults

    def _accept(self, entries: list[Entry], jobs: list[int]) -> None:
        spec = entries[0].description["spec"]
        self._dispatcher.most_jobs, self._dispatcher.most_gpus = spec["batch_jobs"], spec["batch_gpus"]
        for job, entry in zip(jobs, entries, strict=True):
            self._campaign.add(job, entry, self._count_gpus(entry), self._client.places.log(job))
        try:
            self._journal.begin((entry.line.text, entry.line.command) for entry in entries)
        except UserError as refusal:
            self._progress.say(str(refusal))

    def _count_gpus(self, entry: Entry) -> int:
        options = entry.options
        if commands.own_gpus(entry.line.command).variable is not None:
            return 0
        return (
            int(self._fleet.had_gpus or bool(options.vram)) if options.num_gpus is None else options.num_gpus
        )

    def _turn(self) -> None:
        campaign, source = self._campaign, self._source
        watched = [self._inbox.descriptor, self._fleet.descriptor, *source.to_watch(len(campaign.errands))]
        ready = self._client.wait(self._progress.refresh(), *watched)
        for number in self._inbox.take():
            if number in signals.INTERRUPTS:
                self._interrupt(number)
            elif number == signal.SIGCONT:
                self._progress.resume()
        if source.descriptor in ready:
            for fault in self._enrol(_read(source), all_or_none=False):
                self._progress.refuse(": ".join(fault))
        for message in self._client.news():
            match message:
                case Closing() | Terminate(job=self._id):
                    self._cancelled = reason = getattr(message, "reason", SHUT_DOWN)
                    source.close()
                    for each in [each for each in campaign.errands if not campaign.is_ending(each)]:
                        campaign.cancel(each, reason)
                case (
                    Terminate(job=job, reason=why)
                    | Over(job=job, result={"state": "cancelled", "reason": str(why)})
                ):
                    if job in campaign.errands and not campaign.is_ending(job):
                        campaign.cancel(job, why)
        campaign.advance()

    def _interrupt(self, number: int) -> None:
        self._source.close()
        for job in list(self._campaign.errands):
            self._campaign.cancel(job, f"its batch was ended by {signal.Signals(number).name}", number)
        if self._campaign.errands and not self._interrupted_by:
            self._progress.say("ending the running jobs; interrupt again to kill them.")
        self._interrupted_by = self._interrupted_by or number
