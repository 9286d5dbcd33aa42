"""The doctor's findings, under a heading for the machine and one for each GPU."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from itertools import groupby

from elbowroom._base.messages import count, printable
from elbowroom._doctor.findings import Finding

_SERIOUS = ("problem", "warning")


def render(findings: Sequence[Finding], names: Mapping[int, str], width: int) -> str:
    lines = []
    longest = max(len(finding.check) for finding in findings)
    for gpu, group in groupby(findings, lambda finding: finding.gpu):
        lines.append("This machine" if gpu is None else printable(f"GPU {gpu}: {names[gpu]}"))
        for finding in group:
            status = finding.status.upper() if finding.status in _SERIOUS else finding.status
            label = f"  {status:<7}  {finding.check:<{longest}}  "
            lines += _wrapped(label, finding.summary, width)
            if finding.fix:
                word = "Fix: " if finding.status in _SERIOUS else ""
                lines += _wrapped(" " * len(label), word + finding.fix, width)
        lines.append("")
    problems, warnings = (sum(finding.status == status for finding in findings) for status in _SERIOUS)
    return "\n".join([*lines, f"{count(problems, 'problem')} and {count(warnings, 'warning')}."])


def _wrapped(label: str, text: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,  # so that a path or a setting can be copied
        break_on_hyphens=False,
    )
