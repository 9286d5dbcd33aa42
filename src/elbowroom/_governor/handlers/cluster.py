"""Handles a Ray batch's requests: to each node's governor, and to the one that keeps its records."""

from __future__ import annotations

import dataclasses
import time

import msgspec

from elbowroom._base.errors import UserError
from elbowroom._base.visible_devices import visible_uuids
from elbowroom._core.queue import placement
from elbowroom._governor.connection import Connection
from elbowroom._governor.handlers.submit import spec_of
from elbowroom._governor.queue import resolution
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._model.events import GpusLent, HistoryLoaded
from elbowroom._model.reasons import from_text
from elbowroom._model.spec import Footprint
from elbowroom._protocol import requests, schema

_NOT_LENT = from_text("Ray has yet to lend it a GPU")


def identify_gpus(jobs: Jobs, client: Connection, request: requests.IdentifyGpus) -> dict[str, str]:
    """Return the UUID for each name. Ray names GPUs as CUDA_VISIBLE_DEVICES does."""
    jobs.observer.gpus.open()
    jobs.poll()
    state, names = jobs.state, request.names
    if not request.by_bus and len(state.gpus) > 1 and (fault := jobs.driver.check()):
        raise UserError(f"the GPU cannot be used: {fault}")
    ordered = [uuid for uuid in jobs.driver.order(by_bus=request.by_bus) if uuid in state.gpus]
    found = {name: uuid for name in names for uuid in visible_uuids(ordered, name)}
    if missing := [name for name in names if name not in found]:
        raise UserError(
            f"Ray counts a GPU {missing[0]}, but {len(ordered) or 'none'} can be used;"
            " see `elbowroom doctor` there, and the --num-gpus of its `ray start`"
        )
    return found


def check_fit(jobs: Jobs, client: Connection, request: requests.CheckFit) -> schema.Fits:
    jobs.poll()
    state = jobs.state
    lent, has_all = request.gpus, request.has_all
    sizes = [gpu.size_bytes for uuid, gpu in state.gpus.items() if uuid in lent or not has_all]
    fits = []
    for description in request.jobs:
        fit = _fit(jobs, description, lent, request.batch)
        # Those that Ray has yet to lend may do better.
        if not has_all and "refusal" not in (with_all := _fit(jobs, description, None, request.batch)):
            most_bytes = max((state.gpus[uuid].size_bytes for uuid in lent), default=0)
            if "refusal" in fit or most_bytes < min(with_all["may_take_bytes"], max(sizes, default=0)):
                fit = with_all | {"obstacle": _NOT_LENT, "may_queue": False}
        elif not has_all:
            fit = with_all
        fits.append(fit)
    return {"verdicts": fits, "gpu_bytes": max(sizes, default=0)}


def _fit(jobs: Jobs, description: schema.Submission, gpus: list[str] | None, batch: int) -> schema.Fit:
    state = jobs.state
    spec = dataclasses.replace(spec_of(description), after=(), batch=batch)
    asked = description["placement"] | {"variable": None if gpus is None else ",".join(gpus)}
    try:
        spec = resolution.resolve(state, spec, cuda_order=list(state.gpus), **asked)
    except UserError as refusal:
        return {"refusal": str(refusal)}
    obstacle, most_bytes = placement.preview(state, spec, jobs.store.history(spec))
    if obstacle and obstacle.is_permanent:
        return {"refusal": str(obstacle.reason)}
    return {
        "obstacle": obstacle.reason if obstacle else None,
        "may_queue": True,
        "may_take_bytes": most_bytes,
    }


def allow_gpus(jobs: Jobs, client: Connection, request: requests.AllowGpus) -> None:
    jobs.apply(GpusLent(request.job, request.gpus))
    if job := jobs.state.queue.get(request.job):
        jobs.live[job.id].record.spec = job.spec


def get_footprints(jobs: Jobs, client: Connection, request: requests.GetFootprints) -> requests.Footprints:
    return {key: list(map(vars, jobs.store.footprints(key))) for key in request.keys}


def add_footprints(jobs: Jobs, client: Connection, request: requests.AddFootprints) -> None:
    for key, runs in request.footprints.items():
        known = jobs.store.footprints(key)
        for footprint in msgspec.convert(runs, list[Footprint]):
            if footprint not in known:
                jobs.store.learn(key, footprint)
        if key in jobs.state.history:
            jobs.apply(HistoryLoaded({key: jobs.store.footprints(key)}))


def update_remote(jobs: Jobs, client: Connection, request: requests.UpdateRemote) -> None:
    if (live := jobs.live.get(request.job)) and live.record.owner == client.identity:
        record = live.record
        vars(record).update(request.changes)
        record.started_at = None if record.state == "queued" else record.started_at or time.time()
        jobs.store.save(record)
