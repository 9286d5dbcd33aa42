"""From an out-of-memory message's figures to its cause: too big, fragmented, or someone else's memory."""

from __future__ import annotations

from elbowroom._diagnose.causes import WHO_ELSE, Cause
from elbowroom._diagnose.log.oom_sizes import Figures
from elbowroom._diagnose.patterns.model import Meaning, Weight

GIB = 1 << 30
# What a process may hold outside its pool: a context, kernels, library handles. A desktop hides in it too.
_OVERHEAD_BYTES = 2 * GIB
_LESS_THAN_ANY_GPU = GIB // 2
_LEAST_SHARE = 0.1  # of the GPU. A neighbour with less is not why it is full
_EXPANDABLE = "For PyTorch 2.1 or later, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."


def size(count: int) -> str:
    for unit, name in ((GIB, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.2f}".removesuffix(".00") + f" {name}"
    return f"{count} bytes"


def judge(figures: Figures) -> Meaning | None:
    """None if the figures are too few to tell the causes apart."""
    figures = _completed(figures)
    request, total, free, live = figures.request, figures.total, figures.free, figures.live
    if not total or free is None or live is None:
        return None
    if request is None:
        return _judge_gpu(figures, total, free, live)
    asked = f"It asked for {size(request)} with {size(free)} free"
    in_use = f"{size(live)} of the GPU's {size(total)} in use by its own data"
    if request > total:
        fix = "Check the shapes in that call: one array of this size is often a mistake."
        says = f"One request, for {size(request)}, is more than the whole GPU's {size(total)}."
        return Meaning(Cause.CAPACITY, Weight.STATED, says, fix)
    if request + live > total:
        says = f"{asked} and {in_use}, so it would not fit even with the GPU to itself."
        return Meaning(Cause.CAPACITY, Weight.STATED, says)
    spare = figures.spare or 0
    others, are_listed = _held_by_others(figures, total, free, live)
    if others and free + others + spare >= request and (spare < request or spare < others):
        who = "Other processes hold" if are_listed else "Outside its pool, something holds"
        says = f"{asked} and {in_use}. {who} {size(others)}."
        return Meaning(Cause.OTHER_PROCESS, Weight.STATED if are_listed else Weight.LIKELY, says)
    if spare >= request:
        says = f"{asked}. Its pool has {size(spare)} unused, but not in one piece."
        if spare < _LEAST_SHARE * total:
            says += f" The GPU is nearly full anyway: its own data takes {size(live)} of {size(total)}."
        return Meaning(Cause.FRAGMENTATION, Weight.LIKELY, says, _EXPANDABLE)
    if figures.cap is not None and live + spare + request > figures.cap:
        says = f"{asked}, but the program has limited itself to {size(figures.cap)}."
        return Meaning(Cause.CAPACITY, Weight.STATED, says, "Raise set_per_process_memory_fraction.")
    if free > request + _LEAST_SHARE * total:
        says = f"{asked}, which should have been enough: another process may just have let go of it."
        return Meaning(Cause.CAPACITY, Weight.VAGUE, says, f"{WHO_ELSE} On Windows, check host RAM too.")
    says = f"{asked} and {in_use}."
    if figures.spare is not None:
        says += f" The {size(spare)} unused in its pool would not cover that."
    return Meaning(Cause.CAPACITY, Weight.STATED, says)


def _judge_gpu(figures: Figures, total: int, free: int, live: int) -> Meaning | None:
    """With the request cut off, only neighbours that hold most of the GPU are plain to see."""
    others, _ = _held_by_others(figures, total, free, live)
    if others < total / 2:
        return None
    says = f"Its own data took {size(live)} of {size(total)}, and something else held {size(others)}."
    return Meaning(Cause.OTHER_PROCESS, Weight.LIKELY, says)


def judge_startup(total: int, free: int) -> Meaning | None:
    if free >= total / 2:
        return None
    says = f"Only {size(free)} of the GPU's {size(total)} was free when the program started."
    return Meaning(Cause.OTHER_PROCESS, Weight.LIKELY, says)


def judge_granted(count: int) -> Meaning | None:
    if count >= _LESS_THAN_ANY_GPU:
        return None
    says = f"TensorFlow got only {size(count)} when it started. A limit of your own would do that too."
    return Meaning(Cause.OTHER_PROCESS, Weight.VAGUE, says)


def judge_arena(request: int, limit: int, used: int) -> Meaning:
    says = f"It asked for {size(request)} with {size(used)} of its pool's {size(limit)} in use."
    if used + request > limit:
        return Meaning(Cause.CAPACITY, Weight.LIKELY, says)
    return Meaning(Cause.FRAGMENTATION, Weight.VAGUE, says, "Set TF_GPU_ALLOCATOR=cuda_malloc_async.")


def judge_pool(figures: Figures) -> Meaning | None:
    """CuPy gives no more than the request and its own pool."""
    if figures.request is None or figures.reserved is None or figures.cap is not None:
        return None
    if figures.request + figures.reserved >= _LESS_THAN_ANY_GPU:
        return None
    says = f"It was refused {size(figures.request)} with only {size(figures.reserved)} in its pool."
    return Meaning(Cause.OTHER_PROCESS, Weight.VAGUE, says)


def judge_library(total: int, free: int) -> Meaning | None:
    if free < _OVERHEAD_BYTES:
        return None
    says = f"A library would not start, and not for lack of room: {size(free)} of {size(total)} was free."
    return Meaning(
        Cause.DRIVER, Weight.VAGUE, says, "Reinstall the framework and its CUDA libraries together."
    )


def without_proof(figures: Figures) -> str:
    parts = [
        f"{words} {size(count)}"
        for words, count in (
            ("asked for", figures.request),
            ("held", figures.own or figures.reserved),
            ("had limited itself to", figures.cap),
        )
        if count
    ]
    known = f"It {' and '.join(parts)}. " if parts else ""
    return f"{known}The log has no figures to show whether other processes held part of the GPU."


def _completed(figures: Figures) -> Figures:
    if figures.free is None and figures.total is not None and figures.used is not None:
        figures = figures._replace(free=max(figures.total - figures.used, 0))
    if figures.spare is None and figures.reserved is not None and figures.live is not None:
        figures = figures._replace(spare=max(figures.reserved - figures.live, 0))
    return figures


def _held_by_others(figures: Figures, total: int, free: int, live: int) -> tuple[int, bool]:
    """Bytes, or 0 if too few to matter; and whether the message lists them by process."""
    pool = live + (figures.spare or 0)
    own, listed = figures.own, sum(figures.processes)
    if own is None:
        # In a container, PyTorch lists the process itself under its pid on the host.
        own = min((held for held in figures.processes if held >= pool * 0.99), default=None)
        listed -= own or 0
    if own is not None and min(live, total) / 2 <= own <= total:  # some drivers give nonsense for it
        others = max(total - free - own, 0)
        is_listed = listed >= others / 2
        matters = others >= _LEAST_SHARE * total and (is_listed or others >= GIB)
        return (others if matters else 0), is_listed
    outside = total - free - pool
    if figures.spare is None:  # the pool's own spare memory is then outside too
        return (outside if outside > 0.75 * total else 0), False
    matters = outside > max(min(_OVERHEAD_BYTES, 0.6 * total), _LEAST_SHARE * total)
    return (outside if matters else 0), False
