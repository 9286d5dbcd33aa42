"""Tells from an out-of-memory message's sizes whether the cause is size, fragmentation or another process."""

from __future__ import annotations

from elbowroom._base.sizes import GIB, MIB, size
from elbowroom._diagnose.causes import WHO_ELSE, Cause
from elbowroom._diagnose.log.oom_sizes import OomSizes
from elbowroom._diagnose.patterns.model import Meaning, Weight

# What a process may hold outside its pool: a context, kernels, library handles. A desktop hides in it too.
_OVERHEAD_BYTES = 2 * GIB
_LARGE_OVERHEAD_BYTES = 3 * GIB  # the same on a large GPU, if it is under a quarter of it
_LESS_THAN_ANY_GPU = GIB // 2
_SEGMENT_BYTES = 20 * MIB
_LEAST_SHARE = 0.1  # of the GPU. A neighbour with less is not why it is full
_EXPANDABLE = (
    "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (max_split_size_mb:128 before PyTorch 2.1)."
)


def of_message(sizes: OomSizes) -> Meaning | None:
    """Return what one message's sizes mean, or None if they are too few to tell the causes apart."""
    sizes = _completed(sizes)
    request, total, free, live = sizes.request, sizes.total, sizes.free, sizes.live
    if not total or free is None or live is None:
        return None
    if request is None:
        return _without_request(sizes, total, free, live)
    asked = f"It asked for {size(request)} with {size(free)} free"
    in_use = f"{size(live)} of the GPU's {size(total)} in use by its own data"
    if request > total:
        fix = "Check the shapes in that call: one array of this size is often a mistake."
        says = f"One request, for {size(request)}, is more than the whole GPU's {size(total)}."
        return Meaning(Cause.CAPACITY, Weight.STATED, says, fix)
    if request + live > total:
        says = f"{asked} and {in_use}, so it would not fit even with the GPU to itself."
        return Meaning(Cause.CAPACITY, Weight.STATED, says)
    spare = sizes.spare or 0
    others, are_listed = _held_by_others(sizes, total, free, live)
    if others and free + others + spare >= request and (spare < request or spare < others):
        who = "Other processes hold" if are_listed else "Outside its pool, something holds"
        says = f"{asked} and {in_use}. {who} {size(others)}."
        return Meaning(Cause.OTHER_PROCESS, Weight.STATED if are_listed else Weight.LIKELY, says)
    # A pool grows by whole segments, so a cap can refuse a request that would just fit under it.
    if (
        sizes.cap is not None
        and live + spare + max(request, _SEGMENT_BYTES) > sizes.cap < total - _SEGMENT_BYTES
    ):
        says = f"{asked}, but the program has limited itself to {size(sizes.cap)}."
        fix = "Raise or remove that cap, which `torch.cuda.set_per_process_memory_fraction` sets."
        return Meaning(Cause.CAPACITY, Weight.STATED, says, fix)
    if spare >= request and free <= request + _LEAST_SHARE * total:
        says = f"{asked}. Its pool has {size(spare)} unused, but not in one piece."
        if spare < _LEAST_SHARE * total:
            says += f" The GPU is nearly full anyway: its own data takes {size(live)} of {size(total)}."
        return Meaning(Cause.FRAGMENTATION, Weight.LIKELY, says, _EXPANDABLE)
    if free > request + _LEAST_SHARE * total:
        says = f"{asked}, which should have been enough: another process may just have let go of it."
        return Meaning(Cause.CAPACITY, Weight.VAGUE, says, f"{WHO_ELSE} On Windows, check host RAM too.")
    says = f"{asked} and {in_use}."
    if sizes.spare is not None:
        says += f" The {size(spare)} unused in its pool would not cover that."
    return Meaning(Cause.CAPACITY, Weight.STATED, says)


def _without_request(sizes: OomSizes, total: int, free: int, live: int) -> Meaning | None:
    """Blame other processes if they hold most of the GPU. Nothing else can be told without the request."""
    others, _ = _held_by_others(sizes, total, free, live)
    if others < total / 2:
        return None
    says = f"Its own data took {size(live)} of {size(total)}, and something else held {size(others)}."
    return Meaning(Cause.OTHER_PROCESS, Weight.LIKELY, says)


