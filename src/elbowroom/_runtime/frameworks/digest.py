"""Digests: values that are equal before and after a call only if it left an array as it was."""

from __future__ import annotations

import ctypes
import math
import time
from typing import Any, NamedTuple

import xxhash

from elbowroom._cuda import driver

SAMPLES = 256  # of a large array, to tell whether a remembered digest may still hold
_CHUNK_BYTES = 16 << 20


class Pending(NamedTuple):
    """A digest with parts that a GPU may still be computing. Only `settle` waits for them."""

    known: object
    arrays: tuple[Any, ...]


def settle(digest: object) -> object:
    """Return the digest in a form that can be compared and hashed."""
    if not isinstance(digest, Pending):
        return digest
    return digest.known, *(repr(each.tolist()) for each in digest.arrays)  # as text, NaN equals NaN


def unknown() -> object:
    """Return a digest that equals no other, for what cannot be read."""
    return float("nan"), time.perf_counter_ns()


def of_device_array(array: Any) -> object:
    """Digest any array that has `__cuda_array_interface__`, by reading it through the driver."""
    described, cuda = array.__cuda_array_interface__, driver.load()
    address, size_bytes = extent(
        described["data"][0], described["shape"], described.get("strides"), int(described["typestr"][2:])
    )
    digest, buffer = xxhash.xxh3_64(), ctypes.create_string_buffer(min(size_bytes, _CHUNK_BYTES))
    cuda.cuCtxSynchronize()
    for offset in range(0, size_bytes, len(buffer) or 1):
        count = min(len(buffer), size_bytes - offset)
        if cuda.cuMemcpyDtoH_v2(buffer, address + offset, count):
            return unknown()
        digest.update(memoryview(buffer)[:count])
    return digest.intdigest()


def extent(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, item_bytes: int
) -> tuple[int, int]:
    """Return the address and size of the memory from an array's lowest element to its highest."""
    count = math.prod(shape)
    if not (count and strides):
        return address, count * item_bytes
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return address + sum(min(0, each) for each in reaches), sum(map(abs, reaches)) + item_bytes
