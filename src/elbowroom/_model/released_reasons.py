"""Reads what release 0.1.0 stored only as sentences. Never reword these patterns."""

from __future__ import annotations

import re

from elbowroom._model.reasons import Code, Reason, from_text

# The first that matches the start of the sentence. Only the codes that something decides by are here.
_PATTERNS = {
    Code.MACHINE_RESTARTED: r"the machine restarted$",
    Code.TIMED_OUT: r"timed out",
    Code.KILLED: r"killed by ",
    Code.CANCELLED_BY: r"cancelled by ",
    Code.AFTER_FAILED: r"it was to follow \w+ (?P<id>\d+)",
    Code.DATA_LOST: r"it lost its GPU data",
    Code.QUEUE_TIMED_OUT: r"(?:job \d+ \(.*?\) |it )?gave up after --max-wait(?P<no_room>.* has room for )?",
    Code.WAIT_TIMED_OUT: r"gave up waiting for ",
    Code.BESIDE_SERVICE: r"has no room beside a service",
    Code.DEADLOCK: r"is in a deadlock",
}
_DIAGNOSIS = r"(?m)^elbowroom: job \d+ .*? failed: ([a-z-]+(?: at .*)?)\.\n  (\w+: .*)\n"


def gist(log_tail: str) -> list[str]:
    """Return the cause and the summary of the diagnosis with which a log ends, or nothing."""
    found = re.findall(_DIAGNOSIS, log_tail)
    is_last = log_tail.rstrip().rpartition("\n")[2].startswith("  More: elbowroom explain --job ")
    return list(found[-1]) if found and is_last else []


def parse(sentence: str) -> Reason:
    """Return a reason that reads as the sentence does."""
    for code, pattern in _PATTERNS.items():
        if match := re.match(pattern, sentence):
            found = match.groupdict()
            why = Reason(Code.NO_ROOM) if found.get("no_room") else None
            return Reason(code, text=sentence, id=int(found.get("id", 0)), why=why)
    return from_text(sentence)
