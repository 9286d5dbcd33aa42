"""Digests of arrays: values that are equal before and after a call only if it left the array as it was."""

from __future__ import annotations

import ctypes
import functools
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from elbowroom._cuda import driver
from elbowroom._runtime.reachable import by_type

_LARGE_BYTES = 1 << 20
_SAMPLES = 256
_GPU_BYTES_PER_SECOND = 1e12
_MOST_COST = 1 / 20  # of the time, for digests of large values
_MOST_REMEMBERED = 1024
_CHECKSUM = r"""
typedef unsigned long long u64;
template <typename Word> __device__ void add(const Word *words, u64 count, u64 *total) {
    u64 sum = 0, stride = (u64)gridDim.x * blockDim.x;
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < count; at += stride) {
        u64 mixed = words[at] + at * 0x9e3779b97f4a7c15ull;
        for (int round = 0; round < 2; round++) mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ull;
        sum += mixed ^ mixed >> 32;
    }
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
extern "C" __global__ void checksum(u64 address, u64 bytes, u64 *total) {
    if ((address | bytes) % 8 == 0) add((const u64 *)address, bytes / 8, total);
    else add((const unsigned char *)address, bytes, total);
}
"""


class Pending(NamedTuple):
    """A digest with parts that a GPU may still be computing. Only `settle` waits for them."""

    known: object
    arrays: tuple[Any, ...]


def settle(digest: object) -> object:
    """Return the digest in a form that can be compared and hashed."""
    if not isinstance(digest, Pending):
        return digest
    return digest.known, *(repr(each.tolist()) for each in digest.arrays)  # as text, NaN equals NaN


@by_type
def digester(kind: type) -> Callable[[Any], object] | None:
    """Return the function that digests arrays of this type, or None if it is no array type."""
    for module, name, function in (
        ("numpy", "ndarray", _of_numpy),
        ("torch", "Tensor", _of_tensor),
        ("cupy", "ndarray", of_cupy),
        ("pandas", "DataFrame", _of_table),
        ("pandas", "Series", _of_table),
    ):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return function
    if kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax"):
        return _of_jax
    if hasattr(kind, "__cuda_array_interface__"):
        return _of_device_array
    is_buffer = (kind.__module__, kind.__name__) in (("array", "array"), ("mmap", "mmap"))
    return _of_buffer if is_buffer or kind in (bytearray, memoryview) else None


