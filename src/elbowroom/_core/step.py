"""The core's one entry point."""

from __future__ import annotations

from elbowroom._core import accounting, estimates, reasons
from elbowroom._core.pressure import caches, cross_user_deadlock, preemption, waiters
from elbowroom._core.queue import admission
from elbowroom._core.state import Job, State
from elbowroom._model.events import (
    Action,
    Adopted,
    Ended,
    Event,
    Observed,
    ParkAsked,
    Submitted,
    Tell,
    UnparkAsked,
)
from elbowroom._model.reasons import Code, Reason

_MOST_HISTORIES = 1000


def step(state: State, event: Event) -> list[Action]:
    """Change `state` by one event. Only an observation starts or answers anyone: no decision is stale."""
    match event:
        case Observed():
            accounting.observe(state, event)
            actions, waiting = waiters.resolve(state)
            actions += cross_user_deadlock.resolve(state, waiting)
            actions += admission.admit(state)
            actions += preemption.park_by_hand(state) + preemption.park_idle(state, waiting)
            return actions + preemption.park_long_waiters(state, waiting) + caches.ask(state, waiting)
        case Submitted():
            state.history.update(event.history)
            state.queue[event.job] = Job(event.job, event.spec, state.now)
            state.arrivals.append((state.queue[event.job], event.waited_seconds))
        case Adopted():
            state.history.update(event.history)
            state.running[event.job] = Job(
                event.job, event.spec, state.now, running=True, gpus=event.gpus, peak_bytes=event.peak_bytes
            )
            state.arrivals.append((state.running[event.job], 0.0))
        case Ended():
            return _end(state, event)
        case ParkAsked():
            preemption.ask_by_hand(state, state.running[event.job])
        case UnparkAsked():
            preemption.summon(state, state.running[event.job])
    return []


def _end(state: State, event: Ended) -> list[Action]:
    state.queue.pop(event.job, None)
    job = state.running.pop(event.job, None)
    if job is None:
        return []
    if not job.was_parked:
        job.ram_peak_bytes = max(job.ram_peak_bytes, event.ram_bytes)
    complete = event.outcome == "finished" and event.watched
    actions: list[Action] = [*estimates.learn(state, job, complete=complete)]
    if len(state.history) > _MOST_HISTORIES:  # each submission brings its own again
        specs = [each.spec for each in (*state.running.values(), *state.queue.values())]
        keys = {key for spec in specs for key in (spec.exact_key, spec.family_key)}
        state.history = {key: runs for key, runs in state.history.items() if key in keys}
    if event.outcome == "failed" and job.spec.sizes_itself and job.had_company:
        actions.append(Tell(job.id, Reason(Code.SIZED_ITSELF, job=reasons.title(job))))
    return actions
