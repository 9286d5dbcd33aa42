"""Which of a log's findings is the first cause, and which are its echoes or were survived."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from elbowroom._diagnose.causes import BRINGS_ABOUT, STICKY, WHO_ELSE, Cause
from elbowroom._diagnose.log import oom_analysis, oom_sizes
from elbowroom._diagnose.log.findings import Finding
from elbowroom._diagnose.log.transcript import Transcript
from elbowroom._diagnose.patterns.model import Meaning, Weight

_PROGRESS = re.compile(r"(?i)\b(?:epoch|step|iter|iteration|batch|loss)\b[ :=\[#]{1,4}\d|\d ?(?:it/s|s/it)\b")
_PROGRESS_LINES = 3  # other ranks and buffers may add a line or two after a failure
_MOST_TRIED = 20
_OPENING_LINES = 60  # room for nvidia-smi to list eight GPUs


class Verdict(NamedTuple):
    finding: Finding
    related: list[Finding]  # the other failures of the same moment
    survived: list[Finding]


def judge(transcript: Transcript, findings: list[Finding]) -> Verdict | None:
    failures = [found for found in findings if found.weight < Weight.WARNING]
    warnings = [found for found in findings if found.weight is Weight.WARNING]
    survived, failures = _split_at_last_recovery(transcript, failures)
    first = min(failures, key=_rank, default=None)
    if warning := _warning_that_explains(first, warnings):
        first = warning
    if first is None:
        harmless = min(findings, key=lambda found: (not found.phrase, found.start), default=None)
        return Verdict(harmless, [], []) if harmless else None
    for other in (*failures, *warnings):
        is_firm = other.weight <= Weight.LIKELY or (
            other.weight is Weight.WARNING and other.cause not in STICKY
        )
        if is_firm and first.cause in BRINGS_ABOUT.get(other.cause, ()):
            first = other
    related = [found for found in (*failures, *warnings) if found is not first]
    return Verdict(_with_figures(transcript, first, related), related, survived)


def _rank(found: Finding) -> tuple[Weight, bool, int]:
    """Of equally telling messages the earliest wins, but one that points to no cause yields to any other."""
    is_stray = found.cause is Cause.NOT_GPU and found.weight is Weight.ECHO
    return found.weight, found.cause is Cause.UNKNOWN or is_stray, found.start


def _is_ordinary(found: Finding) -> bool:
    return found.cause is Cause.NOT_GPU and found.weight is Weight.VAGUE


def _split_at_last_recovery(
    transcript: Transcript, failures: list[Finding]
) -> tuple[list[Finding], list[Finding]]:
    """An error was survived if work went on after it, and the program then failed afresh."""
    start = recovered = 0
    for at, (earlier, later) in enumerate(pairwise(failures), 1):
        if earlier.cause in STICKY and earlier.weight is Weight.STATED and at > start:
            break
        if _went_on(transcript, earlier, later):
            recovered = at
        if recovered > start and _is_fresh(later, failures, start, recovered):
            start = recovered
    return failures[:start], failures[start:]


def _is_fresh(found: Finding, failures: list[Finding], start: int, end: int) -> bool:
    if found.weight <= Weight.LIKELY or _is_ordinary(found):
        return True
    # A timeout or an abort may come long after its cause, but not after a mere caught exception.
    earlier = failures[max(start, end - _MOST_TRIED) : end]
    return found.weight <= Weight.ENDING and all(each.weight > Weight.LIKELY for each in earlier)


def _went_on(transcript: Transcript, earlier: Finding, later: Finding) -> bool:
    steps = 0
    for index in range(transcript.index_at(earlier.end - 1) + 1, transcript.index_at(later.start)):
        steps += bool(_PROGRESS.search(transcript.lines[index].body, 0, 200))
        if steps >= _PROGRESS_LINES:
            return True
    return False


def _warning_that_explains(first: Finding | None, warnings: list[Finding]) -> Finding | None:
    """A warning is the answer when nothing failed, or when what failed names no cause of its own."""
    if first is not None:
        is_guess = first.cause is Cause.LIBRARY_MEMORY and first.weight > Weight.STATED
        if not (is_guess or first.weight is Weight.ECHO or first.cause is Cause.UNKNOWN):
            return None
        # A library that finds no room is better explained by itself than by a pool that found none.
        ruled_out = {Cause.UNKNOWN, Cause.CAPACITY} if is_guess else {Cause.UNKNOWN}
        warnings = [found for found in warnings if found.cause not in ruled_out]
    # Where there is no GPU, its libraries are missing too, and installing them would not help.
    return min(
        warnings,
        key=lambda found: (
            found.cause is Cause.UNKNOWN,
            found.cause is Cause.MISSING_LIBRARY,
            found.is_vague_warning,
            found.start,
        ),
        default=None,
    )


def _with_figures(transcript: Transcript, first: Finding, related: list[Finding]) -> Finding:
    if first.cause is Cause.LIBRARY_MEMORY and first.weight > Weight.STATED:
        gpu = oom_sizes.at_library_failure(transcript.tight, first.start)
        return first._replace(meaning=(gpu and oom_analysis.judge_library(*gpu)) or first.meaning)
    if first.cause is not Cause.CAPACITY:
        return first
    for found in [first, *(each for each in related if each.cause is Cause.CAPACITY)][:_MOST_TRIED]:
        if meaning := oom_analysis.judge(oom_sizes.read(transcript.tight, found.start)):
            return found._replace(meaning=meaning)
    if meaning := next(filter(None, _by_circumstance(transcript, first, related)), None):
        return first._replace(meaning=meaning)
    if first.meaning.says:
        return first
    says = oom_analysis.without_proof(oom_sizes.read(transcript.tight, first.start))
    weight, fix = max(first.weight, Weight.LIKELY), first.meaning.fix or WHO_ELSE
    return first._replace(meaning=first.meaning._replace(weight=weight, says=says, fix=fix))


def _by_circumstance(
    transcript: Transcript, first: Finding, related: list[Finding]
) -> Iterator[Meaning | None]:
    """Readings of the figures around a message that has too few of its own, the most telling first."""
    text = transcript.tight
    if gpu := oom_sizes.at_startup(text, first.start, transcript.start_of(_OPENING_LINES)):
        yield oom_analysis.judge_startup(*gpu)
    if (granted := oom_sizes.granted(text, first.start)) is not None:
        yield oom_analysis.judge_granted(granted)
    # TensorFlow gives the request in a warning, then its pool, and only then raises.
    start = min(found.start for found in (first, *related) if found.cause is Cause.CAPACITY)
    if (request := oom_sizes.read(text, start).request) and (arena := oom_sizes.arena(text, start)):
        yield oom_analysis.judge_arena(request, *arena)
    yield oom_analysis.judge_pool(oom_sizes.read(text, first.start))
