"""The words for why a job waits, or was failed."""

from __future__ import annotations

from elbowroom._base.sizes import size as size
from elbowroom._core import dependencies
from elbowroom._core.estimates import Estimate
from elbowroom._core.pressure import parkability
from elbowroom._core.state import MIB, NEVER, Foreign, Gpu, Job, Process, State
from elbowroom._core.wait_causes import Code, Holdup
from elbowroom._model.events import Kind, Motive, Place, Request, Tell

REPEAT_SECONDS = 300.0  # a job that waits at every step must not fill its log with us
NAMED_HOLDERS = 4
STOPPED = "its command is stopped; `fg` or `kill -CONT` continues it"
STRANDED = "lost its GPU data, since it could not be brought back after it was parked."


def title(job: Job) -> str:
    return f"job {job.id} ({job.spec.label or job.spec.name})"


def who(state: State, process: Process) -> str:
    """A job with several processes on the GPU, such as a notebook server, is too broad a name."""
    job = state.running.get(process.reading.job)
    if job is None:
        return f"pid {process.reading.pid}"
    return title(job) if len(state.members(job)) == 1 else f"pid {process.reading.pid} of {title(job)}"


def gpu_name(gpu: Gpu) -> str:
    return f"GPU {gpu.reading.index}"


def stranger(foreign: Foreign) -> str:
    listed = foreign.listed
    if listed.display:
        whose = "a display"
    elif listed.mine:
        whose = "not started through elbowroom"
    else:
        whose = f"another user's: {listed.user}" if listed.user else "perhaps another user's"
    return f"pid {listed.pid} ({whose})"


def tell_once(state: State, job: Job, kind: str, text: str, holdup: Holdup | None = None) -> list[Tell]:
    """Tell the user when a kind of wait begins or gets a new holdup, unless that was said lately."""
    job.waits_for = kind
    key = f"{kind}:{holdup.code.name}" if holdup else kind
    is_known = kind == job.waited_for and key in job.told_at
    if is_known or state.now - job.told_at.get(key, NEVER) < REPEAT_SECONDS:
        return []
    job.told_at[key] = state.now
    return [Tell(job.id, text)]


def holders(state: State, gpu: Gpu, waiter: Process | None = None) -> str:
    shares: dict[str, int] = {}
    for process in state.processes.values():
        job = state.running.get(process.reading.job)
        if process is waiter:
            continue
        if job is None or (waiter and waiter.reading.job == job.id):
            name = f"pid {process.reading.pid} ({'in the same job' if job else 'left by an earlier job'})"
        else:
            name = title(job) + ", which is stopped," * (job.id in state.stopped)
        shares[name] = shares.get(name, 0) + process.held(gpu.uuid)
    if not gpu.has_only_ballast:
        shares.update((stranger(foreign), foreign.bytes) for foreign in gpu.foreign.values())
        if gpu.unlisted_bytes > gpu.noise_bytes:
            shares["something that NVML does not list"] = gpu.unlisted_bytes
    largest = sorted((item for item in shares.items() if item[1]), key=lambda item: -item[1])
    parts = [f"{name} holds {size(held)}" for name, held in largest[:NAMED_HOLDERS]]
    if rest := largest[NAMED_HOLDERS:]:
        parts.append(f"{len(rest)} more hold {size(sum(held for _, held in rest))}")
    return "; ".join(parts)


def no_room(state: State, gpu: Gpu, estimate: Estimate, need: int, available: int) -> str:
    needs = {
        "declared": f"it needs {size(need)}",
        "exact": f"it took {size(estimate.bytes)} before",
        "family": f"runs of the same program took about {size(estimate.bytes)} (--vram overrides that)",
        "none": f"a job of unknown size starts with {size(need)} (--vram overrides that)",
    }[estimate.basis]
    parts = [held] if (held := holders(state, gpu)) else []
    if (kept := gpu.free_bytes - max(available, 0)) >= MIB:
        parts.append(f"{size(kept)} is kept for those that may still grow")
    return f"{needs}, and {gpu_name(gpu)} has room for {size(available)}" + (
        f": {'; '.join(parts)}" if parts else ""
    )


