"""Ends a wait badly, and says why: fails the call, or has the job run again."""

from __future__ import annotations

from elbowroom._core import dependencies, reasons
from elbowroom._core.state import NEVER, Process, State
from elbowroom._model.events import Action, Answer, FailureCode, Kind, Place, Request, Restart, Tell


def answer(process: Process, request: Request, *, go: bool) -> Answer:
    return Answer(process.reading.key, request.slot, request.question, go)


def _refusals(process: Process, request: Request) -> list[Answer]:
    """A parked process's wish stands for all of its calls."""
    calls = [request] if request.kind == Kind.FAILED else process.reading.requests
    return [
        answer(process, call, go=False) for call in calls if not call.answered and call.kind != Kind.REPORT
    ]


def fail(state: State, process: Process, request: Request, text: str, actions: list[Action]) -> None:
    actions += _refusals(process, request)
    if job := state.running.get(process.reading.job):
        job.wanted_bytes = max(job.wanted_bytes, job.held.get(request.gpu, 0) + request.bytes)
        job.failure, job.failure_code = text, None
        actions.append(Tell(job.id, f"{reasons.title(job)} {text}"))


def refuse(
    state: State,
    process: Process,
    request: Request,
    why: str | None,
    actions: list[Action],
    code: FailureCode | None = None,
) -> None:
    """Fail a call that waiting would not help. If it would fail alone too, do so as silently."""
    actions += _refusals(process, request)
    if why and (job := state.running.get(process.reading.job)):
        job.failure, job.failure_code = why, code
        actions += reasons.tell_once(state, job, "refused", f"{reasons.title(job)} {why}")


def refuse_hopeless(
    state: State, process: Process, request: Request, releasable_bytes: int, actions: list[Action]
) -> None:
    """Fail a request that exceeds all that could be released, and name whatever it would fit without."""
    gpu = state.gpus[request.gpu]
    ours = sum(other.held(gpu.uuid) for other in state.processes.values() if other is not process)
    awaiting = dependencies.bytes_awaiting(state, process, gpu)
    shortfall = max(1, request.bytes - gpu.reading.free_bytes - releasable_bytes)
    services = max(0, ours + gpu.releasable_bytes - awaiting - releasable_bytes)
    if shortfall <= awaiting:
        why = reasons.awaited_by_holder(state, process, request)
        refuse(state, process, request, why, actions, "dependency")
    elif shortfall <= awaiting + services or request.kind != Kind.FAILED:
        refuse(state, process, request, reasons.beside_service(state, process, request), actions)
    elif shortfall <= awaiting + services + gpu.permanent_bytes:
        refuse(state, process, request, reasons.beside_unlisted(state, process, request), actions, "unlisted")
    else:
        refuse(state, process, request, None, actions)


def is_overdue(state: State, process: Process, request: Request) -> bool:
    job = state.running.get(process.reading.job)
    return (
        job is not None and job.spec.max_wait is not None and state.now - request.since >= job.spec.max_wait
    )


def sacrifice(state: State, process: Process, request: Request, actions: list[Action], knot: str) -> None:
    job = state.running.get(process.reading.job)
    if job and _restart(state, process, reasons.restarting(state, request, knot), actions):
        job.wanted_bytes = max(job.wanted_bytes, job.held.get(request.gpu, 0) + request.bytes)
    else:
        fail(state, process, request, reasons.deadlock(state, process, request, knot), actions)


def _restart(state: State, process: Process, text: str, actions: list[Action]) -> bool:
    job = state.running[process.reading.job]
    if not job.spec.restartable or job.restart_asked_at != NEVER:
        return False
    job.restart_asked_at = state.now
    actions += [Tell(job.id, f"{reasons.title(job)} {text}"), Restart(job.id)]
    return True


def mind_the_absent(state: State, actions: list[Action]) -> None:
    for process in state.processes.values():
        if process.reading.place == Place.RESIDENT or not (job := state.running.get(process.reading.job)):
            continue
        whereabouts = reasons.whereabouts(state, job, process)
        job.reason = (
            f"{whereabouts}; {job.reason}" if job.reason == reasons.STOPPED else job.reason or whereabouts
        )
        if process.reading.place == Place.STRANDED and job.failure != reasons.STRANDED:
            job.failure = reasons.STRANDED
            _restart(state, process, f"{reasons.STRANDED} It is run again from the start, alone.", actions)
