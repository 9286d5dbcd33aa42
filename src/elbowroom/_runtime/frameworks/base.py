"""What Elbowroom needs of an array library. An adapter keeps the default for a feature that it lacks."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from elbowroom._cuda.context import Gpu
from elbowroom._runtime.frameworks.digest import of_device_array
from elbowroom._runtime.frameworks.hooks import Watch

_MOST_BASES = 100  # another library's `base` can be anything, even the way back to the array


class Meter(Protocol):
    def stop(self) -> tuple[int, int]:
        """Return the least and the most that the thread's peak can have been."""


class Pool(NamedTuple):
    """A library's memory on one GPU."""

    held_bytes: int = 0
    idle_bytes: int = 0  # the part that emptying its cache would give back
    most_bytes: int | None = None  # that it would still hand out, if it has a limit of its own


class Framework:
    """An adapter. It never imports its library: a program that has an array has done that."""

    name = ""  # of its module
    array_type = "ndarray"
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
        return issubclass(kind, getattr(self.module, self.array_type, ()))

    def size_bytes(self, array: Any) -> int:
        return int(array.nbytes)

    def ordinal(self, array: Any) -> int | None:
        """Return the array's GPU, or None if it is in host memory."""
        return None

    def owner(self, array: Any) -> tuple[Any, int]:
        """Return the object that lives as long as the array's memory, and the size of that memory."""
        link = array
        for _ in range(_MOST_BASES):
            if (link := getattr(link, "base", None)) is None:
                break
            if self.owns(type(link)):  # `as_strided` puts another kind of object in between
                array = link
        return array, self.size_bytes(array)

    def shares_memory(self, value: Any, array: Any) -> bool:
        return self.owns(type(value)) and self.owner(value)[0] is self.owner(array)[0]

    def span(self, array: Any) -> tuple[int, int] | None:
        """Return the address and size of the array's memory, if that could be managed memory."""
        return None

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return self.module.concatenate(arrays)

    # Changes.

    def digest(self, array: Any) -> object:
        return of_device_array(array)

    def digested_bytes(self, array: Any) -> int:
        """Return how much `digest` reads, or 0 if its result must never be remembered."""
        return self.size_bytes(array)

    def sample(self, array: Any) -> object:
        """Return a cheap value that most changes to the array would change, or None if there is none."""
        return None

    # Handles.

    def packed(self, array: Any) -> Any:
        """Return the same values, in C order and with no gaps."""
        raise NotImplementedError

    def address(self, array: Any) -> int:
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: Any, gpu: Gpu | None, stream: int | None = None) -> Any:
        """Return a new array, from the cache of `stream` or else of the current one."""
        raise NotImplementedError

    def from_buffer(self, buffer: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a host array that lives in the buffer, and keeps it alive."""
        return self.module.ndarray(shape, dtype, buffer)

    def dtype_for(self, numpy_dtype: Any) -> Any:
        return numpy_dtype

    def for_writing(self, array: Any) -> Any:
        """Return a view, so that a task which reshapes it in place does not change the handle's array."""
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
        """Return the least and the greatest value of the type."""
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
        """Return a host array of one element with the value. It raises what `fill` would."""
        (array := sys.modules["numpy"].empty(1, dtype)).fill(value)
        return array

    def assign(self, array: Any, values: Any) -> None:
        array[...] = values

    def merge(self, operation: Any, total: Any, part: Any) -> None:
        if isinstance(operation, str):
            name = {"sum": "add", "min": "minimum", "max": "maximum"}[operation]
            getattr(self.module, name)(total, part, out=total)
        elif (merged := operation(total, part)) is not None and merged is not total:
            self._check_merged(total, merged)
            self.assign(total, self.clone(merged) if self.shares_memory(merged, total) else merged)

    def _check_merged(self, total: Any, merged: Any) -> None:
        """Raise if assignment would silently broadcast the value, cut off its fractions, or wrap it round."""
        wanted, dtype = tuple(total.shape), getattr(merged, "dtype", type(merged).__name__)
        shape = tuple(getattr(merged, "shape", () if isinstance(merged, numbers.Number) else wanted))
        if math.prod(shape) != math.prod(wanted):
            raise ValueError(
                f"reduce()'s function must return an array of the shape {wanted}, and not {shape}"
            )
        unfit = f"reduce()'s function returned {{}}, which a handle of {total.dtype} cannot hold; {{}}"
        if _generality(dtype) > _generality(total.dtype):
            raise TypeError(unfit.format(dtype, "round it, or put() an array of that type"))
        # Reading the values waits for the stream, so only those of another type are read.
        if is_integer(dtype) and is_integer(total.dtype) and dtype != total.dtype and 0 not in wanted:
            least, greatest = self.extremes(total.dtype)
            for value in [merged] if isinstance(merged, int) else [int(merged.min()), int(merged.max())]:
                if not least <= value <= greatest:
                    raise OverflowError(unfit.format(value, "put() an array of a wider type"))

    # Allocations.

    @property
    def sees_gpu_growth(self) -> bool:
        """Whether `hook` makes a task ask before it takes more GPU memory."""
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
        """Return this thread's stream, as the library's own object and as the driver's handle."""
        raise NotImplementedError

    def bind(self, gpu: Gpu, stream: int, undo: contextlib.ExitStack) -> None:
        """Make the GPU and the stream this thread's current ones."""

    def prime(self, size_bytes: int) -> None:
        """Put a free block of that size in the cache of this thread's stream."""

    def handle_makers(self, gpu: Gpu) -> list[Callable[[], object]]:
        """Return functions that each make one of this thread's library handles: cuBLAS's, or cuSOLVER's."""
        return []

    def pool(self, ordinal: int) -> Pool:
        return Pool()

    def private_pool_bytes(self, ordinal: int) -> int:
        """Return the part of the pool's idle bytes that is kept for graphs. It may take milliseconds."""
        return 0

    def is_capturing(self) -> bool:
        """Return whether this thread is recording a graph."""
        return False

    def empty_cache(self, stream: int) -> None:
        """Empty one stream's cache. PyTorch can only empty them all, which costs as much time as it saves."""

    def meter(self, ordinal: int, stream: int) -> Meter | None:
        return None

    def hand_over(self, array: Any, gpu: Gpu, made_on: int, used_on: Any) -> None:
        """Keep the stream that made an array from reusing its memory while another still works on it."""


def is_integer(dtype: object) -> bool:
    return bool(re.fullmatch(r"(torch\.)?u?int\d*", str(dtype)))


def _generality(dtype: object) -> int:
    """Rank a type as integer, float or complex. It goes by the name, which the libraries have in common."""
    return 2 if "complex" in str(dtype) else 1 if "float" in str(dtype) else 0
