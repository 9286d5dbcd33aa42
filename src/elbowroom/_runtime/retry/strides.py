"""Notices a caller that steps through its data by the size that `shrink=` may lower. Pure."""

from __future__ import annotations

import operator
from collections.abc import Sized
from typing import NamedTuple

from elbowroom._runtime.arguments import Arguments


class LoopStep(NamedTuple):
    """What one call says about the caller's loop."""

    wanted: int
    offsets: dict[int | str, int]  # its integer arguments, by position or keyword
    lengths: frozenset[int | None] = frozenset()  # of its other arguments
    ran_with: int = 0  # once it has returned
    returned_length: int | None = None

    @property
    def was_shrunk(self) -> bool:
        return 0 < self.ran_with < self.wanted


def loop_step(arguments: Arguments, wanted: int) -> LoopStep:
    """Read a call's offsets. It has none if it is also told where its batch ends, or given just that."""
    offsets: dict[int | str, int] = {}
    lengths = set()
    for key, value in arguments.items():
        if isinstance(value, int) or (hasattr(value, "__index__") and not isinstance(value, Sized)):
            offsets[key] = operator.index(value)
        else:
            lengths.add(length_of(value))
    others = list(offsets.values())
    if wanted in others:
        others.remove(wanted)
    knows_its_end = wanted in lengths or any(each + wanted in others for each in others)
    return LoopStep(wanted, {} if knows_its_end else offsets, frozenset(lengths))


def length_of(value: object) -> int | None:
    try:
        return None if isinstance(value, str | bytes | dict) else len(value)  # type: ignore[arg-type]
    except Exception:  # no length, or none that is known, as of a scalar tensor
        return None


def has_fixed_stride(last: LoopStep | None, this: LoopStep) -> bool:
    """Return whether the caller has moved on by one whole batch of the size that it asked for.

    That is an offset which rose by that size, or an index which rose by one after a single batch came back.
    """
    if last is None or last.wanted != this.wanted or this.wanted == 1:
        return False
    steps = {value - last.offsets[key] for key, value in this.offsets.items() if key in last.offsets}
    if last.was_shrunk and last.ran_with in steps:
        return False
    if this.wanted in steps:
        return not (last.was_shrunk and last.returned_length == last.wanted)
    return 1 in steps and last.returned_length == last.ran_with and last.ran_with not in last.lengths
