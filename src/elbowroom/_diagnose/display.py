"""A diagnosis, on one screen."""

from __future__ import annotations

import textwrap

from elbowroom._diagnose.diagnosis import Diagnosis

WIDTH = 100


def render(diagnosis: Diagnosis, width: int = WIDTH) -> str:
    def item(label: str, text: str) -> str:
        return textwrap.fill(
            text,
            width,
            initial_indent=label,
            subsequent_indent=" " * len(label),
            break_long_words=False,  # so that a path or a setting can be copied
            break_on_hyphens=False,
        )

    lines = [item("Cause: ", diagnosis.cause), item(" " * 7, diagnosis.summary)]
    if diagnosis.location:
        lines.append(f"Where: {diagnosis.location.file}:{diagnosis.location.line}")
    if diagnosis.evidence:
        digits = max(len(str(each.line)) for each in diagnosis.evidence)
        lines += [
            "",
            "Evidence:",
            *(item(f"  line {each.line:>{digits}}: ", each.text) for each in diagnosis.evidence),
        ]
    lines += [
        "",
        "What to do:",
        *(item(f"  {number}. ", fix) for number, fix in enumerate(diagnosis.fixes, 1)),
    ]
    return "\n".join(lines)
