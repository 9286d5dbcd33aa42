"""What `top` shows. It is private, and its size does not grow with the queue."""

from __future__ import annotations

import heapq
from collections import Counter

from elbowroom._core.state import Gpu
from elbowroom._governor.handlers.status import private_entry
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._governor.queue.store import Record
from elbowroom._protocol.wire import Message

QUEUED_JOBS = 100
_COMMAND_CHARACTERS = 2000
_DAY_SECONDS = 24 * 3600.0


def overview(jobs: Jobs, request: Message) -> Message:
    """The jobs come in the order in which they matter: started, failed, queued, and the rest."""
    if request.get("measure"):  # for the next time
        for shared_page in jobs.observer.shared_pages.values():
            shared_page.ask_for_cache_sizes()
    live = [each.record for each in jobs.live.values() if each.record.kind != "batch"]
    started = [_job(jobs, record) for record in live if record.id in jobs.state.running]
    queued = [record for record in live if record.id not in jobs.state.running]
    next_up = heapq.nsmallest(QUEUED_JOBS, queued, key=lambda record: (-record.spec.priority, record.id))

    ended = sorted(jobs.store.ended_jobs(), key=lambda record: -(record.ended_at or 0))
    # Counted back from the last ending, so that Monday morning still shows Friday night.
    since = (ended[0].ended_at or 0) - _DAY_SECONDS if ended else 0.0
    failed = {record.id: record for record in jobs.store.failures(since)}
    others = [record for record in ended if record.id not in failed]

    counts = Counter(job["state"] for job in started) + Counter(queued=len(queued))
    return {
        "devices": [_device(jobs, gpu) for gpu in jobs.state.gpus.values()],
        "jobs": started + [_job(jobs, record) for record in (*failed.values(), *next_up, *others)],
        "counts": counts + Counter(jobs.store.outcomes(since)),
        "since": since,
    }


def _job(jobs: Jobs, record: Record) -> Message:
    job = jobs.state.running.get(record.id)
    entry = private_entry(jobs, record)
    return entry | {
        "command": entry["command"][:_COMMAND_CHARACTERS],
        "name": record.spec.name,
        "directory": record.spec.directory,
        "batch": record.spec.batch,
        "held_bytes": sum(job.held.values()) if job else None,
        "is_paused": bool(job and job.paused),
        "submitted_at": record.submitted_at,
        "started_at": record.submitted_at if record.kind == "guest" else record.started_at,
        "ended_at": record.ended_at,
    }


def _device(jobs: Jobs, gpu: Gpu) -> Message:
    held: Counter[int] = Counter()
    cached: Counter[int] = Counter()
    for key, process in jobs.state.processes.items():  # the jobs' own totals count nested ones twice
        shared_page, own_bytes = jobs.observer.shared_pages.get(key), process.held(gpu.uuid)
        held[process.reading.job] += own_bytes
        cached[process.reading.job] += (
            min(own_bytes, shared_page.cached_bytes().get(gpu.uuid, 0)) if shared_page else 0
        )
    return {
        "index": gpu.reading.index,
        "name": gpu.reading.name,
        "total_bytes": gpu.total_bytes or None,
        "free_bytes": gpu.free_bytes if gpu.total_bytes else None,
        "jobs": [
            {"id": number, "bytes": held[number], "cached_bytes": cached[number]} for number in sorted(+held)
        ],
        "foreign": _foreign(gpu),
    }


def _foreign(gpu: Gpu) -> list[Message]:
    """What lies beyond a set capacity is no part of the GPU, so the ballast that fills it is left out."""
    found = [(pid, foreign.listed.user, foreign.listed.bytes) for pid, foreign in gpu.foreign.items()]
    unlisted = [(None, None, gpu.unlisted_bytes)] if gpu.unlisted_bytes > gpu.noise_bytes else []
    shares, gone_bytes = [], gpu.gone_bytes
    for pid, user, count in sorted([*found, *unlisted], key=lambda share: -(share[2] or 0)):
        if count and gone_bytes:
            count, gone_bytes = max(0, count - gone_bytes), max(0, gone_bytes - count)
            if count < gpu.size_bytes // 100:
                continue
        shares.append({"pid": pid, "user": user, "bytes": count})
    return shares
