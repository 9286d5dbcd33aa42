"""The core's one entry point."""

from __future__ import annotations

from dataclasses import replace

from elbowroom._core import accounting, estimates, notices
from elbowroom._core.job import QueuedJob, RunningJob
from elbowroom._core.pressure import caches, cross_user_deadlock, manual_parking, preemption, waiters
from elbowroom._core.queue import admission
from elbowroom._core.state import State
from elbowroom._model import events
from elbowroom._model.actions import Action, DependencyFailed, Enqueued

_MOST_HISTORIES = 1000


def step(state: State, event: events.Event) -> list[Action]:
    """Apply one event to `state`, and return what the governor has to do.

    Only an observation starts a job or answers a call, so no decision rests on stale readings.
    """
    match event:
        case events.Observed():
            return _observe(state, event)
        case events.Submitted(now, number, spec, awaited):
            state.pending.track(number, spec)
            state.pending.add(number, now, awaited)
        case events.RefillAsked(with_detached):
            released = sorted(state.pending.release(with_detached=with_detached))
            return [_enqueue(state, QueuedJob(*each)) for each in released]
        case events.HistoryLoaded(history):
            state.history.update(history)
        case events.Adopted(now, number, spec, gpus, peak_bytes):
            state.pending.track(number, spec)
            state.running[number] = RunningJob(number, spec, now, gpus=gpus, peak_bytes=peak_bytes)
        case events.LaunchFailed(now, number):
            state.running.pop(number, None)
            state.pending.add(number, now, {})
        case events.Restarted(now, number, alone):
            job = state.running[number]
            spec = replace(job.spec, allowed=job.gpus)
            spec = replace(spec, alone=True, restartable=False) if alone else spec
            actions = _end_run(state, events.Ended(now, number, "failed"))
            return [*actions, _enqueue(state, QueuedJob(number, spec, now))]
        case events.Ended(now, number, outcome):
            state.queue.pop(number, None)
            cancelled = state.pending.remove(number, now, succeeded=outcome == "finished")
            return _end_run(state, event) + [DependencyFailed(each, number) for each in cancelled]
        case events.ParkAsked(number):
            manual_parking.park(state, state.running[number])
        case events.UnparkAsked(number):
            manual_parking.unpark(state, state.running[number])
        case events.CapacityOffered(capacity_bytes) if not state.jobs:  # they were admitted by the old one
            state.capacity_bytes = capacity_bytes
        case events.GpusLent(number, gpus) if number in state.queue:
            admission.allow(state, state.queue[number], gpus)
    return []


def _observe(state: State, seen: events.Observed) -> list[Action]:
    """Serve the running jobs first, then start queued ones, and then make room for those that still wait."""
    accounting.observe(state, seen)
    actions, waiting = waiters.resolve(state)
    actions += cross_user_deadlock.resolve(state, waiting)
    actions += admission.admit(state)
    manual_parking.cancel_impossible(state)
    actions += preemption.preempt(state, waiting)
    return actions + caches.ask(state, waiting) + notices.of_bypasses(state)


def _enqueue(state: State, job: QueuedJob) -> Enqueued:
    state.queue[job.id] = job
    return Enqueued(job.id)


def _end_run(state: State, event: events.Ended) -> list[Action]:
    """Remove the job from the running ones, if it is there, and learn its footprint."""
    job = state.running.pop(event.job, None)
    if job is None:
        return []
    if not job.has_moved:
        job.ram_peak_bytes = max(job.ram_peak_bytes, event.ram_bytes)
    complete = event.outcome == "finished" and event.watched
    actions: list[Action] = [*estimates.learn(state, job, complete=complete)]
    if len(state.history) > _MOST_HISTORIES:  # a job's history is loaded again when it joins the queue
        keys = {key for each in state.jobs for key in (each.spec.exact_key, each.spec.family_key)}
        state.history = {key: runs for key, runs in state.history.items() if key in keys}
    return actions
