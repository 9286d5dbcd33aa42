"""What a supervisor reports of a job, from its exit status and from what was done to it."""

from __future__ import annotations

import signal
from collections.abc import Collection, Sequence
from typing import NamedTuple

from elbowroom._base.messages import count, some
from elbowroom._jobs.idleness import IDLE_CORES
from elbowroom._model.reasons import Code, Reason, from_text
from elbowroom._model.states import EndState
from elbowroom._platform.activity import KEY_AGENTS
from elbowroom._platform.procfs import TICKS_PER_SECOND, Stat
from elbowroom._protocol.schema import ExitReport, Programs, Result

TERMINATED = 128 + signal.SIGTERM
FOLLOWING_SECONDS = 2.0  # a process that ends this soon after the command has ended with it
_JUST_STARTED_SECONDS = 3.0
_SENT_TO_HELPERS = {signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP}
_LISTED_PROCESSES = 5


class ForcedEnd(NamedTuple):
    """How to report a job that its supervisor ended."""

    state: EndState
    reason: Reason
    exit_code: int | None = None  # in place of the job's own


class Exit(NamedTuple):
    """The end of a background process."""

    process: Stat
    status: int  # negative after a death by signal
    age_seconds: float


class BackgroundResult(NamedTuple):
    """What became of a job's background processes."""

    failure: Exit | None = None  # the first
    idle: Sequence[Stat] = ()  # left running
    was_in_tmux: bool = False
    stopped_helpers: Sequence[Exit] = ()  # that the job's own `kill` seems to have ended


def is_failure(ended: Exit, signalled: Collection[int], *, has_lasted: bool) -> bool:
    """Return whether a background process's end fails its job.

    One that ends with the command is usually a helper that was killed or lost its parent, and may exit with
    any status. But one that had only just started is work that could not begin.
    """
    number = _exit_code(ended.status) - 128
    if not ended.status or number == signal.SIGPIPE or ended.process.name in KEY_AGENTS:
        return False
    if has_lasted or number in signalled:
        return True
    return ended.age_seconds < _JUST_STARTED_SECONDS and number not in _SENT_TO_HELPERS


def is_stopped_helper(ended: Exit, signalled: Collection[int]) -> bool:
    """Return whether a process did next to no work, and died of a SIGTERM that its job did not get."""
    is_idle = ended.process.cpu_ticks / TICKS_PER_SECOND < IDLE_CORES * ended.age_seconds
    return is_idle and _exit_code(ended.status) == TERMINATED and signal.SIGTERM not in signalled


def judge(
    status: int, forced_end: ForcedEnd | None, signalled: Collection[int], remains: BackgroundResult
) -> Result:
    """Return a job's result. `status` is negative after a signal; `signalled` has those that asked it to end.

    A program may take such a signal and work on, as an interpreter's prompt does. So only its exit status
    can show that the signal was what ended it.
    """
    code = _exit_code(status)
    if forced_end:
        code = forced_end.exit_code or code or TERMINATED
        return {"state": forced_end.state, "exit_code": code, "reason": forced_end.reason}
    reason = Reason(Code.KILLED, signal=_name(-status)) if status < 0 else None
    if not code and (failure := remains.failure):
        code, reason = _exit_code(failure.status), from_text(failed(failure))
    if code - 128 in signalled:
        return {"state": "cancelled", "exit_code": code, "reason": cancelled_by(code - 128)}
    if code:
        return {"state": "failed", "exit_code": code, "reason": reason}
    caveat = "; ".join(caveats(remains))
    return {"state": "finished", "exit_code": 0, "reason": from_text(caveat) if caveat else None}


def with_programs(result: Result, programs: Programs) -> Result:
    """Return the result of a script that exited with 0. It has not finished if a halt left work undone."""
    if programs.halted:
        reason = Reason(Code.PROGRAMS_HALTED, count=len(programs.halted))
        return {"state": "failed", "exit_code": 1, "reason": reason}
    if failed := programs.failed:
        jobs = some([f"job {number}" for number in failed])
        reason = Reason(Code.PROGRAMS_FAILED, count=len(failed), jobs=jobs, also=result["reason"])
        return {**result, "reason": reason}
    return result


def _exit_code(status: int) -> int:
    return 128 - status if status < 0 else status


def failed(failure: Exit) -> str:
    status = failure.status
    how = f"was ended by {_name(-status)}" if status < 0 else f"exited with status {status}"
    return f"its background process {failure.process.name} {how}"


def caveats(remains: BackgroundResult) -> list[str]:
    """Return what is not known of a job that is taken as over."""
    idle = [f"it left running, as idle, {background(remains.idle)}"] if remains.idle else []
    stopped = [f"{failed(each)}, presumably at its own `kill`" for each in remains.stopped_helpers[:1]]
    return idle + stopped + ["tmux does not report whether the work in it succeeded"] * remains.was_in_tmux


def background(processes: Sequence[Stat]) -> str:
    listed = ", ".join(f"{each.name} (pid {each.pid})" for each in processes[:_LISTED_PROCESSES])
    more = ", ..." if processes[_LISTED_PROCESSES:] else ""
    return f"{count(len(processes), 'background process', 'background processes')}: {listed}{more}"


def unstarted(state: EndState, exit_code: int, error: str = "") -> ExitReport:
    """Return the report on a job whose program never ran."""
    reason = from_text(error) if error else None
    return {"state": state, "exit_code": exit_code, "reason": reason, "ram_bytes": 0, "watched": False}


def of_batch(interrupted_by: int | None, cancelled: Reason | None, *, all_is_well: bool) -> ExitReport:
    is_cancelled = interrupted_by or cancelled
    status = 128 + interrupted_by if interrupted_by else int(bool(cancelled) or not all_is_well)
    return unstarted("cancelled" if is_cancelled else "failed" if status else "finished", status)


def cancelled_by(number: int) -> Reason:
    return Reason(Code.CANCELLED_BY, what=_name(number))


def _name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
