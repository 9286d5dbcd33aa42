"""Summarises a report of compute-sanitizer's memcheck."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from elbowroom._base.messages import count
from elbowroom._diagnose.causes import Cause
from elbowroom._diagnose.diagnosis import Conclusion, Confidence, Location
from elbowroom._diagnose.job import evidence

_PREFIX = "========="
_FAULT = re.compile(
    r"Invalid |Address .* potentially |Malloc/Free |Stack overflow|Stream-ordered |Use-(after|before)"
)
_KERNEL = re.compile(
    r"^ +at (?:0x\w+ in )?(?:void )?(?P<name>[^\n(<+]{1,200}).*?(?: in (?P<source>\S+:\d+))?$", re.M
)
_PYTHON_FRAME = re.compile(r"Host Frame: ?(\S+) in (\S+\.py):(\d{1,9})")
_LIBRARY_FILE = re.compile(r"-packages/|/lib(?:64)?/python")
_MOST_KINDS = 3


class _Kind(NamedTuple):
    pattern: str
    says: str
    fix: str


# The first that matches. The tool cannot tell memory that was freed plainly from memory that never was.
_KINDS = (
    _Kind(
        r"potentially \w+ after|[Uu]se-after-free",
        "use after free",
        "Free the block on the stream that uses it last, or make the free wait for that stream's event.",
    ),
    _Kind(
        r"potentially \w+.* before|[Uu]se-before-alloc",
        "wrong stream order: a block is used before its allocation is sure to be done",
        "Have the stream that uses the block wait for an event recorded after its allocation.",
    ),
    _Kind(
        r"misaligned",
        "a misaligned access",
        "Check casts to wider types, and slices that begin at odd offsets.",
    ),
    _Kind(
        r"inside the nearest|is \d{1,3} bytes (?:after|before)|__shared__|__local__",
        "an access out of bounds",
        "Check that kernel's indices against the sizes of its arrays, above all in the last block.",
    ),
    _Kind(
        r"out of bounds",
        "an access outside every live allocation: use after free, or a wild index",
        "Check that each array outlives the kernels that use it, and then the kernel's indices.",
    ),
    _Kind("", "a memory error", "Read the whole report."),
)


def diagnose(report: str) -> Conclusion | None:
    """Return None if the report has no memory error."""
    faults = [record for record in _records(report) if _FAULT.match(record)]
    if not faults:
        return None
    first = _kind(faults[0])
    total = re.search(r"ERROR SUMMARY: (\d{1,18}) error", report)
    errors = count(int(total[1]) if total else len(faults), "error")
    says = f"compute-sanitizer found {errors}; the first is {first.says}."
    examples = {_heading(fault): fault for fault in reversed(faults)}
    facts = [
        f"{heading}{f', at least {times} times' * (times > 1)}: {_details(examples[heading])}"
        for heading, times in list(Counter(map(_heading, faults)).items())[:_MOST_KINDS]
    ]
    fixes = dict.fromkeys(_kind(fault).fix for fault in faults)
    return evidence.conclusion(
        Cause.ILLEGAL_ACCESS, Confidence.CERTAIN, says, facts, fixes, _location(faults[0])
    )


def remark(report: str) -> str:
    """Return one line on a report that has no memory error."""
    if "ERROR SUMMARY: 0 errors" in report and "Error:" not in report:
        return "compute-sanitizer found no errors."
    records = [
        record.splitlines()[0] for record in _records(report) if not record.startswith("COMPUTE-SANITIZER")
    ]
    return (
        f"compute-sanitizer says: {'; '.join(records[:2])[:300]}"
        if records
        else "compute-sanitizer gave no report."
    )


def _records(report: str) -> list[str]:
    """Split the report into records: each is a line with the indented lines below it."""
    lines = [line[len(_PREFIX) + 1 :] for line in report.splitlines() if line.startswith(_PREFIX)]
    return [record.rstrip() for record in re.split(r"\n(?=\S)", "\n".join(lines)) if record.strip()]


def _kind(fault: str) -> _Kind:
    body = fault.partition("Saved host backtrace")[0]
    return next(kind for kind in _KINDS if re.search(kind.pattern, body))


def _heading(fault: str) -> str:
    heading = re.sub(r" (?:at )?0x\w+", "", fault.splitlines()[0][:200])
    if not (kernel := _KERNEL.search(fault)):
        return heading
    return f"{heading} in {kernel['name'].strip()}" + (f" ({kernel['source']})" if kernel["source"] else "")


def _details(fault: str) -> str:
    lines = [line.strip() for line in fault.splitlines()[1:8]]
    details = " ".join(line for line in lines if line.startswith(("Access ", "Address ", "and is ")))
    return f"{details[:300] or _kind(fault).says}."


def _location(fault: str) -> Location | None:
    """Return the innermost Python frame that is not a library's. The tool shows them from version 2025.1."""
    for _, file, line in _PYTHON_FRAME.findall(fault):
        if not _LIBRARY_FILE.search(file):
            return Location(file, int(line))
    return None
