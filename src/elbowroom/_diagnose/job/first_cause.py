"""Why a job failed: which of the things in its flight record came first, and how sure that is."""

from __future__ import annotations

import signal
from dataclasses import replace

from elbowroom._core.reasons import STRANDED
from elbowroom._diagnose.causes import BRINGS_ABOUT, GPU_MEMORY, STICKY, Cause
from elbowroom._diagnose.diagnosis import Diagnosis, Evidence
from elbowroom._diagnose.explain import explain
from elbowroom._diagnose.job import evidence as facts
from elbowroom._diagnose.job import external_causes, failed_calls, sanitizer
from elbowroom._diagnose.job.evidence import CERTAIN, LIKELY
from elbowroom._diagnose.job.record import Flight
from elbowroom._flight.notes import Raised

_MOST_EVIDENCE = 6
_MOST_FIXES = 4
_MOST_RAISED = 8
_ORDINARY = (Cause.NOT_GPU.value, Cause.UNKNOWN.value)
_ECHOES = (*_ORDINARY, Cause.COLLECTIVE.value, Cause.CRASHED.value, Cause.KILLED.value)
# Advice for a log, of which a job has had the benefit or gets a better form.
_SUPERSEDED = (
    "`elbowroom run -- COMMAND`",
    "CUDA_LAUNCH_BLOCKING",
    "compute-sanitizer`",
    "--debug",
    "--sanitize",
)
_LATE = " Kernels report their errors late, so the fault may lie before the line given."
_ASYNCHRONOUS = "Unless launches were synchronous, the fault may lie before the line given."


def judge(flight: Flight) -> Diagnosis:
    if flight.log and Cause(flight.log.cause) in GPU_MEMORY and flight.notes.calls:
        # The shim's line on a shortage that the job survived is no evidence. Its notes have the same.
        is_ours = all(each.text.startswith("elbowroom: ") for each in flight.log.evidence)
        flight = flight._replace(log=None) if is_ours else flight
    found = (
        external_causes.restarted(flight)
        or sanitizer.diagnose(flight.sanitizer)
        or _lost_context(flight)
        or external_causes.ended_by_us(flight)
        or external_causes.lost(flight)
        or _stranded(flight)
        or (flight.signal == signal.SIGKILL and external_causes.killed(flight))
        or _by_last_words(flight)
        or _unknown(flight)
    )
    found = _with_advice(flight, _by_the_machine(flight, found))
    shown = [each.text for each in found.evidence]
    more = [fact for fact in facts.circumstances(flight) if not any(map(fact.endswith, shown))]
    evidence = [*found.evidence, *facts.evidence(more)][:_MOST_EVIDENCE]
    return replace(found, evidence=evidence, fixes=found.fixes[:_MOST_FIXES])


def is_news(flight: Flight, diagnosis: Diagnosis) -> bool:
    """Whether it adds to what the job's user has seen, or has brought about."""
    if diagnosis.cause != Cause.KILLED.value:
        return diagnosis.cause not in _ORDINARY
    return not (external_causes.ended_by_us(flight) or flight.signal in (signal.SIGINT, signal.SIGPIPE))


def _of_process(flight: Flight, pid: int, found: Diagnosis) -> Diagnosis:
    """A job may outlive any process but its first."""
    return found if pid == flight.ending.pid else facts.at_most(LIKELY, found)


def _told(raised: Raised) -> Diagnosis:
    told = explain(raised.traceback)
    return replace(told, evidence=[Evidence(facts.NO_LINE, each.text) for each in told.evidence])


def _lost_context(flight: Flight) -> Diagnosis | None:
    call = next((each for each in flight.closing(flight.notes.calls) if each.is_sticky), None)
    if call is None:
        return None
    told = next((_told(each) for each in flight.notes.raised if each.pid == call.pid), None)
    if flight.log and Cause(flight.log.cause) in STICKY:  # it has the kernel's own message too
        told = replace(flight.log, location=told.location) if told else flight.log
    return _of_process(flight, call.pid, failed_calls.diagnose(flight, call, told))


def _stranded(flight: Flight) -> Diagnosis | None:
    if STRANDED.rstrip(".") not in (flight.outcome.reason or ""):
        return None
    fixes = ["Run it again. With --restartable, that happens by itself."]
    return facts.stated(Cause.OTHER_PROCESS, LIKELY, f"It {STRANDED}", fixes=fixes)


def _by_last_words(flight: Flight) -> Diagnosis | None:
    """Of several processes that failed, the first whose error is not a mere answer to another's."""
    raised = flight.closing(flight.notes.raised)[:_MOST_RAISED]
    deaths = [(each.at, each.pid, _by_exception(flight, each)) for each in raised]
    for note in (signals := flight.closing(flight.notes.signals)):
        if crash := external_causes.crashed(flight, note):
            deaths.append((note.at, note.pid, _before_crash(flight, note.at, note.pid, crash)))
    if flight.signal not in [note.number for note in signals] and (
        crash := external_causes.crashed(flight, None)
    ):
        crash = _before_crash(flight, flight.ended_at, None, crash)
        deaths.append((flight.ended_at, flight.ending.pid or 0, crash))
    if deaths:
        _, pid, found = min(deaths, key=lambda each: (each[2].cause == Cause.COLLECTIVE.value, each[0]))
        is_outdone = found.cause == Cause.UNKNOWN.value and flight.log and flight.log.cause not in _ECHOES
        if not is_outdone:
            return found if found.cause == Cause.CRASHED.value else _of_process(flight, pid, found)
    log = flight.log
    if log and log.cause not in _ECHOES and not log.summary.startswith(facts.POSSIBLE):
        call = failed_calls.last_before(flight, flight.ended_at)
        is_shortage = call and call.code == failed_calls.OUT_OF_MEMORY and Cause(log.cause) in GPU_MEMORY
        return failed_calls.diagnose(flight, call, log) if call and is_shortage else log
    return external_causes.killed(flight) or _by_call(flight, flight.ended_at, None) or _by_log(flight)


