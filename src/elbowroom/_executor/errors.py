"""The errors that the Executor raises itself."""

from __future__ import annotations

import re
from collections import Counter
from concurrent.futures import BrokenExecutor

from elbowroom._base.sizes import size
from elbowroom._executor.policy.device_budget import Lane
from elbowroom._executor.policy.model import Failure, Mode

CALLED_ONCE = "If it is safe to call it again, give options(retry=True)."
_FAILED_ALONE = "_elbowroom_failed_alone"
_REQUEST = re.compile(r"allocat(?:e|ing) (\d[\d,]*(?:\.\d+)?) ?([KMGTPE]i?B|bytes)", re.IGNORECASE)


def requested_bytes(error: BaseException) -> int:
    """What PyTorch, CuPy, XLA or NumPy says that it was refused; else 0."""
    if not (match := _REQUEST.search(_text(error))):
        return 0
    return int(float(match[1].replace(",", "")) * (1 << 10 * "bkmgtpe".index(match[2][0].lower())))


def out_of_memory(
    name: str, needed_bytes: int, had_bytes: int, lane: Lane, where: str, remedy: str
) -> MemoryError:
    needed = f"at least {size(needed_bytes)}" if needed_bytes else "more than it could get"
    held = (
        f" Results that are still alive hold another {size(lane.result_bytes)}." if lane.result_bytes else ""
    )
    error = MemoryError(
        f"{name}() ran out of memory even alone on {where}: it needed {needed},"
        f" and {size(had_bytes)} was available.{held} {remedy}"
    )
    vars(error)[_FAILED_ALONE] = True
    return error


def has_failed_alone(error: BaseException) -> bool:
    return _FAILED_ALONE in vars(error)


def too_large(name: str, what: str, needed_bytes: int, limit_bytes: int, remedy: str) -> MemoryError:
    return MemoryError(
        f"{name}() {what} {size(needed_bytes)}, and the budget is {size(limit_bytes)}; {remedy}"
    )


def among_others(name: str, where: str, crowd: int) -> MemoryError:
    others = "another task" if crowd == 2 else f"{crowd - 1} other tasks"
    return MemoryError(
        f"{name}() ran out of memory on {where} beside {others}, and could not wait for that memory."
        f" {CALLED_ONCE} To have fewer start at once, declare its size with options(memory=)."
    )


def changed_by_reader(name: str) -> RuntimeError:
    return RuntimeError(
        f"an array was changed while {name}() had it to read; give the task that changes it the handle's"
        " write, or have it work on a copy"
    )


def spoilt(what: str, failure: Failure, cure: str = "") -> RuntimeError:
    role = {
        Mode.READ: "read the data",
        Mode.WRITE: "write the data",
        Mode.CONTRIBUTE: "add a part to the total",
    }[failure.mode]
    error = RuntimeError(f"{what}: {failure.name}(), which was to {role}, ended with {failure.error!r}{cure}")
    error.__cause__ = failure.error
    return error


def broken(names: list[str], cause: BaseException) -> BrokenExecutor:
    running = ", ".join(f"{name}()" + f" x{count}" * (count > 1) for name, count in Counter(names).items())
    first_line = _text(cause).strip().partition("\n")[0]
    error = BrokenExecutor(
        f"the CUDA context was destroyed ({first_line}) while these tasks were running: {running}."
        " This process can do no more GPU work; to find the line, run it again with CUDA_LAUNCH_BLOCKING=1"
    )
    error.__cause__ = cause
    return error


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__
