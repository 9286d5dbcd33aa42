"""The errors that the Executor raises itself."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import BrokenExecutor

from elbowroom._base.sizes import size
from elbowroom._executor.policy.model import DeviceBudget, Failure, HandleRecord, Mode
from elbowroom._runtime.oom import message_of

CALLED_ONCE = "If it is safe to call it again, give options(retry=True)."
FREED = "this handle has been freed"
_PARTIAL = "(partial=True) gives the total of the parts that succeeded"
_FAILED_ALONE = "_elbowroom_failed_alone"


def out_of_memory(
    name: str, needed_bytes: int, had_bytes: int, budget: DeviceBudget, where: str, remedy: str
) -> MemoryError:
    needed = f": it needed at least {size(needed_bytes)}, and" if needed_bytes else ", where"
    held = (
        f" Results that are still alive hold another {size(budget.result_bytes)}."
        if budget.result_bytes
        else ""
    )
    error = MemoryError(
        f"{name}() ran out of memory even alone on {where}{needed}"
        f" {size(had_bytes)} was available.{held} {remedy}"
    )
    vars(error)[_FAILED_ALONE] = True
    return error


def has_failed_alone(error: BaseException) -> bool:
    return _FAILED_ALONE in vars(error)


def check_fits(
    name: str, what: str, needed_bytes: int, limit_bytes: int, remedy: str = "use smaller tiles"
) -> None:
    if needed_bytes > limit_bytes:
        raise MemoryError(
            f"{name}() {what} {size(needed_bytes)}, and the budget is {size(limit_bytes)}; {remedy}"
        )


def check_readable(record: HandleRecord, *, is_snapshot: bool, is_partial: bool) -> None:
    """Raise if `get` or `snapshot` cannot give the handle's contents."""
    if record.is_freed:
        raise ValueError(FREED)
    is_recoverable = record.version and not record.version.is_corrupt
    if record.failure and not (is_snapshot and is_recoverable):
        cure = "; put(handle.snapshot()) recovers the last good ones" * bool(is_recoverable)
        if record.omission and is_recoverable:
            cure = f"; snapshot{_PARTIAL}"
        raise caused_by_failure("this handle has no valid contents", record.failure, cure)
    if record.omission and not is_partial:
        raise caused_by_failure("this total is incomplete", record.omission, f"; get{_PARTIAL}")


def out_of_memory_beside_others(name: str, where: str, concurrent_tasks: int) -> MemoryError:
    others = "another task" if concurrent_tasks == 2 else f"{concurrent_tasks - 1} other tasks"
    return MemoryError(
        f"{name}() ran out of memory on {where} beside {others}, and could not wait for that memory."
        f" {CALLED_ONCE} To have fewer start at once, declare its size with options(memory=)."
    )


def changed_by_reader(name: str) -> RuntimeError:
    return RuntimeError(
        f"an array was changed while {name}() had it to read; give the task that changes it the handle's"
        " write, or have it work on a copy"
    )


def caused_by_failure(what: str, failure: Failure, cure: str = "") -> RuntimeError:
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
    first_line = message_of(cause).strip().partition("\n")[0]
    error = BrokenExecutor(
        f"the CUDA context was destroyed ({first_line}) while these tasks were running: {running}."
        " This process can do no more GPU work; to find the line, run it again with CUDA_LAUNCH_BLOCKING=1"
    )
    error.__cause__ = cause
    return error
