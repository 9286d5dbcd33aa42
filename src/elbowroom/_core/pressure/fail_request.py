"""Ends a wait badly, and says why: fails the call, or has the job run again."""

from __future__ import annotations

from elbowroom._core import dependencies, reasons
from elbowroom._core.state import NEVER, Process, State
from elbowroom._model.events import Action, Answer, Kind, Place, Request, Restart, Tell
from elbowroom._model.reasons import Code, Reason


def answer(process: Process, request: Request, *, go: bool) -> Answer:
    return Answer(process.reading.key, request.slot, request.question, go)


def _refusals(process: Process, request: Request) -> list[Answer]:
    """A parked process's wish stands for all of its calls."""
    calls = [request] if request.kind == Kind.FAILED else process.reading.requests
    return [
        answer(process, call, go=False) for call in calls if not call.answered and call.kind != Kind.REPORT
    ]


def fail(state: State, process: Process, request: Request, why: Reason, actions: list[Action]) -> None:
    actions += _refusals(process, request)
    if job := state.running.get(process.reading.job):
        job.wanted_bytes = max(job.wanted_bytes, job.held.get(request.gpu, 0) + request.bytes)
        job.failure = why
        actions.append(Tell(job.id, reasons.notice(job, why)))


def refuse(
    state: State, process: Process, request: Request, why: Reason | None, actions: list[Action]
) -> None:
    """Fail a call that waiting would not help. If it would fail alone too, do so as silently."""
    actions += _refusals(process, request)
    if why and (job := state.running.get(process.reading.job)):
        job.failure = why
        actions += reasons.tell_once(state, job, "refused", reasons.notice(job, why))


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
        why = reasons.holder_waits(state, process, request)
    elif shortfall <= awaiting + services or request.kind != Kind.FAILED:
        why = reasons.of_request(Code.BESIDE_SERVICE, state, process, request)
    elif shortfall <= awaiting + services + gpu.permanent_bytes:
        why = reasons.of_request(Code.BESIDE_UNLISTED, state, process, request)
    else:
        why = None
    refuse(state, process, request, why, actions)


def is_overdue(state: State, process: Process, request: Request) -> bool:
    job = state.running.get(process.reading.job)
    return (
        job is not None and job.spec.max_wait is not None and state.now - request.since >= job.spec.max_wait
    )


def time_out(state: State, process: Process, request: Request, actions: list[Action]) -> None:
    fail(state, process, request, reasons.of_request(Code.WAIT_TIMED_OUT, state, process, request), actions)


def sacrifice(
    state: State, process: Process, request: Request, actions: list[Action], deadlock: Reason
) -> None:
    job = state.running.get(process.reading.job)
    why = reasons.of_request(Code.DEADLOCK_RESTART, state, process, request, deadlock=deadlock)
    if job and _restart(state, process, why, actions):
        job.wanted_bytes = max(job.wanted_bytes, job.held.get(request.gpu, 0) + request.bytes)
    else:
        advice = Reason(Code.DECLARE_MORE if job and job.spec.declares_vram else Code.SIZE_IS_KNOWN)
        fail(state, process, request, Reason(Code.DEADLOCK, **why.fields, advice=advice), actions)


def _restart(state: State, process: Process, why: Reason, actions: list[Action]) -> bool:
    job = state.running[process.reading.job]
    if not job.spec.restartable or job.restart_asked_at != NEVER:
        return False
    job.restart_asked_at = state.now
    actions += [Tell(job.id, reasons.notice(job, why)), Restart(job.id)]
    return True


def mind_the_absent(state: State, actions: list[Action]) -> None:
    for process in state.processes.values():
        if process.reading.place == Place.RESIDENT or not (job := state.running.get(process.reading.job)):
            continue
        residency = reasons.residency(state, job, process)
        if job.reason is None:
            job.reason = residency
        elif job.reason.code is Code.STOPPED:
            job.reason = Reason(Code.SEVERAL, reasons=[residency, job.reason])
        if process.reading.place == Place.STRANDED and not job.has_lost_data:
            job.failure = Reason(Code.RESTORE_FAILED)
            _restart(state, process, Reason(Code.RESTORE_RESTART, failure=job.failure), actions)
