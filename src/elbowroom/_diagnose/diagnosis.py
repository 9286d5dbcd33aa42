"""What `explain` answers. The fields are those of its JSON."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Evidence:
    line: int
    text: str


@dataclass(frozen=True)
class Location:
    file: str
    line: int


@dataclass(frozen=True)
class Diagnosis:
    """Why a program failed. `str()` gives the text that `elbowroom explain` prints."""

    cause: str
    summary: str
    evidence: list[Evidence]
    fixes: list[str]
    location: Location | None

    def __str__(self) -> str:
        from elbowroom._diagnose.display import render

        return render(self)
