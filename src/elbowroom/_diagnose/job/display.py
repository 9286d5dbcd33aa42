"""A job's diagnosis as text: in brief as the job ends, and in full for `explain`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from elbowroom._base.messages import printable, shortened
from elbowroom._base.secrets import NO_SECRETS, Secrets
from elbowroom._platform.tails import read_tail

if TYPE_CHECKING:
    from elbowroom._diagnose.diagnosis import Diagnosis

_LAST_WORDS_BYTES = 16 << 10
_BRIEF_EVIDENCE = 2
_BRIEF_FIXES = 3
_BRIEF_QUOTE = 200
_BRIEF = re.compile(r"^elbowroom: job \d+ .*? failed: ([a-z-]+(?: at .*)?)\.\n  (\w+: .*)\n", re.M)


def brief(title: str, job: int, diagnosis: Diagnosis) -> str:
    """Return the lines with which a failed job ends. None is wrapped, so that a command can be copied."""
    where = f" at {diagnosis.location.file}:{diagnosis.location.line}" if diagnosis.location else ""
    quotes = [each.text for each in diagnosis.evidence[:_BRIEF_EVIDENCE]]
    lines = [
        diagnosis.summary,
        *(f"- {text[:_BRIEF_QUOTE]}{'...' * (len(text) > _BRIEF_QUOTE)}" for text in quotes),
        *(f"{number}. {fix}" for number, fix in enumerate(diagnosis.fixes[:_BRIEF_FIXES], 1)),
        f"More: elbowroom explain --job {job}",
    ]
    return "\n  ".join([f"{title} failed: {diagnosis.cause}{where}.", *lines])


def gist(log_tail: str) -> list[str]:
    """The cause, the line and the summary, from the end of a log that has a brief diagnosis there."""
    found = _BRIEF.findall(log_tail)
    is_last = log_tail.rstrip().rpartition("\n")[2].startswith("  More: elbowroom explain --job ")
    return list(found[-1]) if found and is_last else []


def last_words(log: str, secrets: Secrets = NO_SECRETS) -> list[str]:
    """The gist of the diagnosis with which it ends, or else its last line."""
    try:
        tail = read_tail(log, _LAST_WORDS_BYTES).data.decode(errors="replace")
    except OSError:
        return []
    last = next((line for line in reversed(tail.splitlines()) if line.strip()), "")
    return gist(tail) or [shortened(secrets.hide(last))]


def whole(heading: str, diagnosis: Diagnosis, width: int) -> str:
    from elbowroom._diagnose.display import render

    labels = ["  - " + f"log line {each.line}: " * bool(each.line) for each in diagnosis.evidence]
    return printable(f"{heading}\n\n{render(diagnosis, width, labels)}")