def cleared_for(what: str, other: Job, job: Job) -> str:
    why = "has a higher priority" if other.spec.priority > job.spec.priority else "has waited longer"
    return f"{what} is being cleared for {title(other)}, which {why}"


def not_started(job: Job, why: str, *, for_good: bool) -> str:
    return f"{title(job)} {'cannot start' if for_good else 'gave up after --max-wait'}: {why}"


def _wish(state: State, request: Request) -> str:
    where = f" at {request.where}" if request.where else ""
    what = f"{size(request.bytes) if request.bytes else 'memory'} on {gpu_name(state.gpus[request.gpu])}"
    return what + (where if request.kind == Kind.FAILED else " to come back into")


def _others(state: State, process: Process, request: Request) -> str:
    nobody = (
        "a process that is ending holds it" if request.kind == Kind.FAILED else "it is kept for another job"
    )
    return holders(state, state.gpus[request.gpu], process) or nobody


def _condition(holdup: Holdup) -> str:
    """Return a sentence that says what has to happen for the wait to end, and what the user can do."""
    name, number = (title(holdup.job), holdup.job.id) if holdup.job else ("", 0)
    frees = f"It goes on only if {name} frees memory or ends"
    limit = "--max-wait limits such waits"
    unlisted = "It goes on only if the unlisted memory is freed"
    return {
        Code.STOPPED: f"It goes on only once {name} is continued (`fg` or `kill -CONT`) or cancelled",
        Code.PARKED_BY_HAND: f"With --alone, {name} keeps its GPU while parked: `elbowroom unpark {number}`",
        Code.UNPARKABLE: f"{frees}, since that job cannot be parked ({holdup.obstacle}); {limit}",
        Code.NEVER_IDLE: f"{frees}, since that job has --idle-after never; or `elbowroom park {number}`",
        Code.ALONE: f"It goes on only when {name} ends; if that job is stuck, `elbowroom cancel {number}`",
        Code.SAME_JOB: f"It goes on only if another process of this job frees memory or ends; {limit}",
        Code.FOREIGN: f"It goes on only if a process outside Elbowroom frees memory or ends; {limit}",
        Code.UNLISTED: f"{unlisted}. If that stays idle for {holdup.seconds:g} s, the call fails"
        if holdup.seconds
        else f"{unlisted}: look for its owner with nvidia-smi, outside any container; {limit}",
        Code.MARGIN: "A restore that finds no room loses its data, so it also waits for a margin:"
        " until others on the GPU free memory or, as a rule, have been idle for a minute",
    }[holdup.code]


def with_holdup(reason: str, holdup: Holdup | None) -> str:
    return f"{reason}. {_condition(holdup)}" if holdup else reason


def waiting(state: State, process: Process, request: Request, holdup: Holdup | None) -> str:
    return with_holdup(f"waiting for {_wish(state, request)}: {_others(state, process, request)}", holdup)


def waiting_notice(state: State, job: Job, process: Process, request: Request, holdup: Holdup | None) -> str:
    outlook = _condition(holdup) if holdup else "It goes on by itself when there is room"
    return (
        f"{title(job)} is waiting for {_wish(state, request)}.\n"
        f"  {_others(state, process, request)}. {outlook}."
    )


def beside_unlisted(state: State, process: Process, request: Request) -> str:
    return (
        f"has no room beside unlisted memory, so its request for {_wish(state, request)} fails as out of"
        f" memory.\n  {_others(state, process, request)}. That memory is idle, so it is taken for a"
        " display's. Ask for less, or close what nvidia-smi shows outside any container."
    )


def awaited_by_holder(state: State, process: Process, request: Request) -> str:
    gpu = state.gpus[request.gpu]
    holders = [
        f"{who(state, other)} waits for it, and cannot be parked: {parkability.obstacle(state, other)}"
        for other in state.processes.values()
        if other.held(gpu.uuid) and dependencies.holds_for_good(state, other, process)
    ]
    holders += [
        f"{stranger(foreign)} waits for it"
        for foreign in gpu.foreign.values()
        if process.reading.job in foreign.surely_awaits
    ]
    return (
        f"needs memory whose holder waits for it, so its request for {_wish(state, request)} fails as out of"
        f" memory.\n  {_others(state, process, request)}. {'; '.join(holders[:NAMED_HOLDERS])}.\n"
        "  That is a deadlock. Run one after the other, with a file in place of any pipe between them,"
        " or have the holder free its memory first."
    )


