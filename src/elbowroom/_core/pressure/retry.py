"""Decides whether a call that failed for lack of memory is retried, waits, or fails for good."""

from __future__ import annotations

from elbowroom._core import reasons, tuning
from elbowroom._core.job import NEVER
from elbowroom._core.pressure import answers, fallback, overflow
from elbowroom._core.pressure.answers import Served
from elbowroom._core.pressure.supply import Supply
from elbowroom._core.state import Retries, State, Waiter
from elbowroom._model.reasons import Code

MOST_TRIES_WITH_ROOM = 3  # then it is not a lack of room: a limit of the process's own, perhaps


def serve(state: State, supply: Supply, waiter: Waiter, free: int, *, must_yield: bool) -> Served | None:
    """Answer the call, or return None if it waits for memory. `free` is promised to nobody before it."""
    process, request = waiter
    really_free, releasable = supply.gpu.reading.free_bytes, supply.releasable(process)
    retries = state.retries[waiter.key]
    _note_failure(retries, really_free, process.usage(request.gpu).overflow_bytes)
    is_hopeless = request.bytes > really_free + releasable or overflow.exceeds_gpu(supply, waiter)
    if must_yield and not (is_hopeless or answers.is_overdue(state, waiter)):
        return None
    room = free - supply.kept_for_regrowth(process)
    is_ample = room >= (request.bytes + answers.SPARE_BYTES if request.bytes else answers.SIZELESS_BYTES)
    retries.with_room = retries.with_room if is_ample else 0

    if retries.with_room >= MOST_TRIES_WITH_ROOM:
        why = reasons.of_request(Code.REFUSED_WITH_ROOM, state, process, request, free_bytes=really_free)
        return Served(answers.refuse(state, waiter, why if releasable else None))
    if room >= max(request.bytes, 1) and (is_ample or _is_due(state, retries, really_free)):
        retries.tried_at, retries.lowest_free_bytes = state.now, really_free
        retries.with_room, retries.free_at_try_bytes = retries.with_room + is_ample, really_free
        return Served([answers.answer(process, request, go=True)], min(free, answers.size_of(request)))
    if (is_hopeless or (not releasable and free == really_free)) and (
        overflow.exceeds_gpu(supply, waiter) or overflow.is_ruled_out(state, supply, waiter)
    ):
        if fallback.serves_now(state, supply, waiter):
            retries.overflow_at_try_bytes = process.usage(request.gpu).overflow_bytes
            return fallback.answer(state, waiter, free)
        if not fallback.serves_later(state, supply, waiter):
            if request.has_fallback:
                return fallback.answer(state, waiter, free)
            return Served(answers.refuse_hopeless(state, waiter, supply, releasable))
    elif fallback.spares_a_wait(state, supply, waiter):
        return fallback.answer(state, waiter, free)
    if answers.is_overdue(state, waiter):
        return Served(answers.time_out(state, waiter))
    # If it would fit but for what others were just promised, it is tried after them, and is not blocked.
    return Served([]) if 0 < request.bytes <= really_free and room == free != really_free else None


def _note_failure(retries: Retries, free_bytes: int, overflow_bytes: int) -> None:
    """Record what the latest try, if there was one, has shown."""
    retries.lowest_free_bytes = min(retries.lowest_free_bytes, free_bytes)
    if retries.free_at_try_bytes is not None:
        retries.too_little_bytes = max(retries.too_little_bytes, min(retries.free_at_try_bytes, free_bytes))
    if retries.overflow_at_try_bytes is not None:
        retries.vain_overflows += overflow_bytes <= retries.overflow_at_try_bytes
    retries.free_at_try_bytes = retries.overflow_at_try_bytes = None


def _is_due(state: State, retries: Retries, free_bytes: int) -> bool:
    """Return whether to try a call that only just fits."""
    if retries.tried_at == NEVER or free_bytes > retries.lowest_free_bytes:
        return True
    # A try on the off chance would look like progress, and so hide a deadlock for ever.
    return state.now - retries.tried_at >= tuning.RETRY_SECONDS and not state.deadlock