def _by_exception(flight: Flight, raised: Raised) -> Diagnosis:
    told = _told(raised)
    own = [call for call in flight.notes.calls if call.pid == raised.pid]
    if own and own[-1].code == failed_calls.OUT_OF_MEMORY and Cause(told.cause) in GPU_MEMORY:
        return failed_calls.diagnose(flight, own[-1], told)
    call = failed_calls.last_before(flight, raised.at, raised.pid)
    if (
        call
        and failed_calls.is_raised_by(call, raised)
        and (told.cause in _ORDINARY or not told.summary.startswith(CERTAIN))
    ):
        return failed_calls.diagnose(flight, call, told)
    return told


def _before_crash(flight: Flight, at: float, pid: int | None, crash: Diagnosis) -> Diagnosis:
    """Some libraries answer an error by aborting."""
    found = _by_call(flight, at, pid)
    if (
        not found
        and flight.log
        and flight.log.cause not in _ECHOES
        and flight.log.summary.startswith(CERTAIN)
    ):
        found = flight.log
    if not found or crash.cause != Cause.CRASHED.value:
        return crash
    evidence = [*found.evidence[:2], *crash.evidence]
    return replace(found, evidence=evidence, location=found.location or crash.location)


def _by_call(flight: Flight, at: float, pid: int | None) -> Diagnosis | None:
    call = failed_calls.last_before(flight, at, pid)
    found = call and failed_calls.diagnose(flight, call, None)
    return facts.at_most(LIKELY, found) if found and found.cause not in _ORDINARY else None


def _by_log(flight: Flight) -> Diagnosis | None:
    if flight.log and flight.log.cause != Cause.UNKNOWN.value:
        return flight.log
    if not flight.timeline.began and flight.outcome.reason:  # it never started, and we said why
        told = explain(f"elbowroom: {flight.outcome.reason}")
        if told.cause not in _ORDINARY:
            return replace(told, evidence=facts.evidence([facts.of_exit(flight)]))
    return None


def _unknown(flight: Flight) -> Diagnosis:
    says = "No driver call failed near its end, and no signal ended it."
    if failed_calls.last_before(flight, flight.ended_at) or flight.died_of_signal:
        says = "What failed is not an error that Elbowroom knows."
    seen = facts.evidence([facts.of_exit(flight)])
    fix = "Read the end of its log."
    if flight.log:
        seen += flight.log.evidence
    elif flight.ending.log_bytes is None:
        fix = "Elbowroom does not hold its output. If you have that, run `elbowroom explain FILE` on it."
    return Diagnosis(
        Cause.UNKNOWN.value, f"Unknown: its record does not show the cause. {says}", seen, [fix], None
    )


def _by_the_machine(flight: Flight, found: Diagnosis) -> Diagnosis:
    """The driver and the kernel may know what lay behind it."""
    cause = Cause(found.cause)
    if cause in (Cause.KILLED, Cause.UNKNOWN) and flight.outcome.state == "failed" and not flight.signal:
        is_ours = flight.ending.group_oom_kills or cause is Cause.KILLED
        if (
            is_ours
            and not external_causes.ended_by_us(flight)
            and (shortage := external_causes.out_of_ram(flight))
        ):
            return replace(shortage, evidence=[*shortage.evidence, *found.evidence])
    if cause not in {*BRINGS_ABOUT[Cause.HARDWARE], Cause.UNKNOWN, Cause.CRASHED, Cause.COLLECTIVE}:
        return found
    for xid in facts.closing_xids(flight):
        told = explain(f"NVRM: Xid (PCI:0000:00:00): {xid.code}, on GPU {xid.gpu}")
        if told.cause == Cause.HARDWARE.value and told.summary.startswith(CERTAIN):
            evidence = [*facts.evidence([facts.of_xid(xid)]), *found.evidence]
            return replace(facts.at_most(LIKELY, told), evidence=evidence, location=found.location)
    return found


def _with_advice(flight: Flight, found: Diagnosis) -> Diagnosis:
    cause, ending = Cause(found.cause), flight.ending
    is_asynchronous = cause in STICKY and cause is not Cause.HARDWARE
    fixes = [
        fix
        for fix in found.fixes
        if not any(words in fix for words in _SUPERSEDED[: None if is_asynchronous else 1])
        and not fix.startswith("Restart the process")
    ]
    summary = found.summary.replace(f" {_ASYNCHRONOUS}", "")
    if is_asynchronous and not (ending.synchronous or ending.sanitized):
        summary += _LATE if found.location else ""
        fixes.insert(0, f"Find the true line: {facts.rerun(flight, '--debug')}")
    if cause is Cause.ILLEGAL_ACCESS and not ending.sanitized:
        fixes.insert(
            not ending.synchronous, f"Find the kernel and the address: {facts.rerun(flight, '--sanitize')}"
        )
    return replace(found, summary=summary, fixes=fixes)
