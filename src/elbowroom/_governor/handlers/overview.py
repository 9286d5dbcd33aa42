"""Handles the requests of `top` and `memory`. The size of a reply does not grow with the queue."""

from __future__ import annotations

import heapq
from collections import Counter

from elbowroom._core.rank import rank
from elbowroom._core.state import Gpu
from elbowroom._governor.connection import Connection
from elbowroom._governor.handlers.status import gpu_entry, job_record
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._governor.queue.store import Record
from elbowroom._model.states import JobState
from elbowroom._protocol import requests, schema

QUEUED_JOBS = 100
_COMMAND_CHARACTERS = 2000
_DAY_SECONDS = 24 * 3600.0


def overview(jobs: Jobs, client: Connection, request: requests.Overview) -> schema.Overview:
    """Return the GPUs, and the jobs in this order: started, failed, queued, and the rest."""
    jobs.poll()
    if request.measure:
        for shared_page in jobs.observer.shared_pages.values():
            shared_page.ask_for_cache_sizes()
    live = [each.record for each in jobs.live.values() if each.record.kind != "batch"]
    started = [_job(jobs, record) for record in live if record.id in jobs.state.running]
    queued = [record for record in live if record.id not in jobs.state.running]
    next_up = heapq.nsmallest(
        QUEUED_JOBS,
        queued,
        key=lambda record: rank(record.id, record.spec.priority, urgent=record.spec.urgent),
    )

    ended = sorted(jobs.store.ended_jobs(), key=lambda record: -(record.ended_at or 0))
    # Counted back from the last ending, so that Monday morning still shows Friday night.
    since = (ended[0].ended_at or 0) - _DAY_SECONDS if ended else 0.0
    failed = {record.id: record for record in jobs.store.failures(since)}
    others = [record for record in ended if record.id not in failed]

    counts: Counter[JobState] = Counter(job["state"] for job in started)
    counts["queued"] += len(queued)
    return {
        "devices": [_gpu_usage(jobs, gpu) for gpu in jobs.state.gpus.values()],
        "jobs": started + [_job(jobs, record) for record in (*failed.values(), *next_up, *others)],
        "counts": counts + Counter(jobs.store.outcomes(since)),
        "since": since,
        "fault": jobs.driver.fault,
    }


def ask_usage(jobs: Jobs, client: Connection, request: requests.AskUsage) -> int:
    jobs.poll()
    jobs.recorder.flush(request.job)
    asked = [each for each in jobs.observer.shared_pages.values() if each.job == request.job]
    for shared_page in asked:
        shared_page.ask_for_usage()
    return len(asked)


def _job(jobs: Jobs, record: Record) -> schema.OverviewJob:
    full = job_record(jobs, record)
    return {**full, "command": full["command"][:_COMMAND_CHARACTERS], "last_words": None}


def _gpu_usage(jobs: Jobs, gpu: Gpu) -> schema.GpuUsage:
    held: Counter[int] = Counter()
    cached: Counter[int] = Counter()
    for key, process in jobs.state.processes.items():  # the jobs' own totals count nested ones twice
        shared_page, own_bytes = jobs.observer.shared_pages.get(key), process.held(gpu.uuid)
        held[process.reading.job] += own_bytes
        cached[process.reading.job] += (
            min(own_bytes, shared_page.cached_bytes().get(gpu.uuid, 0)) if shared_page else 0
        )
    return {
        **gpu_entry(gpu),
        "jobs": [
            {"id": number, "bytes": held[number], "cached_bytes": cached[number]} for number in sorted(+held)
        ],
        "foreign": _foreign(gpu),
    }


def _foreign(gpu: Gpu) -> list[schema.ForeignUsage]:
    """Return the foreign processes, without the memory that lies above ELBOWROOM_CAPACITY."""
    found = [(pid, foreign.listed.user, foreign.listed.bytes) for pid, foreign in gpu.foreign.items()]
    unlisted = [(None, None, gpu.unlisted_bytes)] if gpu.unlisted_bytes > gpu.noise_bytes else []
    shares: list[schema.ForeignUsage] = []
    excess_bytes = gpu.excess_bytes
    for pid, user, count in sorted([*found, *unlisted], key=lambda share: -(share[2] or 0)):
        if count and excess_bytes:
            count, excess_bytes = max(0, count - excess_bytes), max(0, excess_bytes - count)
            if count < gpu.size_bytes // 100:
                continue
        shares.append({"pid": pid, "user": user, "bytes": count})
    return shares
