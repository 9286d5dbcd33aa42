"""What a sweep measured, and its form in JSON. Unknown is None."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

LAUNCHERS = {
    "serial": "simple_gpu_scheduler (one at a time)",
    "together": "Everything at once",
    "peaks": "gpusched, told the true peaks",
    "usual": "gpusched, told the usual sizes",
    "cold": "Elbowroom, cold",
    "warm": "Elbowroom, warm",
    "together-mps": "Everything at once, under MPS",
    "peaks-mps": "gpusched, true peaks, under MPS",
    "usual-mps": "gpusched, usual sizes, under MPS",
    "mps": "Elbowroom, cold, with --mps",
}
OURS = ("cold", "warm", "mps")
UNDER_MPS = {f"{peer}-mps": peer for peer in ("together", "peaks", "usual")}  # with a daemon started by hand
PLAIN_PEERS = [launcher for launcher in LAUNCHERS if launcher not in (*OURS, *UNDER_MPS)]
SOURCES = ("reference", "serial")  # of each job's sizes and its result alone; the first is no contestant


@dataclass
class Outcome:
    """One training's fate, at its last attempt. Times are from the start of its launcher."""

    name: str
    started_s: float | None = None
    imported_s: float | None = None
    ended_s: float | None = None
    usual_bytes: int | None = None
    peak_bytes: int | None = None
    loss: float | None = None


@dataclass
class Run:
    """One launcher's go at a workload."""

    launcher: str
    total_s: float
    outcomes: list[Outcome]
    parks: int | None = None
    reruns: int | None = None
    busy_percent: float | None = None
    problem: str | None = None  # why it was cut short; its times then compare with nothing
    is_outrun: bool = False  # it was cut short only because another peer had taken less time
    earlier: bool = False  # carried over from a saved result

    @property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.ended_s is not None]

    @property
    def is_complete(self) -> bool:
        return self.problem is None and len(self.finished) == len(self.outcomes)

    @property
    def mean_s(self) -> float | None:
        """The mean time to a result, of the jobs that gave one."""
        times_s = [outcome.ended_s for outcome in self.outcomes if outcome.ended_s is not None]
        return fmean(times_s) if times_s else None


@dataclass
class Report:
    workload: str
    jobs: list[str]
    gpu: str
    capacity_gib: int
    bytecode: str
    setup: dict[str, Any] = field(default_factory=dict)
    alone: list[Outcome] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> Report:
        """Raises OSError or ValueError."""
        saved = json.loads(path.read_text())
        try:
            runs = [
                Run(**run | {"outcomes": [Outcome(**o) for o in run["outcomes"]]}) for run in saved["runs"]
            ]
            return cls(**saved | {"alone": [Outcome(**o) for o in saved["alone"]], "runs": runs})
        except (KeyError, TypeError):
            raise ValueError("it is not a result of sweep.py") from None

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def add(self, run: Run) -> None:
        runs = {other.launcher: other for other in (*self.runs, run)}
        self.runs = [runs[launcher] for launcher in LAUNCHERS if launcher in runs]
        is_as_good = run.launcher == "together" and run.is_complete and not self.alone
        if is_as_good or (run.launcher in SOURCES and (run.is_complete or not self.alone)):
            self.alone = run.finished

    def inherit(self, earlier: Report, chosen: list[str]) -> None:
        """Take a saved result's sizes, and its losses and the other launchers' times where they compare.

        On another GPU, cuDNN may choose other algorithms, which round differently.
        """
        is_alike = earlier.gpu == self.gpu
        self.alone = [outcome if is_alike else replace(outcome, loss=None) for outcome in earlier.alone]
        if (earlier.gpu, earlier.bytecode) == (self.gpu, self.bytecode):
            self.runs = [replace(run, earlier=True) for run in earlier.runs if run.launcher not in chosen]

    @property
    def fastest_peer(self) -> Run | None:
        """The fastest of those without MPS that finished every job: failing is quick."""
        peers = (run for run in self.runs if run.is_complete and run.launcher in PLAIN_PEERS)
        return min(peers, key=lambda run: run.total_s, default=None)

    @property
    def shortest_job_s(self) -> float:
        """The least time that a job has taken from its imports to its result, under any launcher."""
        ended = (*self.alone, *(outcome for run in self.runs for outcome in run.finished))
        return min(
            (each.ended_s - each.imported_s for each in ended if each.ended_s and each.imported_s), default=0
        )

    def beside_alone(self, run: Run) -> list[tuple[Outcome, Outcome]]:
        """Each finished job with the same job alone, where that is known."""
        alone = {outcome.name: outcome for outcome in self.alone if outcome.loss is not None}
        return [(outcome, alone[outcome.name]) for outcome in run.finished if outcome.name in alone]

    def differences(self, run: Run) -> list[tuple[Outcome, Outcome]]:
        return [(outcome, alone) for outcome, alone in self.beside_alone(run) if outcome.loss != alone.loss]
