"""Handles the requests of the processes that own jobs: supervisors, batches and the watchdog."""

from __future__ import annotations

import time

from elbowroom._core.job import RunningJob
from elbowroom._governor.connection import Connection
from elbowroom._governor.queue import ownership, programs
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._model.readings import ParkReason
from elbowroom._model.reasons import Code, Reason, from_text
from elbowroom._model.states import FAILED
from elbowroom._protocol import notifications, requests, schema


def claim(jobs: Jobs, client: Connection, request: requests.Claim) -> None:
    if request.as_watchdog:
        jobs.launcher.register_watchdog(client)
    ownership.claim(jobs, client, request.jobs, as_supervisor=request.as_supervisor)
    if jobs.closing_since is not None:
        client.notify(notifications.Closing())


def begin(jobs: Jobs, client: Connection, request: requests.Begin) -> schema.Begun | None:
    if not (live := jobs.live.get(request.job)):
        return None
    record, holdup = live.record, request.holdup
    if (record.gpus or record.spec.program_gpus) and (fault := jobs.driver.check()):
        holdup = f"the GPU cannot be used: {fault}"
    if record.owner == client.identity:
        live.owner_client = client
    elif not jobs.launcher.expects(record.id, client.pid):
        return None
    elif holdup:
        jobs.launch_failed(record.id, holdup)
        return None
    elif not jobs.begin(live, client):
        return None
    retries = max(0, record.spec.retries + 1 - record.attempts)  # a reboot may have come between two attempts
    return {
        "spec": vars(record.spec) | {"retries": retries},
        "gpus": jobs.gpus_to_show(record),
        "machine": jobs.driver.machine(),
    }


def unfinished_programs(
    jobs: Jobs, client: Connection, request: requests.UnfinishedPrograms
) -> schema.Programs:
    programs.end_exited(jobs)
    found = jobs.store.unfinished_programs(live.record) if (live := jobs.live.get(request.job)) else []
    return schema.Programs(
        failed=[each.id for each in found if each.state in FAILED],
        halted=[each.id for each in found if each.reason and each.reason.code is Code.HALTED],
    )


def ending(jobs: Jobs, client: Connection, request: requests.Ending) -> None:
    if ownership.is_owned_by(jobs, request.job, client):
        jobs.live[request.job].ending = request.reason


def ended(jobs: Jobs, client: Connection, request: requests.Ended) -> None:
    if ownership.is_owned_by(jobs, request.job, client):
        ownership.conclude(jobs, request.job, request.report)
    elif request.job not in jobs.live:
        ownership.discard_exit_file(jobs, request.job)


def withdraw(jobs: Jobs, client: Connection, request: requests.Withdraw) -> None:
    with jobs.store.grouped():
        for number in request.jobs:
            if ownership.is_owned_by(jobs, number, client):
                jobs.end(number, "cancelled", None, request.reason, watched=False)


def requeue(jobs: Jobs, client: Connection, request: requests.Requeue) -> None:
    if ownership.is_owned_by(jobs, request.job, client):
        jobs.queue_again(request.job, alone=request.alone)


def tell_batch(jobs: Jobs, client: Connection, request: requests.TellBatch) -> None:
    if (live := jobs.live.get(request.job)) and live.batch_client:
        live.batch_client.notify(
            notifications.Notice(job=request.job, reason=from_text(request.text), once=request.once)
        )


def background(jobs: Jobs, client: Connection, request: requests.Background) -> schema.GpuUse:
    """Pass the notice on to the job's batch, and return how the job's processes use the GPU."""
    jobs.poll()
    if not (job := jobs.state.running.get(request.job)):
        return schema.GpuUse()
    live = jobs.live[job.id]
    if request.notice:
        live.record.reason = Reason(Code.IN_BACKGROUND)
        jobs.store.save(live.record)
        tell_batch(jobs, client, requests.TellBatch(job=job.id, text=request.notice))
    is_waiting = job.spec.service or _waits_for_gpu(jobs, job) or _waits_for_a_job(jobs, job.id)
    idle_seconds = time.monotonic() - max(job.worked_at, job.grew_at, job.since)
    return schema.GpuUse(is_waiting, idle_seconds, has_used_gpu=job.peak_bytes > 0)


def _waits_for_gpu(jobs: Jobs, job: RunningJob) -> bool:
    """A process that was parked for being idle has a request as soon as it wants the GPU again."""
    return any(
        each.reading.requests or (not each.is_resident and each.park_reason != ParkReason.IDLE)
        for each in jobs.state.members(job)
    )


def _waits_for_a_job(jobs: Jobs, number: int) -> bool:
    """Return whether one of its processes is a script's program, or a command with a job under way."""
    specs = (live.record.spec for live in jobs.live.values())
    watchers = (client for clients in jobs.watchers.values() for client in clients)
    owners = (each.owner_client for each in jobs.active.values() if not each.record.spec.service)
    return any(number in (spec.parent, spec.script) and not spec.service for spec in specs) or any(
        client and jobs.observer.trees.job_of(client.pid) == number for client in (*watchers, *owners)
    )
