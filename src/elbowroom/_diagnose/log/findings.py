"""Where a transcript shows a known sign."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from elbowroom._diagnose.causes import GPU_MEMORY, INSTALLATION, Cause
from elbowroom._diagnose.log.tracebacks import Tracebacks
from elbowroom._diagnose.log.transcript import Transcript, plain, tight_pattern
from elbowroom._diagnose.patterns import SIGNS
from elbowroom._diagnose.patterns.model import Meaning, Sign, Weight

_AT_EACH_END = 40  # appearances of one phrase that are looked at
_REACH, _FAR_REACH = 300, 2500  # characters: a message's length, and a traceback's

# Advice, as in "If you run out of memory, lower the batch size".
SUPPOSITION = re.compile(
    r"(?i)\b(?:if|whether|in case|avoids?|avoiding|prevents?|may|might|risk"
    r"|(?:can|could|will) (?:cause|lead|result)|(?:when|should) you|without)\b[a-z ,'\"`/-]{0,50}$"
)
WARNING = re.compile(
    r"(?<!NCCL )\b(?:\w*Warning|WARNING|warning|WARN)\b|(?:^|\s)W(?:\d{4})? \S|\[W[ :\]\d]"
    r"|failed call to cuInit"
)
_QUOTES_DATA = re.compile(r"(?:Key|Name)Error: ")
_NAMES_A_TEST = re.compile(r"\btest_\w*$")
_GOES_ON = re.compile(
    r"(?i)retrying|trying again|falling back|skipping (?:this |the )?batch|reducing (?:the )?batch"
)


class Finding(NamedTuple):
    start: int  # offsets in the transcript
    end: int
    meaning: Meaning
    phrase: str = ""  # empty for an error that no sign covers
    is_vague_warning: bool = False

    @property
    def cause(self) -> Cause:
        return self.meaning.cause

    @property
    def weight(self) -> Weight:
        return self.meaning.weight


def find(transcript: Transcript, tracebacks: Tracebacks) -> list[Finding]:
    return _outermost(sorted(_known(transcript, tracebacks), key=lambda found: (found.start, -found.end)))


@functools.cache
def _signs_by_phrase() -> dict[str, list[Sign]]:
    table = defaultdict(list)
    for sign in SIGNS:
        table[plain(sign.phrase)].append(sign)
    return table


_pattern = functools.cache(tight_pattern)


def _known(transcript: Transcript, tracebacks: Tracebacks) -> Iterator[Finding]:
    for phrase, signs in _signs_by_phrase().items():
        for start, end in transcript.find(phrase, _AT_EACH_END):
            if transcript.index_at(start) in tracebacks.code:
                continue
            if _QUOTES_DATA.match(transcript.lines[transcript.index_at(start)].body):
                continue
            for sign in signs:
                if found := _fit(transcript, sign, start, end):
                    yield _in_context(transcript, found._replace(phrase=phrase))
                    break


def _fit(transcript: Transcript, sign: Sign, start: int, end: int) -> Finding | None:
    text = transcript.tight
    after = _pattern(sign.after).match(text, end, end + 2 * _REACH)
    if text.startswith("=", end) and after and not after[0]:  # a setting's name, as in nccl_timeout=600
        return None
    # A phrase's own opening punctuation is no part of where it was found.
    before = _pattern(f"(?:{sign.before})[^a-z0-9]{{0,3}}$")
    if not after or (sign.before and not before.search(text, max(start - _REACH, 0), start)):
        return None
    if sign.near and not _pattern(sign.near).search(text, max(start - _FAR_REACH, 0), end + _FAR_REACH):
        return None
    if sign.line and not re.search(sign.line, transcript.lines[transcript.index_at(start)].body):
        return None
    meaning = sign.meaning if isinstance(sign.meaning, Meaning) else sign.meaning.get(int(after[1]))
    if meaning is None:
        return None
    return Finding(start, after.end() if meaning.weight is Weight.HARMLESS else end, meaning)


def _in_context(transcript: Transcript, found: Finding) -> Finding:
    """The same words are a failure in one line, and a warning or mere advice in another."""
    if found.weight is Weight.HARMLESS:
        return found
    index, column = transcript.index_at(found.start), transcript.column_of(found.start)
    line = transcript.lines[index].text
    before = transcript.lead_up(index) + line[:column]
    is_memory = found.cause in GPU_MEMORY | {Cause.HOST_MEMORY, Cause.UNKNOWN}
    if _NAMES_A_TEST.search(before[-80:]) or (is_memory and SUPPOSITION.search(before[-80:])):
        return found._replace(meaning=Meaning(Cause.NOT_GPU, Weight.HARMLESS))
    if found.weight < Weight.VAGUE and transcript.tight.startswith("?", found.end):  # the program's own guess
        found = found._replace(meaning=found.meaning._replace(weight=Weight.VAGUE))
    can_go_on = is_memory or found.cause in INSTALLATION
    if can_go_on and (WARNING.search(before[-_REACH:]) or _GOES_ON.search(line)):
        meaning = found.meaning._replace(weight=Weight.WARNING)
        return found._replace(meaning=meaning, is_vague_warning=found.weight is Weight.VAGUE)
    return found


def _outermost(findings: list[Finding]) -> list[Finding]:
    kept: list[Finding] = []
    for found in findings:
        if not kept or found.end > kept[-1].end:
            kept.append(found)
    return kept
