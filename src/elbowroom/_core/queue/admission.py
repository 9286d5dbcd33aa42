"""Who leaves the queue, and for which GPUs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from operator import attrgetter

from elbowroom._core import capacity, dependencies, estimates, reasons, wait_causes
from elbowroom._core.capacity import FREE_OVERTAKES
from elbowroom._core.queue import prestart
from elbowroom._core.state import Gpu, Job, State
from elbowroom._model.events import Action, GiveUp, Start
from elbowroom._model.reasons import Code, Reason

LOOKAHEAD = 16  # jobs of one batch that may be passed over; the rest wait their turn
UNSEEN_SECONDS = 0.5  # a job this young does not show in the CPU load yet
SATURATED = 0.9
CPU_PATIENCE_SECONDS = 15.0
CPU_NOTICE_SECONDS = 3.0  # a shorter wait for the CPU is only the pacing of starts


@dataclass(frozen=True)
class Obstacle:
    kind: str
    reason: Reason
    for_good: bool = False

    @property
    def text(self) -> str:  # TRANSITIONAL
        return self.reason


NOT_ITS_TURN = Obstacle("turn", Reason(Code.OLDER_IN_BATCH))


def admit(state: State) -> list[Action]:
    actions: list[Action] = []
    waiting: list[Job] = []
    passed_over: Counter[int | None] = Counter()
    full_batches: set[int | None] = set()
    queue = sorted(state.queue.values(), key=attrgetter("rank"))
    for job in queue:
        spec, job.waited_for, job.waits_for, job.lacks = job.spec, job.waits_for, "", {}
        placed: tuple[str, ...] | Obstacle
        if job.id in state.stopped:  # it would keep room that it cannot use
            job.reason, job.reserved = Reason(Code.STOPPED), ()
            continue
        if spec.batch is not None and passed_over[spec.batch] >= LOOKAHEAD:
            placed = NOT_ITS_TURN
        elif spec.batch in full_batches or _batch_is_full(state, job):
            full_batches.add(spec.batch)
            job.reason = Reason(Code.BATCH_JOB_LIMIT, count=spec.batch_jobs)
            job.since = state.now  # --max-wait is not for that
            continue
        else:
            placed = place(state, job, waiting)
        if not isinstance(placed, Obstacle):
            actions.append(_start(state, job, placed, waiting))
        elif placed.for_good or (spec.max_wait is not None and state.now - job.since >= spec.max_wait):
            del state.queue[job.id]
            code = Code.CANNOT_START if placed.for_good else Code.QUEUE_TIMED_OUT
            actions.append(GiveUp(job.id, Reason(code, job=reasons.title(job), why=placed.reason)))
        else:
            job.reason = placed.reason
            if placed is not NOT_ITS_TURN:
                passed_over[spec.batch] += 1
                waiting.append(job)
                if job.overtaken >= FREE_OVERTAKES or spec.priority > queue[-1].spec.priority:
                    _reserve(state, job)
                outlook = wait_causes.of_turn(state, job)
                job.waits_for, job.reason = placed.kind, reasons.with_outlook(placed.reason, outlook)
                if placed.kind == "cpu" and state.now - job.since < CPU_NOTICE_SECONDS:
                    continue
                notice = Reason(Code.QUEUED, job=reasons.title(job), why=job.reason)
                actions += reasons.tell_once(state, job, placed.kind, notice, outlook)
    return actions


def _start(state: State, job: Job, gpus: tuple[str, ...], older: list[Job]) -> Start:
    for other in older:
        if other.waits_for in ("ram", "cpu") or not set(gpus).isdisjoint(other.spec.allowed):
            other.overtaken += 1
    for other in state.running.values():
        other.overtaken += other.away and other.blocked and not set(gpus).isdisjoint(other.gpus)
    state.running[job.id] = state.queue.pop(job.id)
    job.running, job.gpus, job.since = True, gpus, state.now
    job.reason, job.waits_for, job.reserved, job.lacks = None, "", (), {}
    return Start(job.id, gpus)


def _batch_mates(state: State, job: Job) -> list[Job]:
    return [other for other in state.running.values() if other.spec.batch == job.spec.batch]


def _batch_gpus(state: State, job: Job) -> set[str]:
    """The GPUs that count against its --max-gpus."""
    return {uuid for mate in _batch_mates(state, job) for uuid in mate.gpus} if job.spec.batch_gpus else set()


def _batch_is_full(state: State, job: Job) -> bool:
    return job.spec.batch_jobs is not None and len(_batch_mates(state, job)) >= job.spec.batch_jobs


def _allowed(state: State, job: Job) -> list[Gpu]:
    return [state.gpus[uuid] for uuid in job.spec.allowed if uuid in state.gpus]


def _need(state: State, job: Job, gpu: Gpu) -> int:
    """Sizes are hints, so none keeps a job from a GPU that has all it ever will."""
    return min(estimates.vram_to_start(estimates.vram(state, job, gpu), gpu), capacity.ever(state, job, gpu))


def place(state: State, job: Job, older: list[Job]) -> tuple[str, ...] | Obstacle:
    # An older job that waits for our ancestor to end would wait for us in turn.
    older = [other for other in older if job.spec.parent in (None, other.spec.parent)]
    gpus = _choose_gpus(state, job, older)
    job.early = False
    if isinstance(gpus, Obstacle) and not older and (gpu := prestart.gpu_for(state, job)):
        job.early, gpus = True, (gpu.uuid,)
    if not isinstance(gpus, Obstacle):
        job.lacks = {}
    return gpus if isinstance(gpus, Obstacle) else _host_obstacle(state, job, older) or gpus


def _choose_gpus(state: State, job: Job, older: list[Job]) -> tuple[str, ...] | Obstacle:
    count = job.spec.num_gpus
    if not count:
        return ()
    allowed = _allowed(state, job)
    if len(allowed) < count:
        # After a reboot the driver may come late, and nobody is there to submit a detached job again.
        return Obstacle("gone", Reason(Code.GPU_GONE), for_good=not job.spec.ticket)
    largest = max(estimates.vram(state, job, gpu).bytes for gpu in allowed)
    large_enough = [gpu for gpu in allowed if gpu.total_bytes >= largest]
    if job.spec.vram_fraction or len(large_enough) < count:
        large_enough = allowed
    found = {gpu.uuid: _gpu_obstacle(state, job, gpu, older) for gpu in large_enough}
    usable = [gpu for gpu in large_enough if found[gpu.uuid] is None]
    in_use, limit = _batch_gpus(state, job), job.spec.batch_gpus or len(state.gpus)
    if len(usable) > 1:
        usable.sort(key=lambda gpu: _preference(state, job, gpu))
    chosen: list[str] = []
    for gpu in usable:
        if len(chosen) < count and len({*in_use, *chosen, gpu.uuid}) <= limit:
            chosen.append(gpu.uuid)
    if len(chosen) == count:
        return tuple(uuid for uuid in job.spec.allowed if uuid in chosen)

    obstacles = [obstacle for obstacle in found.values() if obstacle]
    if len(usable) >= count:
        obstacles.append(Obstacle("limit", Reason(Code.BATCH_GPU_LIMIT, count=job.spec.batch_gpus)))
    why = Reason(
        Code.ON_EACH_GPU, count=count if count > 1 else None, obstacles=[each.reason for each in obstacles]
    )
    for_good = len(found) - sum(obstacle.for_good for obstacle in obstacles) < count
    return Obstacle(obstacles[0].kind, why, for_good)


def _preference(state: State, job: Job, gpu: Gpu) -> tuple[bool, int, int]:
    """Away from other people; then the fewest jobs, since they share its cores too; then the most room."""
    others = capacity.neighbours(state, job, gpu)
    strangers = any(not foreign.listed.mine for foreign in capacity.foreigners(gpu))
    return (
        strangers,
        len(others) + len(capacity.foreigners(gpu)),
        -capacity.now(state, gpu, others, estimates.likely_claim),
    )


def _fixed_obstacle(state: State, job: Job, gpu: Gpu) -> Obstacle | None:
    """What the end of our other jobs would not remove."""
    index, nested = gpu.reading.index, job.spec.parent is not None
    for foreign in capacity.foreigners(gpu):
        if gpu.reading.mode == "exclusive":
            return Obstacle(
                "taken", Reason(Code.EXCLUSIVE_MODE, gpu=index, process=reasons.foreign_process(foreign))
            )
        if not (foreign.listed.mine or job.spec.share or nested):
            return Obstacle(
                "stranger", Reason(Code.OTHER_USER, gpu=index, process=reasons.foreign_process(foreign))
            )
    for other in capacity.neighbours(state, job, gpu):
        if not other.spec.service or nested:
            continue
        declared = estimates.vram(state, job, gpu)
        too_large = declared.basis == "declared" and declared.bytes > capacity.ever(state, job, gpu)
        if too_large or job.wants_whole(gpu) or other.wants_whole(gpu):
            why = Reason(Code.SERVICE_LEAVES_NO_ROOM, job=reasons.title(other), gpu=index)
            return Obstacle("service", why, for_good=True)
    return None


def _gpu_obstacle(state: State, job: Job, gpu: Gpu, older: list[Job]) -> Obstacle | None:
    if obstacle := _fixed_obstacle(state, job, gpu):
        return obstacle
    if capacity.must_go_next(state, job, gpu):
        return None
    index, others = gpu.reading.index, capacity.neighbours(state, job, gpu)
    if job.spec.parent is not None:
        if not any(other.spec.parent == job.spec.parent and not other.spec.service for other in others):
            return None  # the parent was admitted for this, and is waiting for it
    elif gpu.blocked:
        return Obstacle("blocked", Reason(Code.RUNNING_JOB_BLOCKED, gpu=index))
    for other in others:
        if other.wants_whole(gpu) or job.wants_whole(gpu):
            job.lacks[gpu.uuid] = gpu.total_bytes
            code = Code.GPU_TAKEN if other.wants_whole(gpu) else Code.NEEDS_WHOLE_GPU
            return Obstacle("taken", Reason(code, job=reasons.title(other), gpu=index))

    estimate, need = estimates.vram(state, job, gpu), _need(state, job, gpu)
    claim = estimates.firm_claim if estimate.basis == "declared" else estimates.likely_claim
    need -= capacity.in_common(state, job, gpu, others, claim, need)
    available = capacity.now(state, gpu, others, claim)
    if need > max(available, 0):
        job.lacks[gpu.uuid] = min(need - available, gpu.total_bytes - 1)
        return Obstacle("memory", reasons.no_room(state, gpu, estimate, need, available))
    for other in older:
        if gpu.uuid in other.reserved and _would_delay(state, job, other, gpu):
            return Obstacle("older", reasons.cleared_for(Reason(Code.GPU, gpu=index), other, job))
    return None


def _would_delay(state: State, job: Job, older: Job, gpu: Gpu) -> bool:
    """Whether the older job would still lack room when everything older than it has ended."""
    if older.wants_whole(gpu) or job.wants_whole(gpu):
        return True
    younger = sum(
        estimates.likely_claim(state, other, gpu)
        for other in state.jobs_on(gpu)
        if other.id > older.id or (other.spec.priority < older.spec.priority and other.since >= older.since)
    )
    return younger + _need(state, job, gpu) + _need(state, older, gpu) > capacity.once_ours_end(
        state, older, gpu
    )


def _reserve(state: State, job: Job) -> None:
    hopeful = [
        gpu
        for gpu in _allowed(state, job)
        if not _fixed_obstacle(state, job, gpu)
        and _need(state, job, gpu) <= capacity.once_ours_end(state, job, gpu)
    ]
    # It keeps the GPUs that it chose before: if it hopped to whichever is emptiest, none would drain.
    in_use = _batch_gpus(state, job)
    hopeful.sort(
        key=lambda gpu: (
            gpu.uuid not in in_use,
            gpu.uuid not in job.reserved,
            -gpu.total_bytes,
            len(state.jobs_on(gpu)),
        )
    )
    enough = len(hopeful) >= job.spec.num_gpus
    job.reserved = tuple(gpu.uuid for gpu in hopeful[: job.spec.num_gpus]) if enough else ()


def _host_obstacle(state: State, job: Job, older: list[Job]) -> Obstacle | None:
    spec, host = job.spec, state.host
    ancestors = {ancestor.id for ancestor in state.ancestors(spec)}
    others = [
        other
        for other in state.running.values()
        if other.id not in ancestors and (spec.parent is None or other.spec.parent == spec.parent)
    ]
    mortal = [other for other in others if not other.spec.service]
    if not job.partners.isdisjoint(state.running) and all(
        dependencies.is_held_up(state, each) for each in mortal
    ):
        return None
    declared = spec.declares_vram or bool(spec.ram_bytes)
    for other in older:
        goes_first = other.overtaken >= FREE_OVERTAKES or other.spec.priority > spec.priority
        if mortal and other.waits_for == "ram" and goes_first:
            return Obstacle("older", reasons.cleared_for(Reason(Code.HOST_RAM), other, job))

    if spec.ram_bytes or (mortal and not declared):
        need = spec.ram_bytes or max(estimates.ram(state, job).bytes, host.total_bytes // 32)
        to_come = capacity.still_to_take(
            others, lambda other: estimates.ram_claim(state, other, firm=declared) - other.ram_bytes
        )
        available = host.available_bytes - to_come
        # The kernel and the desktop never leave all of it free, so a near miss on an idle host is a fit.
        if need > available and (mortal or (spec.parent is None and available < host.total_bytes * 0.8)):
            return Obstacle("ram", Reason(Code.NO_RAM, need_bytes=need, available_bytes=available))
    if not declared and job.overtaken < FREE_OVERTAKES and _waits_for_cpu(state, job, mortal):
        return Obstacle("cpu", Reason(Code.CPU_BUSY, cores=host.cores))
    return None


def _waits_for_cpu(state: State, job: Job, others: list[Job]) -> bool:
    """A full CPU only slows a job. It paces a batch, but one job on every core does not shut others out."""
    unseen = [other for other in others if state.now - other.since < UNSEEN_SECONDS]
    busy = {*unseen, *(other for other in others if other.is_computing)}
    if not busy or state.host.busy_cores + len(unseen) < state.host.cores * SATURATED:
        return False
    return (
        len(busy) > state.host.cores
        or (job.spec.batch is not None and any(other.spec.batch == job.spec.batch for other in busy))
        or state.now - max(other.since for other in busy) < CPU_PATIENCE_SECONDS
    )
