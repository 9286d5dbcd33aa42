"""Decides whether a call that failed for lack of memory is retried, waits, or fails for good."""

from __future__ import annotations

from elbowroom._base.sizes import MIB
from elbowroom._core import reasons, tuning
from elbowroom._core.job import NEVER
from elbowroom._core.pressure import answers, caches, deadlock
from elbowroom._core.pressure.answers import Served
from elbowroom._core.state import Gpu, Retries, State, Waiter
from elbowroom._model.reasons import Code

SPARE_BYTES = 64 * MIB  # more than any rounding by the driver
MOST_TRIES_WITH_ROOM = 3  # then it is not a lack of room: a limit of the process's own, perhaps


def serve(state: State, gpu: Gpu, waiter: Waiter, free: int, *, must_yield: bool) -> Served | None:
    """Answer the call, or return None if it waits for memory. `free` is promised to nobody before it."""
    process, request = waiter
    really_free, releasable = gpu.reading.free_bytes, deadlock.releasable(state, process, gpu)
    is_hopeless = request.bytes > really_free + releasable
    if must_yield and not (is_hopeless or answers.is_overdue(state, waiter)):
        return None
    others = (other for other in state.processes.values() if other is not process)
    room = free - sum(caches.kept_for_regrowth(state, other, gpu) for other in others)
    is_ample = room >= (request.bytes + SPARE_BYTES if request.bytes else answers.SIZELESS_BYTES)
    retries = state.retries[waiter.key]
    retries.lowest_free_bytes = min(retries.lowest_free_bytes, really_free)
    retries.with_room = retries.with_room if is_ample else 0

    if retries.with_room >= MOST_TRIES_WITH_ROOM:
        why = reasons.of_request(Code.REFUSED_WITH_ROOM, state, process, request, free_bytes=really_free)
        return Served(answers.refuse(state, waiter, why if releasable else None))
    if room >= max(request.bytes, 1) and (is_ample or _is_due(state, retries, really_free)):
        retries.tried_at, retries.lowest_free_bytes = state.now, really_free
        retries.with_room += is_ample
        return Served([answers.answer(process, request, go=True)], min(free, answers.size_of(request)))
    if is_hopeless or (not releasable and free == really_free):
        return Served(answers.refuse_hopeless(state, waiter, releasable))
    if answers.is_overdue(state, waiter):
        return Served(answers.time_out(state, waiter))
    # If it would fit but for what others were just promised, it is tried after them, and is not blocked.
    return Served([]) if 0 < request.bytes <= really_free and room == free != really_free else None


def _is_due(state: State, retries: Retries, free_bytes: int) -> bool:
    """Return whether to try a call that only just fits."""
    if retries.tried_at == NEVER or free_bytes > retries.lowest_free_bytes:
        return True
    # A try on the off chance would look like progress, and so hide a deadlock for ever.
    return state.now - retries.tried_at >= tuning.RETRY_SECONDS and not state.deadlock
