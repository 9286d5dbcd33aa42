"""Handles submissions: checks each job against the machine as it is, and accepts all or none."""

from __future__ import annotations

import os
from dataclasses import replace

import msgspec

from elbowroom._base.errors import UserError
from elbowroom._base.sizes import size
from elbowroom._governor.connection import Connection
from elbowroom._governor.handlers import control
from elbowroom._governor.queue import resolution
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._governor.queue.store import Record
from elbowroom._governor.queue.store_format import SPEC_KEYS
from elbowroom._model.events import CapacityOffered
from elbowroom._model.spec import Spec
from elbowroom._protocol import requests, wire
from elbowroom._protocol.schema import Refusal, Submission, Submitted


def new_batch(jobs: Jobs, client: Connection, request: requests.NewBatch) -> int:
    record = batch_record(request.name, request.directory, client.identity)
    jobs.add([record], client)
    return record.id


def submit(jobs: Jobs, client: Connection, request: requests.Submit) -> Submitted:
    ticket = request.ticket
    if ticket and (earlier := jobs.store.with_ticket(ticket)):  # a governor died before it replied
        return _reply(jobs, [earlier], [])
    specs, refusals = _resolve(jobs, client, request)
    if refusals or request.check_only:
        return _reply(jobs, [], refusals)
    if client.has_hung_up():  # it has told its user that it failed
        raise UserError("the command has hung up")
    if (batch := jobs.live.get(request.batch or 0)) and request.last_stage > batch.record.spec.stage:
        batch.record.spec = replace(batch.record.spec, stage=request.last_stage)
        jobs.store.save(batch.record)
    records = [Record(spec, "" if ticket else client.identity) for spec in specs]
    del specs  # the store gives each record of a batch a new spec, and a long queue should not be held twice
    if request.file:
        records.insert(0, batch_record(request.file, records[0].spec.directory, "", ticket))
    jobs.add(records, None if ticket else client)
    notices = jobs.driver.take_notices() if _any_wants_gpu(request) else []
    return _reply(jobs, records, []) | {"notices": notices}


def survivors(
    jobs: Jobs, client: Connection, request: requests.Survivors
) -> list[tuple[int, str | None, str]]:
    return [
        (number, spec.line, spec.fingerprint)
        for batch, members in jobs.members.items()
        if batch not in jobs.live
        for number in sorted(members)
        if (spec := jobs.live[number].record.spec).directory == request.directory
    ]


def spec_of(job: Submission, **overrides: object) -> Spec:
    if unknown := job["spec"].keys() - SPEC_KEYS.keys():
        raise msgspec.ValidationError(f"a spec has no field `{min(unknown)}`")
    return msgspec.convert(job["spec"] | overrides, Spec)


def _reply(jobs: Jobs, accepted: list[Record], refusals: list[Refusal]) -> Submitted:
    numbers = [record.id for record in accepted]
    return {"refusals": refusals, "jobs": numbers, "notices": [], "machine": jobs.driver.machine()}


