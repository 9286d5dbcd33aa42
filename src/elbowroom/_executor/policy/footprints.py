"""How much memory a call takes, learned for each function and size of input."""

from __future__ import annotations

import math
from collections.abc import Hashable

_MOST_FAMILIES = 4096
_LARGEST_AXIS = 8
_NOISE_BYTES = 1 << 20
_CLASSES_PER_DOUBLING = 4
_PRIOR_PER_INPUT_BYTE = 3
_MEASURED_RUNS = frozenset({1, 2, *(4**power for power in range(1, 32))})


class Family:
    """The footprints of one function, as either the size of its arrays or its largest integer varies."""

    def __init__(self, is_sized_in_bytes: bool) -> None:
        self.is_sized_in_bytes = is_sized_in_bytes
        self.members: dict[int, Footprint] = {}
        self.known: list[Footprint] = []
        self.running_bytes = 0  # in calls that have not ended
        self.noted_bytes = 0  # what that was when it last rose by much
        self.first_call_at: float | None = None
        self.is_seen_to_write = False  # to its handles


class Footprint:
    def __init__(self, family: Family, size: int, prior_bytes: int) -> None:
        self.family, self.size, self._prior_bytes = family, size, prior_bytes
        self.known_bytes: int | None = None
        self.varies = False  # from call to call
        self._runs, self._least_bytes, self._most_bytes = 0, 0, math.inf
        self._guess_bytes, self._guessed_from = 0, -1

    def estimate(self) -> int:
        if self.known_bytes is not None:
            return self.known_bytes
        family = self.family
        if not family.known:
            return max(self._prior_bytes, family.running_bytes)
        if self._guessed_from != len(family.known):
            self._guess_bytes, self._guessed_from = _extrapolate(family.known, self.size), len(family.known)
        return self._guess_bytes

    def doubtful_bytes(self) -> int:
        """Return the part of the estimate that not every such call is known to need.

        That is what unfinished calls were seen to use, or how far the largest call exceeded the smallest.
        """
        if self.known_bytes is not None:
            return self.known_bytes - min(self.known_bytes, int(self._most_bytes))
        return 0 if self.family.known else max(0, self.family.running_bytes - self._prior_bytes)

    def drop_guess(self) -> bool:
        """Stop guessing the size from the input's. Returns whether it is still unknown."""
        self._prior_bytes = 0
        return not self.family.known

    def note_running(self, seen_bytes: int) -> None:
        self.family.running_bytes = max(self.family.running_bytes, seen_bytes)

    def count_run(self) -> bool:
        """Count a run, and return whether to measure it: the first few are, and then ever fewer."""
        self._runs = runs = self._runs + 1
        return self.known_bytes is None or runs in _MEASURED_RUNS

    def learn(self, least_bytes: int, most_bytes: int) -> None:
        """Learn that a call's peak lay between the two. The largest certain peak is kept: tails are heavy."""
        if self.known_bytes is None:
            self.family.known.append(self)
        self._least_bytes = max(self._least_bytes, least_bytes)
        self._most_bytes = min(self._most_bytes, most_bytes)
        self.known_bytes = max(self._least_bytes, int(self._most_bytes))
        self.varies = self._least_bytes > self._most_bytes


class Footprints:
    def __init__(self) -> None:
        self._families: dict[Hashable, Family] = {}

    def find(self, function: Hashable, input_bytes: int, number: int) -> Footprint:
        """Return the footprint for a function and an input. `number` is the largest integer argument.

        Beside arrays, a small integer is taken for an axis, and not for a size.
        """
        is_sized_in_bytes = input_bytes > 0 and number <= _LARGEST_AXIS
        key = function, None if is_sized_in_bytes else input_bytes and _class_of(input_bytes)
        if (family := self._families.get(key)) is None:
            if len(self._families) >= _MOST_FAMILIES:
                self._families = {}  # in one step, since any thread may be here
            family = self._families[key] = Family(is_sized_in_bytes)
        size = input_bytes if is_sized_in_bytes else number
        if (footprint := family.members.get(kind := _class_of(size))) is None:
            footprint = family.members[kind] = Footprint(family, size, _PRIOR_PER_INPUT_BYTE * input_bytes)
        return footprint


def _class_of(size: int) -> int:
    return int(_CLASSES_PER_DOUBLING * math.log2(size + 1))


def _extrapolate(known: list[Footprint], size: int) -> int:
    """Estimate from the nearest known size, by the power law through the smallest and the largest."""
    nearest = min(known, key=lambda each: abs(math.log((each.size + 1) / (size + 1))))
    ratio = (size + 1) / (nearest.size + 1)
    if len(known) > 1:
        least, *_, most = sorted(known, key=lambda each: each.size)
        rise = math.log((most.estimate() + _NOISE_BYTES) / (least.estimate() + _NOISE_BYTES))
        power = min(3.0, max(0.0, rise / math.log((most.size + 1) / (least.size + 1))))
    else:  # a bare number may be an index, or the side of a matrix
        power = 1.0 if nearest.family.is_sized_in_bytes else 2.0 * (ratio > 1)
    return int(nearest.estimate() * ratio**power)
