"""Runs one launcher on one workload, and watches from outside."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TextIO

import pynvml
from harness import Stage, StepFailed, Usage, poll, repeating, tail

from sweeps import launchers
from sweeps.results import OURS, UNDER_MPS, Outcome, Run
from sweeps.venue import Venue
from sweeps.workloads import Training


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass
class Meter:
    venue: Venue
    trainings: Sequence[Training]
    largest_peak_bytes: int
    log: TextIO
    timeline: bool

    def measure(self, stage: Stage, launcher: str, alone: Sequence[Outcome], timeout_s: float) -> Run:
        gpu, ours = self.venue.gpu, launcher in OURS
        for training in self.trainings:
            training.result_path(stage.folder).unlink(missing_ok=True)
        at_once = max(1, gpu.free_bytes() // self.largest_peak_bytes)
        command = launchers.prepare(launcher, self.trainings, alone, stage.folder, gpu.index, at_once)
        variables = self.venue.peer_variables if launcher in launchers.PEERS else {}
        old_logs = _logs(stage)
        usage, busy = Usage(gpu), list[int]()

        def sample_busy() -> None:
            with contextlib.suppress(pynvml.NVMLError):
                busy.append(gpu.busy_percent())

        print(f"===== {launcher}: {command}", file=self.log)
        with contextlib.ExitStack() as watchers:
            if launcher in UNDER_MPS:
                variables = variables | watchers.enter_context(launchers.hand_started_mps(stage))
            watchers.enter_context(repeating(usage.sample, 0.02))
            watchers.enter_context(repeating(sample_busy, 0.25))
            origin = now()
            program = stage.start(launcher, ["sh", "-c", f"exec {command} >&2"], **variables)
            if ours and self.timeline:
                watchers.enter_context(self._timeline(stage, origin))
            has_ended = poll(lambda: program.process.poll() is not None, timeout_s)
            total_s = now() - origin

        said = program.stderr
        run = Run(
            launcher,
            total_s,
            [_outcome(stage, training, origin, usage) for training in self.trainings],
            parks=said.count(launchers.PARKED) if ours else None,
            reruns=said.count(launchers.RERUN[launcher]) if launcher in launchers.RERUN else None,
            busy_percent=fmean(busy) if busy else None,
        )
        if not has_ended:
            run.problem = f"stopped after {total_s:.0f} s"
        elif all(outcome.started_s is None for outcome in run.outcomes):
            run.problem = "no job started"
        elif launcher == "mps" and launchers.WITHOUT_MPS in said:
            run.problem = "a job ran without MPS"
        elif (status := program.process.returncode) < 0 or (status and run.is_complete):
            run.problem = f"exit status {status}"  # not just a report of jobs that gave no result

        new_logs = (
            f"--- {name}\n{text}" for name, text in _logs(stage).items() if text != old_logs.get(name)
        )
        print(
            said, *new_logs, *([] if has_ended else [stage.overview()]), sep="\n", file=self.log, flush=True
        )
        if not run.is_complete and (run.problem or not launcher.startswith("together")):
            print(f"{launcher} did not finish every job. Its last words:\n{tail(said, 8)}")
        return run

    @contextlib.contextmanager
    def _timeline(self, stage: Stage, origin: float) -> Iterator[None]:
        def note() -> None:
            try:
                status = stage.status()
            except (StepFailed, ValueError) as error:
                status = {"error": str(error)}
            print(json.dumps({"time_s": round(now() - origin, 2), **status}), file=self.log)

        with repeating(note, 1):
            yield


def _logs(stage: Stage) -> dict[str, str]:
    of_gpusched = sorted(stage.folder.glob("gpusched_logs/*.log"))
    return stage.logs() | {path.name: path.read_text(errors="replace") for path in of_gpusched}


def _outcome(stage: Stage, training: Training, origin: float, usage: Usage) -> Outcome:
    try:
        result = json.loads(training.result_path(stage.folder).read_text())
    except (FileNotFoundError, ValueError):
        return Outcome(training.name)
    times = {key: result[key] - origin for key in ("started_s", "imported_s", "ended_s") if key in result}
    outcome = Outcome(training.name, **times, loss=result.get("loss"))
    outcome.peak_bytes = usage.peak_bytes([result["pid"]])
    if outcome.peak_bytes and outcome.ended_s is not None:
        # A launcher must be told of the context too, which NVML counts and PyTorch does not.
        outside_pool_bytes = max(0, outcome.peak_bytes - result["pool_bytes"])
        outcome.usual_bytes = result["training_bytes"] + outside_pool_bytes
    return outcome
