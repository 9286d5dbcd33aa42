"""What the Executor needs of an array library. One that lacks a feature keeps the default."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from elbowroom._executor.cuda_context import Gpu
    from elbowroom._executor.native_hooks import Watch

_MOST_BASES = 100  # another library's `base` can be anything, even the way back to the array


class Meter(Protocol):
    def stop(self) -> tuple[int, int]:
        """The least and the most that the thread's peak can have been."""


class Pool(NamedTuple):
    held_bytes: int = 0
    idle_bytes: int = 0
    most_bytes: int | None = None  # that it would still hand out, if it has a limit of its own


class Framework:
    """It never imports its library: a program that has an array has done that."""

    name = ""
    has_streams = False
    has_handles = True

    @functools.cached_property
    def module(self) -> Any:
        return sys.modules[self.name]

    def is_loaded(self) -> bool:
        module = sys.modules.get(self.name)
        return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)

    # Arrays.

    def owns(self, kind: type) -> bool:
        raise NotImplementedError

    def size_bytes(self, array: Any) -> int:
        return int(array.nbytes)

    def ordinal(self, array: Any) -> int | None:
        """None for one in host memory."""
        return None

    def owner(self, array: Any) -> tuple[Any, int]:
        """The object that lives as long as the array's memory, and how much that is."""
        link = array
        for _ in range(_MOST_BASES):
            if (link := getattr(link, "base", None)) is None:
                break
            if self.owns(type(link)):  # `as_strided` puts another kind of object in between
                array = link
        return array, self.size_bytes(array)

    def span(self, array: Any) -> tuple[int, int] | None:
        """The address and size of its memory, if that could be managed memory."""
        return None

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return self.module.concatenate(arrays)

    # Handles.

    def packed(self, array: Any) -> Any:
        """The same values, in C order and with no gaps."""
        raise NotImplementedError

    def address(self, array: Any) -> int:
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: Any, gpu: Gpu | None, stream: int | None = None) -> Any:
        """From the cache of `stream`, or else of the current one."""
        raise NotImplementedError

    def from_buffer(self, buffer: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a host array that lives in the buffer, and keeps it alive."""
        return self.module.ndarray(shape, dtype, buffer)

    def dtype_for(self, numpy_dtype: Any) -> Any:
        return numpy_dtype

    def for_writing(self, array: Any) -> Any:
        """A view, so that a task which reshapes it in place does not change the handle's."""
        return array.view()

    def still_views(self, view: Any, array: Any) -> bool:
        """Return whether what `for_writing` gave still shows the array's memory, in the same order."""
        return True

    def for_reading(self, array: Any) -> Any:
        return self.for_writing(array)

    def read_digest(self, array: Any) -> object:
        """Return a value that shows whether a reader changed the array, or None if there is none."""
        return None

    def clone(self, array: Any) -> Any:
        return array.copy()

    def extremes(self, dtype: Any) -> tuple[Any, Any]:
        """The least and the greatest value of the type."""
        if dtype.kind == "b":
            return False, True
        if dtype.kind in "iu":
            limits = sys.modules["numpy"].iinfo(dtype)
            return limits.min, limits.max
        if dtype.kind in "mM":
            return 1 - 2**63, 2**63 - 1  # one less is NaT
        return -float("inf"), float("inf")

    def fill(self, array: Any, value: Any) -> None:
        array.fill(value)

    def try_filling(self, dtype: Any, value: Any) -> Any:
        """An array of one element, on the host. It raises what `fill` would."""
        (array := sys.modules["numpy"].empty(1, dtype)).fill(value)
        return array

    def assign(self, array: Any, values: Any) -> None:
        array[...] = values

    def merge(self, operation: Any, total: Any, part: Any) -> None:
        if isinstance(operation, str):
            name = {"sum": "add", "min": "minimum", "max": "maximum"}[operation]
            getattr(self.module, name)(total, part, out=total)
        elif (merged := operation(total, part)) is not None and merged is not total:
            _check_merged(total, merged)
            self._check_range(total, merged)
            overlaps = self.owns(type(merged)) and self.owner(merged)[0] is self.owner(total)[0]
            self.assign(total, self.clone(merged) if overlaps else merged)

    def _check_range(self, total: Any, merged: Any) -> None:
        """Assignment would wrap it round. Reading it waits for the stream, so only another type is read."""
        dtype = getattr(merged, "dtype", type(merged).__name__)
        if not (is_integer(dtype) and is_integer(total.dtype)) or dtype == total.dtype or 0 in total.shape:
            return
        least, greatest = self.extremes(total.dtype)
        for value in [merged] if isinstance(merged, int) else [int(merged.min()), int(merged.max())]:
            if not least <= value <= greatest:
                raise OverflowError(
                    f"reduce()'s function returned {value}, which a handle of {total.dtype} cannot hold;"
                    " put() an array of a wider type"
                )

    # Allocations.

    @property
    def sees_gpu_growth(self) -> bool:
        """Whether `hook` has a task ask before it takes more GPU memory."""
        return False

    def hook(self, watch: Watch, *, on_gpu: bool) -> None:
        """Have this thread's allocations on a GPU, or else on the host, call the watch."""

    def live_bytes(self, ordinal: int, stream: int) -> int | None:
        """Return what is in use on a stream, if the hooks count allocations but cannot count frees."""
        return None

    # GPUs.

    def uses_gpus(self) -> bool:
        return False

    def current_stream(self, ordinal: int) -> tuple[Any, int]:
        """The library's own object for it, and the driver's handle."""
        raise NotImplementedError

    def bind(self, gpu: Gpu, stream: int, undo: contextlib.ExitStack) -> None:
        """Make them this thread's."""

    def prime(self, size_bytes: int) -> None:
        """Ready the cache of this thread's stream, with a free block of that size."""

    def handle_makers(self, gpu: Gpu) -> list[Callable[[], object]]:
        """Each makes one of this thread's library handles: cuBLAS's, or cuSOLVER's."""
        return []

    def pool(self, ordinal: int) -> Pool:
        return Pool()

    def empty_cache(self, stream: int) -> None:
        """That stream's alone. PyTorch can only empty them all, which costs as much time as it saves."""

    def meter(self, ordinal: int, stream: int) -> Meter | None:
        return None

    def hand_over(self, array: Any, gpu: Gpu, made_on: int, used_on: Any) -> None:
        """Its memory must not be reused by the stream that made it while the other still works on it."""


def is_integer(dtype: object) -> bool:
    return bool(re.fullmatch(r"(torch\.)?u?int\d*", str(dtype)))


def _check_merged(total: Any, merged: Any) -> None:
    """Assignment would broadcast it, or cut off its fractions, without a word."""
    wanted = tuple(total.shape)
    shape = tuple(getattr(merged, "shape", () if isinstance(merged, numbers.Number) else wanted))
    if math.prod(shape) != math.prod(wanted):
        raise ValueError(f"reduce()'s function must return an array of the shape {wanted}, and not {shape}")
    dtype = getattr(merged, "dtype", type(merged).__name__)
    if _generality(dtype) > _generality(total.dtype):
        raise TypeError(
            f"reduce()'s function returned {dtype}, which a handle of {total.dtype} cannot hold;"
            " round it, or put() an array of that type"
        )


def _generality(dtype: object) -> int:
    """By name, which the libraries have in common."""
    return 2 if "complex" in str(dtype) else 1 if "float" in str(dtype) else 0
