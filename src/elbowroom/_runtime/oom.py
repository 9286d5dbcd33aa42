"""Tells a lack of memory from other errors, whoever raised it. Pure: it reads only the exception.

It goes by the names of classes and by text, so that no framework has to be imported.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from enum import IntEnum

_MOST_LINKS = 50


class Verdict(IntEnum):
    """Where an error and its causes differ, the greatest holds."""

    OTHER = 0
    DOUBTFUL = 1  # what a library says when it lacks memory, but for other reasons too
    NO_MEMORY = 2
    FATAL = 3  # the context is destroyed: every later call in this process will fail


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_FATAL = _any_of(
    # The driver's names, such as CUDA_ERROR_ILLEGAL_ADDRESS, and the runtime's, such as cudaErrorAssert.
    r"cuda_?error_?(illegal_?(address|instruction)|misaligned_?address|invalid_?(address_?space|pc\b)"
    r"|launch_?(fail|timeout)|hardware_?stack|assert|(ecc|nvlink)_?uncorrectable|contained"
    r"|context_?is_?destroyed|tensor_?memory_?leak|external_?device|mps_?client_?terminated)",
    # The same errors in words, which is all that PyTorch and Triton give.
    r"illegal (memory access|instruction) was encountered",
    r"device-side assert triggered",
    r"unspecified launch failure",
    r"launch timed out and was terminated",
    r"uncorrectable (ECC|NVLink) error",
    r"misaligned address|hardware stack error|invalid program counter|context is destroyed",
    r"operation not supported on global/shared address space",
    r"invalid access of peer GPU memory",
)
# The second is both PyTorch's and CuPy's.
_NO_MEMORY_CLASSES = frozenset({"MemoryError", "OutOfMemoryError"})
_NO_MEMORY = _any_of(
    r"\bout[ _]of[ _](device |host |GPU )?memory\b",  # PyTorch, XLA, NCCL, Triton, and CUDA's own words
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",  # Numba, CuPy, cuda.core, cuda-bindings
    r"\b(CU|NVRTC|NVJPEG|MAGMA)\w*_(ALLOC(ATION)?_FAILED|ALLOCATOR_FAILURE|OUT_OF_MEMORY|(DEVICE|HOST)_ALLOC)\b",
    r"\bALLOC(ATION)?_FAILED \(\d+\)",  # nvmath-python leaves out the library's prefix
    r"^cu\w+AllocFailed\b",  # scikit-cuda has a class for each status
    r"\bcu(BLAS|SOLVER|SPARSE|FFT|DNN|RAND)\b.{0,80}\ballocation fail",  # JAX's words for those codes
    r"DefaultCPUAllocator: (can't allocate|not enough) memory",
    r"OOM when allocating|Dst tensor is not initialized",  # TensorFlow
    r"RESOURCE[_ ]EXHAUSTED: .{0,200}(fail\w* to allocate|could not allocate|error allocating)",  # XLA
    r"Failed to allocated? memory for requested buffer",  # ONNX Runtime's arena
    r"Available memory of \d+ is smaller than requested bytes",  # the same, at its limit
    r"Failed to CUDA (calloc|malloc|host alloc)",  # NCCL
    r"std::bad_alloc",  # RMM, and C++ at large
)
_DOUBTFUL = _any_of(
    r"\bCU(BLAS|SOLVER|SPARSE|DNN|RAND|TENSOR|DSS)_STATUS_"
    r"(INTERNAL_ERROR|NOT_INITIALIZED|INITIALIZATION_FAILED|EXECUTION_FAILED|INSUFFICIENT_RESOURCES)\b",
    r"\bCUDNN_STATUS_EXECUTION_FAILED_CU|\bCUFFT_(INTERNAL_ERROR|EXEC_FAILED|SETUP_FAILED)\b",
    r"cuDNN error: CUDNN_STATUS_NOT_SUPPORTED\b",  # when no algorithm's workspace fits
    r"unable to find (an engine to execute|a valid cuDNN algorithm)",
    r"Failed to get convolution algorithm|No algorithm worked",  # TensorFlow
    r"\b(DNN|BLAS) library initialization failed|Blas \w+ launch failed|Failed to create cuFFT",
    r"\bcu(BLAS|SOLVER|SPARSE|FFT) (internal error|has not been initialized|execution failed)",  # JAX
    r"^cu(BLAS|SOLVER|SPARSE|FFT|RAND|TENSOR|DSS)\w*(Error )?(INTERNAL_?ERROR|NOT_?INITIALIZED)\b",
    r"unhandled[ _]?cuda[ _]?error",  # NCCL
)
_ANOTHER_RESOURCE = _any_of(r"no space left|quota|too many open files|file too large|larger than max")
# These quote the program's own data, which may say anything.
_NEVER_BY_TEXT = (LookupError, AttributeError, NameError, SyntaxError, ImportError, FileNotFoundError)


def classify(error: BaseException, outside: BaseException | None = None) -> Verdict:
    """`outside` is the exception that was being handled before the work began: no part of this failure.

    A cause counts. An error that merely came while another was handled is a fault of the handler's, so
    its context counts only if that was fatal. A group lacks memory only if every member does.
    """
    if any(_own_verdict(each) is Verdict.FATAL for each in related(error, outside)):
        return Verdict.FATAL
    return _verdict(error, frozenset({id(outside)}) - {id(error)})


def related(error: BaseException, outside: BaseException | None = None) -> Iterator[BaseException]:
    """The error and every exception that it keeps alive, each once."""
    seen, pending = {id(error), id(outside)}, [error]
    while pending:
        yield (current := pending.pop())
        for other in (current.__cause__, current.__context__, *_members(current), *vars(current).values()):
            if isinstance(other, BaseException) and id(other) not in seen:
                seen.add(id(other))
                pending.append(other)


def _verdict(error: BaseException, above: frozenset[int]) -> Verdict:
    if id(error) in above or len(above) > _MOST_LINKS or not isinstance(error, Exception):
        return Verdict.OTHER
    above |= {id(error)}
    if members := _members(error):
        return min(_verdict(member, above) for member in members)
    own, cause = _own_verdict(error), error.__cause__
    return own if cause is None else max(own, _verdict(cause, above))


def _own_verdict(error: BaseException) -> Verdict:
    text = "" if isinstance(error, _NEVER_BY_TEXT) else _text(error)
    if _FATAL.search(text):
        return Verdict.FATAL
    if _NO_MEMORY_CLASSES & _class_names(error) or _NO_MEMORY.search(text):
        return Verdict.NO_MEMORY
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return Verdict.NO_MEMORY
    if "ResourceExhaustedError" in _class_names(error):  # TensorFlow's
        return Verdict.OTHER if _ANOTHER_RESOURCE.search(text) else Verdict.NO_MEMORY
    return Verdict.DOUBTFUL if _DOUBTFUL.search(text) else Verdict.OTHER


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _members(error: BaseException) -> tuple[BaseException, ...]:
    """By name, for Python 3.10 has groups only from the `exceptiongroup` package."""
    return tuple(getattr(error, "exceptions", ())) if "BaseExceptionGroup" in _class_names(error) else ()


def _text(error: BaseException) -> str:
    # cuda-bindings returns statuses, and programs raise them as they are. Only its name tells one from 2.
    names = [getattr(each, "name", "") for each in error.args if isinstance(each, int)]
    try:
        return " ".join([type(error).__name__, str(error), *names])
    except Exception:  # a broken __str__ must not replace the program's error
        return type(error).__name__
