"""What `status --json` prints. Its keys are public."""

from __future__ import annotations

import itertools
import json
import os

from elbowroom._core.pressure.parkability import gpus_of
from elbowroom._core.state import Gpu
from elbowroom._governor.handlers import control
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._governor.queue.redaction import shown
from elbowroom._governor.queue.store import Record
from elbowroom._protocol.wire import PAGE, Message

_COMMAND_CHARACTERS = 128 << 10
_ENDED_BATCHES = 3


def snapshot(jobs: Jobs, most_lined_up: int | None = None) -> Message:
    """A table has no use for the thousands that stand in the lineup."""
    lined_up = (each for number, each in jobs.live.items() if number not in jobs.minded)
    shown = (*jobs.minded.values(), *itertools.islice(lined_up, most_lined_up))
    live = [each.record for each in shown if each.record.kind != "batch"]
    records = {record.id: record for record in jobs.store.ended_jobs() + live}
    return {
        "governor_pid": os.getpid(),
        "devices": [_device(gpu) for gpu in jobs.state.gpus.values()],
        "jobs": [entry(jobs, records[number]) for number in sorted(records)],
    }


def as_text(status: Message) -> str:
    """JSON with a line for each GPU and job. `indent` would take ten times as long."""
    text = json.dumps(status)
    for opening in ('{"index": ', '{"id": '):  # no string has these, since its quotes are escaped
        text = text.replace(f", {opening}", f",\n {opening}").replace(f"[{opening}", f"[\n {opening}")
    return text


def batches(jobs: Jobs) -> list[Message]:
    """The live ones and the latest that ended, each with how its jobs stand."""
    live = [each.record for each in jobs.minded.values() if each.record.kind == "batch"]
    found = []
    for record in sorted(jobs.store.ended_batches(_ENDED_BATCHES) + live, key=lambda record: record.id):
        states = jobs.store.states(record.id)
        states.update((number, job.state) for number, job in jobs.state.running.items() if number in states)
        if states or record.ended_at is None:  # one that was refused has none
            found.append({"title": control.title(record), **control.summarise(states)})
    return found


def records(jobs: Jobs, request: Message) -> list[Message]:
    """One `job`, or a page of the latest, oldest first. `archive` asks for these."""
    if "job" in request:
        found = [control.find(jobs, request["job"])]
    else:
        found = jobs.store.latest(min(request["most"], PAGE), request.get("below"), request.get("batch"))
    return [
        private_entry(jobs, record)
        | {name: getattr(record, name) for name in ("kind", "submitted_at", "started_at", "ended_at")}
        | {name: getattr(record.spec, name) for name in ("name", "directory", "batch", "parent", "service")}
        | {"remote": record.spec.remote}
        for record in found
    ]


def _device(gpu: Gpu) -> Message:
    reading = gpu.reading
    return {
        "index": reading.index,
        "uuid": reading.uuid,
        "name": reading.name,
        "total_bytes": gpu.total_bytes or None,
        "free_bytes": gpu.free_bytes if gpu.total_bytes else None,
        "foreign": [
            {"pid": pid, "user": foreign.listed.user, "bytes": foreign.listed.bytes}
            for pid, foreign in gpu.foreign.items()
        ],
    }


def private_entry(jobs: Jobs, record: Record) -> Message:
    """Return the entry, plus what `secrets.of_job` needs, which must never be shown."""
    spec = record.spec
    is_needed = spec.shown_command != "" and record.state != "queued"
    true_command = spec.command[:_COMMAND_CHARACTERS] if is_needed else None
    return entry(jobs, record) | {"true_command": true_command, "ticket": spec.ticket}


def entry(jobs: Jobs, record: Record) -> Message:
    state, reason, devices, peak_bytes = (
        record.state,
        record.reason,
        [*record.gpus.values()],
        record.peak_bytes,
    )
    if record.id in jobs.lineup:
        reason = jobs.reason(record.id)
    elif job := jobs.state.job(record.id):
        state, reason = job.state, job.reason or record.reason
        if job.gpus or job.uses_gpu:
            peak_bytes = job.peak_bytes
        if record.kind == "guest":
            gpus = jobs.state.gpus
            held = {uuid for each in jobs.state.members(job) for uuid in gpus_of(each)}
            devices = sorted(gpus[uuid].reading.index for uuid in held & gpus.keys())
    command, label = shown(jobs.places, record.spec)
    return {
        "id": record.id,
        "label": label,
        "command": command[:_COMMAND_CHARACTERS],
        "state": state,
        "reason": reason,
        "devices": devices,
        "peak_bytes": peak_bytes,
        "exit_code": record.exit_code,
    }