def recent(array: Any, digest: Callable[[Any], object]) -> object:
    """Return the array's digest, which for a large one may be remembered from an earlier call."""
    if digest is _of_table and len(array) > _SAMPLES:
        return remembered(array, (len(array), digest(array.iloc[:: len(array) // _SAMPLES])), digest)
    size_bytes = 0 if digest is _of_tensor and not is_dense(array) else getattr(array, "nbytes", 0)
    if size_bytes < _LARGE_BYTES or digest not in (_of_numpy, _of_tensor, of_cupy):
        return digest(array)
    if digest is _of_numpy:
        sample = array.flat[:: max(1, array.size // _SAMPLES)].tobytes()
    else:
        sample = version(array) if digest is _of_tensor else None
    return remembered(array, sample, digest, size_bytes / _GPU_BYTES_PER_SECOND)


class _Remembered(NamedTuple):
    reference: Callable[[], object] | None
    sample: object
    digest: object
    until: float


_remembered: dict[int, _Remembered] = {}


def remembered(
    value: Any, sample: object, digest: Callable[[Any], object], least_seconds: float = 0
) -> object:
    """Return `digest(value)`, or the last one if that is recent and a sample of the value is unchanged.

    A function that is called for each batch of a large dataset would otherwise read all of it each time.
    An old digest errs on the safe side: a change since then is blamed on the failed attempt.
    """
    began, last = time.monotonic(), _remembered.get(id(value))
    if (
        last
        and began < last.until
        and last.sample == sample
        and (not last.reference or last.reference() is value)
    ):
        return last.digest
    found, now = digest(value), time.monotonic()
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    reference = weakref.ref(value) if type(value).__weakrefoffset__ else None
    until = now + max(least_seconds, now - began) / _MOST_COST
    _remembered[id(value)] = _Remembered(reference, sample, found, until)
    return found


def version(tensor: Any) -> int | None:
    """Return PyTorch's count of a tensor's in-place changes. An inference tensor has none."""
    return None if tensor.is_inference() else int(tensor._version)


def is_dense(tensor: Any) -> bool:
    """Return whether a tensor is an ordinary one, whose memory can be read."""
    torch = sys.modules["torch"]
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not (
            tensor.is_quantized or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        )
        and tensor.untyped_storage().nbytes() > 0
    )


def _of_numpy(array: Any) -> object:
    numpy = sys.modules["numpy"]
    if not array.flags.writeable:  # perhaps a mapped file, larger than memory
        return array.shape
    if array.dtype.hasobject:
        return array.shape, xxhash.xxh3_64_intdigest(array.tobytes())
    digest = xxhash.xxh3_64()
    for part in (array, *([array._mask] if hasattr(array, "_mask") else [])):
        flags = ["external_loop", "buffered", "zerosize_ok", "grow_inner"]
        for chunk in numpy.nditer(numpy.asarray(part), flags, [["readonly", "contig"]]):
            digest.update(chunk.view("u1"))
    return array.shape, digest.intdigest()


def _of_tensor(tensor: Any) -> object:
    """The version misses changes through `.data`, NumPy or a custom kernel, so the values are summed too.

    Sums in the tensor's own width need no temporary copy. The bits show any single change. The sum and the
    norm show a change of sign or scale, which can cancel out in the bits.
    """
    if not is_dense(tensor):
        return version(tensor)
    torch, plain = sys.modules["torch"], tensor.detach()
    if plain.is_conj() or plain.is_neg():
        return version(tensor)
    if plain.is_complex():
        plain = torch.view_as_real(plain)
    word = getattr(torch, f"int{8 * plain.element_size()}")
    bits = plain.view(word)
    if bits.is_contiguous() and bits.nbytes % 8 == 0 == bits.storage_offset() * bits.element_size() % 8:
        bits = bits.view(-1).view(torch.int64)
    sums = [bits.sum(dtype=bits.dtype)]
    if plain.is_floating_point() and plain.element_size() > 1:
        wider = torch.float32 if word is torch.int16 and plain.is_cuda else None
        sums += [plain.sum(dtype=wider), torch.linalg.vector_norm(plain, dtype=wider)]
    return Pending((version(tensor), tuple(tensor.shape)), tuple(sums))


def of_cupy(array: Any) -> object:
    cupy = sys.modules["cupy"]
    address, size_bytes = _span(array.data.ptr, array.shape, array.strides, array.itemsize)
    word = sys.modules["numpy"].uint64
    with array.device:
        total = cupy.zeros(1, word)
        blocks = min(1024, 1 + size_bytes // 8192)
        _checksum_kernel()((blocks,), (256,), (word(address), word(size_bytes), total))
    return Pending(array.shape, (total,))


@functools.cache
def _checksum_kernel() -> Any:
    return sys.modules["cupy"].RawKernel(_CHECKSUM, "checksum")


def _of_table(table: Any) -> object:
    """pandas changes a table by replacing its arrays as often as by writing to them."""
    hash_rows = sys.modules["pandas"].util.hash_pandas_object
    try:
        rows = hash_rows(table, categorize=False)
    except (TypeError, ValueError):  # its cells hold lists or the like
        rows = hash_rows(table.map(repr), categorize=False)
    names = tuple(table.columns) if table.ndim > 1 else table.name
    return names, xxhash.xxh3_64_intdigest(rows.to_numpy())


def _of_jax(array: Any) -> object:
    """JAX's arrays never change, but one that is donated to a computation is deleted."""
    return array.is_deleted()


def _of_device_array(array: Any) -> object:
    """Numba's, or any other library's: it is read through the driver."""
    described, cuda = array.__cuda_array_interface__, driver.load()
    address, size_bytes = _span(
        described["data"][0], described["shape"], described.get("strides"), int(described["typestr"][2:])
    )
    digest, buffer = xxhash.xxh3_64(), ctypes.create_string_buffer(min(size_bytes, 16 * _LARGE_BYTES))
    cuda.cuCtxSynchronize()
    for offset in range(0, size_bytes, len(buffer) or 1):
        count = min(len(buffer), size_bytes - offset)
        if cuda.cuMemcpyDtoH_v2(buffer, address + offset, count):
            return unknown()
        digest.update(memoryview(buffer)[:count])
    return digest.intdigest()


def _of_buffer(buffer: Any) -> object:
    with memoryview(buffer) as view:
        if view.readonly:
            return None
        return xxhash.xxh3_64_intdigest(view if view.contiguous else view.tobytes())


def unknown() -> object:
    """Return a digest that equals no other, for what cannot be read."""
    return float("nan"), time.perf_counter_ns()


def _span(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, item_bytes: int
) -> tuple[int, int]:
    """Return the address and size of the memory from an array's lowest element to its highest."""
    count = functools.reduce(int.__mul__, shape, 1)
    if not (count and strides):
        return address, count * item_bytes
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return address + sum(min(0, each) for each in reaches), sum(map(abs, reaches)) + item_bytes