def _resolve(jobs: Jobs, client: Connection, request: requests.Submit) -> tuple[list[Spec], list[Refusal]]:
    ticket, batch, remote = request.ticket, request.batch, request.remote
    specs = [spec_of(job, parent=None, batch=batch, ticket=ticket, remote=remote) for job in request.jobs]
    refuse_excess(jobs, specs)
    if not request.remote:
        _set_capacity(jobs, request.capacity_bytes)
    if wants_gpu := _any_wants_gpu(request):
        jobs.observer.gpus.open()
    jobs.poll()
    fault = jobs.driver.check() if wants_gpu else None
    # A detached job outlives the job that it was submitted from, so it is no part of that.
    parent = None if ticket or request.remote else jobs.observer.trees.job_of(client.pid)
    if parent in jobs.live and jobs.live[parent].record.spec.program_gpus:  # it has no GPU to share
        parent = None
    waiting_for_it = {batch} | (set() if ticket else control.enclosing(jobs, client))
    duplicates = find_duplicates(jobs, specs, batch)
    refusals = []
    for position, (job, spec) in enumerate(zip(request.jobs, specs, strict=True)):
        try:
            if fault and _may_want_gpu(job):
                raise UserError(f"the GPU cannot be used: {fault} (--num-gpus 0 runs a job without it)")
            spec = spec if parent is None else replace(spec, parent=parent)  # which is slow, for 10,000
            if not spec.remote:
                order = jobs.driver.order(by_bus=job["by_bus"])
                spec = resolution.resolve(jobs.state, spec, cuda_order=order, **job["placement"])
            if spec.program_gpus:
                is_confined = bool(job["placement"]["devices"])
                spec = replace(spec, num_gpus=0, program_gpus=spec.num_gpus, is_confined=is_confined)
                spec = replace(
                    spec, exact_key=f"script:{spec.exact_key}", family_key=f"script:{spec.family_key}"
                )
            specs[position] = spec
            refuse_duplicate(jobs, duplicates, spec)
            _check_after(jobs, spec, waiting_for_it)
        except UserError as error:
            refusals.append(Refusal(position=position, text=str(error), options=error.options))
    return specs, refusals


def refuse_excess(jobs: Jobs, specs: list[Spec]) -> None:
    if len(jobs.live) + len(specs) > wire.MOST_JOBS:
        raise UserError(
            f"the queue takes at most {wire.MOST_JOBS:,} jobs, and has {len(jobs.live):,};"
            " wait for some to end"
        )
    if jobs.command_characters + sum(len(spec.command) for spec in specs) > wire.MOST_COMMAND_CHARACTERS:
        raise UserError(
            f"the queue's commands may come to {size(wire.MOST_COMMAND_CHARACTERS)} in all;"
            " wait for some to end, or move long arguments into files"
        )


def find_duplicates(jobs: Jobs, specs: list[Spec], batch: int | None) -> dict[str, Record]:
    """Return the oldest live job with each spec's fingerprint. Repeated lines in one batch are deliberate."""
    fingerprints = {spec.fingerprint for spec in specs}
    return {
        record.spec.fingerprint: record
        for live in reversed(jobs.live.values())
        if (record := live.record).spec.fingerprint in fingerprints
        if batch is None or record.spec.batch != batch
    }


def refuse_duplicate(jobs: Jobs, duplicates: dict[str, Record], spec: Spec) -> None:
    if not spec.allow_duplicate and (duplicate := duplicates.get(spec.fingerprint)):
        runs_elsewhere = duplicate.spec.remote and duplicate.state != "queued"
        state = "running" if runs_elsewhere or duplicate.id in jobs.state.running else "queued"
        raise UserError(
            f"{duplicate.title} is already {state} with the same command, directory and environment;"
            " add --allow-duplicate to run it again"
        )


def _check_after(jobs: Jobs, spec: Spec, waiting_for_it: set[int | None]) -> None:
    for number in spec.after:
        try:
            earlier = control.find(jobs, number)
        except UserError as refusal:
            raise UserError(f"--after {number}: {refusal}", options=("after",)) from None
        if number in waiting_for_it:
            raise UserError(
                f"--after {number}: {earlier.title} cannot end before this job has", options=("after",)
            )


def _set_capacity(jobs: Jobs, capacity_bytes: int | None) -> None:
    jobs.apply(CapacityOffered(capacity_bytes))
    if capacity_bytes not in (None, current := jobs.state.capacity_bytes):
        raise UserError(
            f"jobs are running with another ELBOWROOM_CAPACITY ({size(current) if current else 'none'});"
            " use that, or wait for them"
        )


def batch_record(file: str, directory: str, owner: str, ticket: str | None = None) -> Record:
    spec = Spec(file, os.path.basename(file), directory, ticket=ticket)
    return Record(spec, owner, kind="batch", state="running")


def _any_wants_gpu(request: requests.Submit) -> bool:
    return not request.remote and any(map(_may_want_gpu, request.jobs))


def _may_want_gpu(job: Submission) -> bool:
    placement = job["placement"]
    return placement["num_gpus"] != 0 and placement["variable"] not in ("", "-1")