def of_startup(total: int, free: int) -> Meaning | None:
    if free >= total / 2:
        return None
    says = f"Only {size(free)} of the GPU's {size(total)} was free when the program started."
    return Meaning(Cause.OTHER_PROCESS, Weight.LIKELY, says)


def of_granted(count: int) -> Meaning | None:
    if count >= _LESS_THAN_ANY_GPU:
        return None
    says = f"TensorFlow got only {size(count)} when it started. A limit of your own would do that too."
    return Meaning(Cause.OTHER_PROCESS, Weight.VAGUE, says)


def of_arena(request: int, limit: int, used: int) -> Meaning:
    says = f"It asked for {size(request)} with {size(used)} of its pool's {size(limit)} in use."
    if used + request > limit:
        return Meaning(Cause.CAPACITY, Weight.LIKELY, says)
    return Meaning(Cause.FRAGMENTATION, Weight.VAGUE, says, "Set TF_GPU_ALLOCATOR=cuda_malloc_async.")


def of_pool(sizes: OomSizes) -> Meaning | None:
    """Blame other processes if a tiny pool was refused. CuPy prints only the request and its pool."""
    if sizes.request is None or sizes.reserved is None or sizes.cap is not None:
        return None
    if sizes.request + sizes.reserved >= _LESS_THAN_ANY_GPU:
        return None
    says = f"It was refused {size(sizes.request)} with only {size(sizes.reserved)} in its pool."
    return Meaning(Cause.OTHER_PROCESS, Weight.VAGUE, says)


def of_library(total: int, free: int) -> Meaning | None:
    if free < _OVERHEAD_BYTES:
        return None
    says = f"A library would not start, and not for lack of room: {size(free)} of {size(total)} was free."
    return Meaning(
        Cause.DRIVER, Weight.VAGUE, says, "Reinstall the framework and its CUDA libraries together."
    )


def without_proof(sizes: OomSizes) -> str:
    parts = [
        f"{words} {size(count)}"
        for words, count in (
            ("asked for", sizes.request),
            ("held", sizes.own or sizes.reserved),
            ("had limited itself to", sizes.cap),
        )
        if count
    ]
    known = f"It {' and '.join(parts)}. " if parts else ""
    return f"{known}The log has no figures to show whether other processes held part of the GPU."


def _completed(sizes: OomSizes) -> OomSizes:
    if sizes.free is None and sizes.total is not None and sizes.used is not None:
        sizes = sizes._replace(free=max(sizes.total - sizes.used, 0))
    if sizes.spare is None and sizes.reserved is not None and sizes.live is not None:
        sizes = sizes._replace(spare=max(sizes.reserved - sizes.live, 0))
    return sizes


def _held_by_others(sizes: OomSizes, total: int, free: int, live: int) -> tuple[int, bool]:
    """Return the bytes that other processes hold (0 if negligible), and whether the message lists them."""
    pool = live + (sizes.spare or 0)
    own, listed = sizes.own, sum(sizes.processes)
    if own is None:
        # In a container, PyTorch lists the process itself under its pid on the host.
        own = min((held for held in sizes.processes if held >= pool * 0.99), default=None)
        listed -= own or 0
    if own is not None and min(live, total) / 2 <= own <= total:  # some drivers give nonsense for it
        others = max(total - free - own, 0)
        is_listed = listed >= others / 2
        matters = others >= _LEAST_SHARE * total and (is_listed or others >= GIB)
        return (others if matters else 0), is_listed
    outside = total - free - pool
    if sizes.spare is None:  # the pool's own spare memory is then outside too
        return (outside if outside > 0.75 * total else 0), False
    overhead = max(min(_OVERHEAD_BYTES, 0.6 * total), min(_LARGE_OVERHEAD_BYTES, total / 4))
    matters = outside > max(overhead, _LEAST_SHARE * total)
    return (outside if matters else 0), False
