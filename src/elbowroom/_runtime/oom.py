"""Tells a lack of memory from other errors, whoever raised it. Pure.

It goes by the names of classes and by the table in `oom_messages`, so that no framework has to be imported.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator

from elbowroom._base import oom_messages
from elbowroom._base.oom_messages import ErrorKind as ErrorKind
from elbowroom._cuda.driver import Health
from elbowroom._cuda.error_codes import STICKY, CudaError

_MOST_LINKS = 50
_ROOMY_BYTES = 1 << 30  # more than any library's handle or a context takes


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_FATAL = _any_of(
    # The driver's names, such as CUDA_ERROR_ILLEGAL_ADDRESS. The runtime's are alike, but for one.
    *(f"cuda_?error_?{CudaError(code).name.replace('_', '_?')}" for code in STICKY),
    "cudaErrorLaunchFailure",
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
_ANOTHER_RESOURCE = _any_of(r"no space left|quota|too many open files|file too large|larger than max")
# These quote the program's own data, which may say anything.
_NEVER_BY_TEXT = (LookupError, AttributeError, NameError, SyntaxError, ImportError, FileNotFoundError)


def classify(error: BaseException, outside: BaseException | None = None) -> ErrorKind:
    """Return what an error says about memory. `outside` was being handled before the work, and is ignored.

    A cause counts. An error that merely came while another was handled is a fault of the handler's, so its
    context counts only if that was fatal. A group lacks memory only if every member does.
    """
    if any(_own_kind(each) is ErrorKind.FATAL for each in related(error, outside)):
        return ErrorKind.FATAL
    return _kind(error, frozenset({id(outside)}) - {id(error)})


def lacks_memory(kind: ErrorKind, health: Health) -> bool:
    """Return whether the failure counts as a lack of memory. A doubtful one does not, if much was free."""
    free_bytes, total_bytes = health.free_bytes, health.total_bytes
    had_room = free_bytes and total_bytes and free_bytes > min(_ROOMY_BYTES, total_bytes // 4)
    return kind is ErrorKind.NO_MEMORY or (kind is ErrorKind.DOUBTFUL and not had_room)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # a broken __str__ must not replace the program's error
        return type(error).__name__


def related(error: BaseException, outside: BaseException | None = None) -> Iterator[BaseException]:
    """Yield the error and every exception that it keeps alive, each once."""
    seen, pending = {id(error), id(outside)}, [error]
    while pending:
        yield (current := pending.pop())
        for other in (current.__cause__, current.__context__, *_members(current), *vars(current).values()):
            if isinstance(other, BaseException) and id(other) not in seen:
                seen.add(id(other))
                pending.append(other)


def _kind(error: BaseException, above: frozenset[int]) -> ErrorKind:
    if id(error) in above or len(above) > _MOST_LINKS or not isinstance(error, Exception):
        return ErrorKind.OTHER
    above |= {id(error)}
    if members := _members(error):
        return min(_kind(member, above) for member in members)
    own, cause = _own_kind(error), error.__cause__
    return own if cause is None else max(own, _kind(cause, above))


def _own_kind(error: BaseException) -> ErrorKind:
    text = "" if isinstance(error, _NEVER_BY_TEXT) else _text(error)
    if _FATAL.search(text):
        return ErrorKind.FATAL
    kind = oom_messages.kind_of(text)
    if kind is ErrorKind.NO_MEMORY or _NO_MEMORY_CLASSES & _class_names(error):
        return ErrorKind.NO_MEMORY
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return ErrorKind.NO_MEMORY
    if "ResourceExhaustedError" in _class_names(error):  # TensorFlow's
        return ErrorKind.OTHER if _ANOTHER_RESOURCE.search(text) else ErrorKind.NO_MEMORY
    return kind


def _class_names(error: BaseException) -> set[str]:
    return {each.__name__ for each in type(error).__mro__}


def _members(error: BaseException) -> tuple[BaseException, ...]:
    """Return a group's exceptions. It goes by name, as Python 3.10 has groups only from `exceptiongroup`."""
    return tuple(getattr(error, "exceptions", ())) if "BaseExceptionGroup" in _class_names(error) else ()


def _text(error: BaseException) -> str:
    # cuda-bindings returns statuses, and programs raise them as they are. Only its name tells one from 2.
    names = [str(getattr(each, "name", "")) for each in error.args if isinstance(each, int)]
    return " ".join([f"{type(error).__name__}:", message_of(error), *names])
