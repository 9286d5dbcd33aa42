"""Reads all that a report shows: the governor's records, and the jobs' flight records."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from elbowroom._base.errors import UserError
from elbowroom._diagnose.causes import GPU_MEMORY
from elbowroom._diagnose.diagnosis import Diagnosis
from elbowroom._diagnose.job import explain_job
from elbowroom._diagnose.memory.analysis import Breakdown
from elbowroom._flight import timeline
from elbowroom._protocol import history, requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import JobRecord
from elbowroom._ui import naming
from elbowroom._ui.report.runs import Run, is_long_lived, latest_stretch, run_of

LATEST_RECORDS = 1000
DIAGNOSED_FAILURES = 50


@dataclass(frozen=True)
class ReportData:
    subject: str | None  # the job or batch that was asked for
    start: float
    end: float
    runs: Sequence[Run]
    others: Sequence[Run]  # that ran beside them
    diagnoses: Mapping[int, Diagnosis]
    gpu_names: Mapping[int, str]
    host: str
    is_simulated: bool
    breakdowns: Mapping[int, Breakdown] = field(default_factory=dict)  # of the jobs that ran out of memory


def gather(client: Client, number: int | None) -> ReportData:
    subject = None
    if number is None:
        jobs, recent = _latest_stretch(client)
        # A cluster's job that ran on this machine has a record of its own too, and must count once.
        jobs = [job for job in jobs if not job["remote"]] or jobs
        if not jobs:
            raise UserError("there are no jobs to report on; start some with `elbowroom run` or `batch`")
    else:
        first, *members = history.family(client, number)
        is_batch = first["kind"] == "batch"
        jobs, recent = members if is_batch else [first], _latest(client, LATEST_RECORDS)[0]
        subject = (
            f"batch {number} ({naming.one_line(first['command'], 60)})" if is_batch else naming.title(first)
        )
        if not jobs:
            raise UserError(f"batch {number} has no jobs to report on; leave the id out for the latest ones")
    now = time.time()

    def read(job: JobRecord) -> Run:
        return run_of(job, timeline.read(client.places.flight(job["id"])), now)

    runs = list(map(read, jobs))
    framing = [run for run in runs if not is_long_lived(run.job)] or runs
    start = min(run.job["submitted_at"] for run in framing)
    end = max(start + 0.1, *(run.end for run in framing))
    ours = {number for job in jobs for number in (job["id"], job["parent"])}
    others = [
        read(job)
        for job in recent
        if job["id"] not in ours and not (job["parent"] or job["remote"])
        if job["submitted_at"] < end and (job["ended_at"] or now) > start
    ]
    failures = [run.job for run in runs if run.has_failed][:DIAGNOSED_FAILURES]
    diagnoses = {job["id"]: explain_job.diagnose(client, job) for job in failures}
    shortages = {cause.value for cause in GPU_MEMORY}
    short = (job for job in failures if diagnoses[job["id"]].cause in shortages)
    return ReportData(
        subject,
        start,
        end,
        runs,
        others,
        diagnoses,
        {gpu["index"]: gpu["name"] for gpu in client.ask(requests.Overview())["devices"]},
        os.uname().nodename,
        bool(client.settings.simulated_gpus),
        {job["id"]: found[1] for job in short if (found := explain_job.last_refusal(client, job))},
    )


def _latest(client: Client, most: int) -> tuple[list[JobRecord], bool]:
    """Return the jobs among the latest `most` records, and whether there are no older records."""
    records = history.latest(client, most)
    return [record for record in records if record["kind"] != "batch"], len(records) < most


def _latest_stretch(client: Client) -> tuple[list[JobRecord], list[JobRecord]]:
    most = LATEST_RECORDS
    while True:
        recent, is_all = _latest(client, most)
        stretch = latest_stretch(recent, time.time())
        oldest = next((job for job in recent if not is_long_lived(job)), None)
        if is_all or (oldest and oldest not in stretch):
            return stretch, recent
        most *= 16
