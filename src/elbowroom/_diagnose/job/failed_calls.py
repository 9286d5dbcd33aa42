"""From a driver call that failed to its cause."""

from __future__ import annotations

import re
from dataclasses import replace

from elbowroom._base.sizes import size
from elbowroom._diagnose.causes import FIXES, FREE_UNLISTED, RUN_IN_TURN, WHO_ELSE, Cause
from elbowroom._diagnose.diagnosis import Diagnosis
from elbowroom._diagnose.explain import explain
from elbowroom._diagnose.job import evidence as facts
from elbowroom._diagnose.job.evidence import CERTAIN, LIKELY
from elbowroom._diagnose.job.record import Flight
from elbowroom._flight.notes import Call, Raised
from elbowroom._flight.timeline import Denial

OUT_OF_MEMORY = 2
MOMENT_SECONDS = 10.0  # from a fatal error to the end of its process, which has a context to tear down
_LIBRARIES = re.compile(r"cu[A-Z]\w+|MAGMA|NCCL")
_LEAST_GROWTH_BYTES = 64 << 20  # less may be noise in NVML's figure
_LEAST_SHARE = 0.02  # of the GPU: a neighbour with less is not why it is full
_FIXES_BY_CODE = {
    "unlisted": [FREE_UNLISTED],
    "dependency": [RUN_IN_TURN, "Or have the holder free its GPU memory before it waits."],
}


def diagnose(flight: Flight, call: Call, told: Diagnosis | None) -> Diagnosis:
    """`told` is of what the program said of it, which may be more precise."""
    if call.code == OUT_OF_MEMORY:
        found = _shortage(flight, call, told)
    else:
        found = replace(explain(f"{call.name} failed with {call.error}"), evidence=[])
        found = told if told and told.cause == found.cause and told.summary.startswith(CERTAIN) else found
    evidence = [*facts.evidence([facts.of_call(call)]), *(told.evidence[:2] if told else found.evidence)]
    evidence += [each for each in found.evidence if each not in evidence]
    return replace(found, evidence=evidence, location=facts.place_of(call, told))


def last_before(flight: Flight, at: float, pid: int | None = None) -> Call | None:
    """The failure in the moments before then, unless the job was seen to go on after it."""
    for call in reversed(flight.notes.calls):
        if pid in (None, call.pid) and 0 <= at - call.at <= MOMENT_SECONDS:
            return None if _grew_after(flight, call.at) else call
    return None


def is_raised_by(call: Call, raised: Raised) -> bool:
    """Whether the line that made the call is in the traceback."""
    name, _, line = call.where.rpartition(":")
    return (
        bool(name)
        and re.search(rf'["/]{re.escape(name)}", line {re.escape(line)}\b', raised.traceback) is not None
    )


def _grew_after(flight: Flight, at: float) -> bool:
    """Only after a denial is it sure that the samples were up to date at that time."""
    if not _denial(flight, at):
        return False
    held: dict[str, int] = {}
    for sample in flight.timeline.samples:
        growth = sample.own_bytes - held.get(sample.uuid, sample.own_bytes)
        if sample.at > at + 0.01 and growth >= _LEAST_GROWTH_BYTES:
            return True
        held[sample.uuid] = sample.own_bytes
    return False


def _denial(flight: Flight, at: float) -> Denial | None:
    near = [each for each in flight.timeline.of(Denial) if abs(each.at - at) <= MOMENT_SECONDS]
    return min(near, key=lambda each: abs(each.at - at), default=None)


def _shortage(flight: Flight, call: Call, told: Diagnosis | None) -> Diagnosis:
    wanted = call.wanted_bytes
    if wanted > call.total_bytes:
        says = f"One request, for {size(wanted)}, is more than the whole GPU's {size(call.total_bytes)}."
        fixes = ["Check the shapes in that call.", *FIXES[Cause.CAPACITY][::2]]
        return facts.stated(Cause.CAPACITY, CERTAIN, says, fixes=fixes)
    denial = _denial(flight, call.at)
    own, total = (denial.own_bytes, denial.usable_bytes) if denial else (call.own_bytes, call.total_bytes)
    says = f"It asked for {size(wanted) if wanted else 'more'} while holding {size(own)} of {size(total)}"
    is_too_big = own + wanted > total
    if denial and not is_too_big and denial.others_bytes > _LEAST_SHARE * total:
        says = f"{says}. Others held {size(denial.others_bytes)}."
        why = [f"It {' '.join(denial.why.split())}"] if denial.why else []
        fixes = _FIXES_BY_CODE.get(denial.code or "") or _remedies(denial.why or "")
        return facts.stated(Cause.OTHER_PROCESS, CERTAIN if why else LIKELY, says, why, fixes)
    if told and told.cause == Cause.FRAGMENTATION.value:  # only the pool knows what it holds unused
        return told
    sureness = CERTAIN if denial or is_too_big else LIKELY
    if _LIBRARIES.fullmatch(call.library) or (told and told.cause == Cause.LIBRARY_MEMORY.value):
        says = f"{says}, and emptying its caches did not make room."
        return facts.stated(Cause.LIBRARY_MEMORY, sureness, says, fixes=FIXES[Cause.CAPACITY])
    alone = ", so it would not fit even with the GPU to itself" * is_too_big
    return facts.stated(Cause.CAPACITY, sureness, f"{says}{alone}.")


def _remedies(why: str) -> list[str]:
    """By the governor's reason for letting the call fail. A job that it judged is governed already."""
    alone = "Run it again with --alone, so that it has the GPU to itself."
    if "after --max-wait" in why:
        longer = "Run it again with a longer --max-wait, or with none, so that it waits until there is room."
        return [longer, WHO_ELSE]
    if "beside a service" in why:
        return ["Stop the service, or run it on another GPU."]
    if "in a deadlock" in why:
        return [alone, "If it can safely start over, add --restartable: a deadlock then runs it again alone."]
    return [alone, *FIXES[Cause.OTHER_PROCESS]]