def gave_up(state: State, process: Process, request: Request) -> str:
    return (
        f"gave up waiting for {_wish(state, request)} after --max-wait,"
        " so that call fails as out of memory.\n"
        f"  {_others(state, process, request)}. Run it again with a longer --max-wait, or with --alone."
    )


def beside_service(state: State, process: Process, request: Request) -> str:
    return (
        f"has no room beside a service, so its request for {_wish(state, request)} fails as out of memory.\n"
        f"  {_others(state, process, request)}. A service is never waited for: stop it, or use another GPU."
    )


def refused_with_room(state: State, request: Request) -> str:
    free = size(state.gpus[request.gpu].reading.free_bytes)
    return (
        f"was repeatedly refused {_wish(state, request)} with {free} free,"
        " so that call fails as out of memory.\n  If it works on an empty GPU, run it with --alone."
    )


def knot(state: State, process: Process, request: Request) -> str:
    in_the_way = (other for other in state.processes.values() if other.held(request.gpu))
    ties = [
        f"{who(state, other)} cannot be parked: {why}"
        for other in in_the_way
        if (why := parkability.obstacle(state, other))
    ]
    return (
        f"  It holds {size(process.held(request.gpu))}; {_others(state, process, request)}."
        " None of those that could make room can go on, and this is the youngest.\n"
        f"  {'; '.join(ties[:NAMED_HOLDERS]) or 'Parking would not make enough room'}."
    )


def standoff(state: State, process: Process, request: Request) -> str:
    return (
        f"  It holds {size(process.held(request.gpu))}; {_others(state, process, request)}."
        " Those are another governor's jobs, and wait for this one in turn.\n"
        f"  It cannot be parked: {parkability.obstacle(state, process) or 'there is too little host RAM'}."
    )


def deadlock(state: State, process: Process, request: Request, knot: str) -> str:
    job = state.running.get(process.reading.job)
    again = (
        "with a larger --vram, or none"
        if job and job.spec.declares_vram
        else "and it will queue for the size now known"
    )
    return (
        f"is in a deadlock, so its request for {_wish(state, request)} fails as out of memory.\n"
        f"{knot}\n"
        f"  Run it again {again}. Or use --restartable, or --alone."
    )


def restarting(state: State, request: Request, knot: str) -> str:
    return f"is in a deadlock over {_wish(state, request)}, so it is run again from the start, alone.\n{knot}"


def parking(state: State, job: Job, process: Process, why: str) -> str:
    then = {
        Motive.BY_HAND: f"`elbowroom unpark {job.id}` brings it back",
        Motive.IDLE: "It comes back at its next CUDA call, once there is room",
    }.get(process.motive, "It comes back when there is room")
    held = size(sum(map(process.held, parkability.gpus_of(process))))
    return f"{who(state, process)} is being parked {why}.\n  Its {held} goes to host RAM. {then}."


def whereabouts(state: State, job: Job, process: Process) -> str:
    which = (
        "" if len(state.members(job)) == 1 or (job.away and job.paused) else f"pid {process.reading.pid}: "
    )
    if process.reading.place != Place.PARKED:
        moves = {Place.LEAVING: "moving to host RAM", Place.RETURNING: "coming back to the GPU"}
        return which + moves.get(process.reading.place, STRANDED.rstrip("."))
    until = f"`elbowroom unpark {job.id}`" if process.motive == Motive.BY_HAND else "its next CUDA call"
    return f"{which}in host RAM until {until}"


def interrupted(state: State, process: Process, request: Request) -> str:
    return (
        f"was interrupted while parked, with no room to come back into: {_others(state, process, request)}.\n"
        "  So that it can take the signal, its CUDA calls fail as out of memory for a second."
    )


def sized_itself(job: Job) -> str:
    return (
        f"{title(job)} failed on a GPU that others were using. It sizes itself by free memory rather than"
        " wait for more: if memory was the cause, run it with --alone or --vram."
    )
