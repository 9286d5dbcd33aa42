"""Takes submissions: checks each against the machine as it is, and accepts all or none."""

from __future__ import annotations

import os
from dataclasses import replace

from elbowroom._base.errors import UserError
from elbowroom._core import reasons
from elbowroom._core.queue import validate
from elbowroom._core.queue.redo import Need, Redo
from elbowroom._cuda import driver_errors, probe
from elbowroom._governor.connection import Peer
from elbowroom._governor.handlers import control
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._governor.queue.store import Record
from elbowroom._model.events import Spec
from elbowroom._protocol import wire
from elbowroom._protocol.wire import Message

_NO_GPU = "this machine has no NVIDIA GPU, so jobs are governed by host RAM and CPU load alone."
_WSL = "under WSL even oversized allocations succeed, so jobs are queued, but never wait once they run."


class Reception:
    def __init__(self, jobs: Jobs, *, simulated: bool) -> None:
        self._jobs = jobs
        self._queue_only = not simulated and "microsoft" in os.uname().release.lower()
        self._driver = probe.Driver()
        self._said: set[str] = set()

    def check(self, peer: Peer, message: Message) -> Message:
        return {"refusals": self._resolve(peer, message)[1]}

    def _resolve(self, peer: Peer, message: Message) -> tuple[list[Spec], list[tuple[int, str]]]:
        """The jobs, and each refusal with its job's position."""
        jobs, state = self._jobs, self._jobs.state
        self._refuse_excess([job["spec"]["command"] for job in message["jobs"]])
        self._set_capacity(message["capacity_bytes"])
        wants_gpu = any(map(_may_want_gpu, message["jobs"]))
        if wants_gpu:
            jobs.observer.gpus.open()
        jobs.look()
        fault = self._fault() if wants_gpu else None
        ticket, batch = message.get("ticket"), message["batch"]
        # A detached job outlives the job that it was submitted from, so it is no part of that.
        parent = None if ticket else jobs.observer.trees.job_of(peer.pid)
        waiting_for_it = {batch} | (set() if ticket else control.enclosing(jobs, peer))
        duplicates = self._duplicates({job["spec"]["fingerprint"] for job in message["jobs"]}, batch)
        specs, refusals = [], []
        for position, job in enumerate(message["jobs"]):
            order = list(state.gpus) if job["by_bus"] or not self._driver.order else self._driver.order
            try:
                if fault and _may_want_gpu(job):
                    raise UserError(f"the GPU cannot be used: {fault} (--num-gpus 0 runs a job without it)")
                fields = {**job["spec"], "after": tuple(job["spec"]["after"])}
                spec = Spec(**fields, parent=parent, batch=batch, ticket=ticket)
                specs.append(validate.resolve(state, spec, cuda_order=order, **job["placement"]))
                self._refuse_duplicate(duplicates, spec)
                self._check_after(spec, waiting_for_it)
            except UserError as refusal:
                refusals.append((position, str(refusal)))
        return specs, refusals

    def _refuse_excess(self, commands: list[str]) -> None:
        if len(self._jobs.live) + len(commands) > wire.MOST_JOBS:
            raise UserError(
                f"the queue takes at most {wire.MOST_JOBS:,} jobs, and has {len(self._jobs.live):,};"
                " wait for some to end"
            )
        if self._jobs.command_characters + sum(map(len, commands)) > wire.MOST_COMMAND_CHARACTERS:
            raise UserError(
                f"the queue's commands may come to {reasons.size(wire.MOST_COMMAND_CHARACTERS)} in all;"
                " wait for some to end, or move long arguments into files"
            )

    def _duplicates(self, fingerprints: set[str], batch: int | None) -> dict[str, Record]:
        """The oldest live job with each fingerprint. Repeated lines in one batch are deliberate."""
        return {
            record.spec.fingerprint: record
            for live in reversed(self._jobs.live.values())
            if (record := live.record).spec.fingerprint in fingerprints
            if batch is None or record.spec.batch != batch
        }

    def _refuse_duplicate(self, duplicates: dict[str, Record], spec: Spec) -> None:
        if not spec.allow_duplicate and (duplicate := duplicates.get(spec.fingerprint)):
            runs_elsewhere = duplicate.spec.remote and duplicate.state != "queued"
            state = "running" if runs_elsewhere or duplicate.id in self._jobs.state.running else "queued"
            raise UserError(
                f"{control.title(duplicate)} is already {state}"
                " with the same command, directory and environment;"
                " add --allow-duplicate to run it again"
            )

    def _check_after(self, spec: Spec, waiting_for_it: set[int | None]) -> None:
        for number in spec.after:
            try:
                earlier = control.find(self._jobs, number)
            except UserError as refusal:
                raise UserError(f"--after {number}: {refusal}") from None
            if number in waiting_for_it:
                raise UserError(f"--after {number}: {control.title(earlier)} cannot end before this job has")

    def submit(self, peer: Peer, message: Message) -> Message:
        """With a `ticket`, the jobs are detached, and a `file` makes them a batch."""
        jobs, ticket = self._jobs, message.get("ticket")
        if ticket and (earlier := jobs.store.with_ticket(ticket, 1)):  # a governor died before it replied
            return {"refusals": [], "jobs": [earlier[0].id], "notices": []}
        specs, refusals = self._resolve(peer, message)
        if refusals:
            return {"refusals": refusals}
        if peer.has_hung_up():  # it has told its user that it failed
            raise UserError("the command has hung up")
        self._note_last_stage(message["batch"], message.get("last_stage", 0))
        records = [Record(spec, "" if ticket else peer.identity) for spec in specs]
        if file := message.get("file"):
            records.insert(0, batch_record(file, specs[0].directory, "", ticket))
        jobs.add(records, None if ticket else peer)
        notices = []
        if any(map(_may_want_gpu, message["jobs"])):
            notices = [_NO_GPU] if not jobs.state.gpus else [_WSL] if self._queue_only else []
        notices = [notice for notice in notices if notice not in self._said]
        self._said.update(notices)
        return {
            "refusals": [],
            "jobs": [record.id for record in records],
            "notices": notices,
            "machine": self._machine(),
        }

    def _note_last_stage(self, batch: int | None, stage: int) -> None:
        """Record how far an attached batch goes, since it submits the lines below a `wait` only later."""
        if (live := self._jobs.live.get(batch or 0)) and stage > live.record.spec.stage:
            live.record.spec = replace(live.record.spec, stage=stage)
            self._jobs.store.save(live.record)

    def enrol(self, peer: Peer, fields: list[Message], batch: int) -> Message:
        """Gives ids to jobs that will run on a cluster, whose nodes check the rest."""
        specs = [Spec(**{**each, "after": (), "batch": batch, "remote": True}) for each in fields]
        self._refuse_excess([spec.command for spec in specs])
        duplicates, refusals = self._duplicates({spec.fingerprint for spec in specs}, batch), []
        for position, spec in enumerate(specs):
            try:
                self._refuse_duplicate(duplicates, spec)
            except UserError as refusal:
                refusals.append((position, str(refusal)))
        if refusals:
            return {"refusals": refusals}
        records = [Record(spec, peer.identity) for spec in specs]
        self._jobs.add(records, peer)
        return {"refusals": [], "jobs": [record.id for record in records]}

    def rerun(self, number: int, ticket: str, *, allow_duplicate: bool) -> Message:
        """Queue a job again, or the jobs of a batch that need it. The reply counts those of a batch."""
        jobs = self._jobs
        if earlier := jobs.store.with_ticket(ticket, 1):
            return {"job": earlier[0].id, "count": None}
        old = control.find(jobs, number)
        if old.kind == "guest":
            raise UserError(
                f"{control.title(old)} was not started through Elbowroom; start it as you did before"
            )
        if control.is_under_way(jobs, number):
            raise UserError(f"{control.title(old)} has not ended; wait for it, or cancel it first")
        members = jobs.store.members(number) if old.kind == "batch" else [old]
        if any(each.spec.remote for each in members):
            raise UserError(f"{control.title(old)} ran on a cluster; run `batch --ray` again, with --resume")
        if not members:
            raise UserError(f"{control.title(old)} had no jobs, so there is nothing to run again")
        if old.spec.stage > members[-1].spec.stage:
            raise UserError(
                f"{control.title(old)} ended before the lines below a `wait` were queued, so they are not on"
                " record; run `batch` again, with --resume"
            )
        chosen = members
        if old.kind == "batch":
            latest = self._latest_runs(members)
            if not (chosen := _to_rerun(members, latest)):
                last = max(latest, key=lambda each: each.id)
                return {"job": last.spec.batch or last.id, "count": (0, len(members))}
        specs = [
            replace(each.spec, ticket=ticket, batch=None, parent=None, after=(), rerun_of=_first_run(each))
            for each in chosen
        ]
        self._refuse_excess([spec.command for spec in specs])
        duplicates = {} if allow_duplicate else self._duplicates({spec.fingerprint for spec in specs}, None)
        for spec in specs:
            self._refuse_duplicate(duplicates, spec)
        if old.kind == "batch":
            records = [batch_record(old.spec.command, old.spec.directory, "", ticket)]
            records += [Record(spec, "") for spec in specs]
        else:
            records = [Record(replace(specs[0], batch_jobs=None, batch_gpus=None), "")]
        jobs.add(records, None)
        is_anew = chosen == members and all(each.state == "finished" for each in members)
        return {
            "job": records[0].id,
            "count": (len(chosen), len(members)) if old.kind == "batch" else None,
            "directory": old.spec.directory,
            "lines_anew": [(spec.line, spec.command) for spec in specs if is_anew and spec.line is not None],
        }

    def _latest_runs(self, members: list[Record]) -> list[Record]:
        """Return for each job its latest rerun, or itself if it has none."""
        latest = {_first_run(each): each for each in (*members, *self._jobs.store.reruns(members[-1].id))}
        return [latest[_first_run(each)] for each in members]

    def begin(self, peer: Peer, number: int, holdup: str | None) -> Message:
        """A detached job's supervisor asks whether it is the one to run it. It may ask again."""
        jobs = self._jobs
        if not (live := jobs.live.get(number)):
            return {"go": False}
        record = live.record
        if record.gpus and (fault := self._fault()):
            holdup = f"the GPU cannot be used: {fault}"
        if record.holder == peer.identity:
            live.holder = peer
        elif not jobs.launcher.expects(number, peer.pid):
            return {"go": False}
        elif holdup:
            jobs.put_back(number, holdup)
            return {"go": False}
        elif not jobs.begin(live, peer):
            return {"go": False}
        return {"go": True, "spec": vars(record.spec), "gpus": record.gpus, "machine": self._machine()}

    def _machine(self) -> Message:
        return {
            "gpus": len(self._jobs.state.gpus),
            "driver": None if self._queue_only else self._driver.path,
        }

    def survivors(self, directory: str) -> list[tuple[int, str | None, str]]:
        """The jobs there that have outlived their batch, each with its line and fingerprint."""
        live = self._jobs.live
        return [
            (number, spec.line, spec.fingerprint)
            for batch, members in self._jobs.members.items()
            if batch not in live
            for number in sorted(members)
            if (spec := live[number].record.spec).directory == directory
        ]

    def offer_capacity(self, capacity_bytes: int | None) -> None:
        """It cannot change under jobs that were admitted by it."""
        state = self._jobs.state
        if not (state.running or state.queue):
            state.capacity_bytes = capacity_bytes

    def _set_capacity(self, capacity_bytes: int | None) -> None:
        state = self._jobs.state
        self.offer_capacity(capacity_bytes)
        if capacity_bytes not in (None, state.capacity_bytes):
            theirs = reasons.size(state.capacity_bytes) if state.capacity_bytes else "none"
            raise UserError(
                f"jobs are running with another ELBOWROOM_CAPACITY ({theirs}); use that, or wait for them"
            )

    def _fault(self) -> str | None:
        if self._jobs.state.gpus and not self._driver.order:
            self._driver = probe.probe()
        return self.known_fault()

    def known_fault(self) -> str | None:
        if not self._jobs.state.gpus:
            return self._jobs.observer.gpus.fault
        return self._driver.fault or (driver_errors.of_cuda(self._driver.code) if self._driver.code else None)


def batch_record(file: str, directory: str, holder: str, ticket: str | None = None) -> Record:
    spec = Spec(file, os.path.basename(file), directory, ticket=ticket)
    return Record(spec, holder, kind="batch", state="running")


def _first_run(record: Record) -> int:
    return record.spec.rerun_of or record.id


def _to_rerun(members: list[Record], latest: list[Record]) -> list[Record]:
    """Return the jobs of a batch that need another run, or all of them if it finished the first time."""
    needs = Redo().needs((run.spec.stage, run.id if run.state == "finished" else None) for run in latest)
    chosen = [member for member, need in zip(members, needs, strict=True) if need is not Need.NOTHING]
    return members if not chosen and all(each.state == "finished" for each in members) else chosen


def _may_want_gpu(job: Message) -> bool:
    placement = job["placement"]
    return placement["num_gpus"] != 0 and placement["variable"] not in ("", "-1")
