"""Times the step of a model that is larger than the GPU, under --overflow and beside the alternatives.

Ballast cuts the GPU, so that the model's peak of live tensors is a given percentage of the room for tensors.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness import GIB, MIB, PROGRAMS, Gpu, Program, Stage, StepFailed, print_table

MODELS = ("gpt2", "resnet", "llama", "bert", "vit")
TIMEOUT_S = 120.0
LEAST_STEPS = 4
STOCK_PERCENT = 125  # at which save_on_cpu and accelerate's offload are timed
WAYS = {"overflow": {}, "latest": {"_ELBOWROOM_NO_PLACEMENT": "1"}}


@dataclass
class Run:
    results: list[float]
    times: list[float]
    live_bytes: int
    reserved_bytes: int
    context_bytes: int
    overflow_bytes: int

    @property
    def step_s(self) -> float:
        """The median of the last quarter of the steps."""
        return statistics.median(self.times[-max(2, len(self.times) // 4) :])

    @property
    def settling_s(self) -> float:
        """The time until three steps in a row were within a quarter of the final speed."""
        fast = [seconds <= 1.25 * self.step_s for seconds in self.times]
        return sum(self.times[: next((at for at in range(len(fast)) if all(fast[at : at + 3])), None)])


def command(model: str) -> list[Any]:
    return [sys.executable, PROGRAMS / "outgrowing.py", model]


def measure(gpu: Gpu, stage: Stage, program: Program, seconds: float, share: float = 0) -> Run:
    free_bytes = gpu.free_bytes()
    answer = json.loads(program.ask("steps", seconds, LEAST_STEPS, share, timeout_s=TIMEOUT_S))
    job = stage.jobs().get(program.name, {})
    context_bytes = free_bytes - gpu.free_bytes() - answer["reserved_bytes"]
    program.finish()
    print(program.stderr, end="", file=sys.stderr)
    return Run(**answer, context_bytes=context_bytes, overflow_bytes=job.get("overflow_bytes") or 0)


def unconstrained(gpu: Gpu, models: list[str], shares: list[float]) -> dict[tuple[str, float], Run]:
    """Run each model on the whole GPU, with each share of it offloaded by the stock remedy."""
    with Stage(gpu) as stage:
        programs = {key: stage.start(key[0], command(key[0])) for key in itertools.product(models, shares)}
        for program in programs.values():
            program.expect("ready", TIMEOUT_S)
        return {
            key: measure(gpu, stage, each, 0 if key[1] else 1.5, key[1]) for key, each in programs.items()
        }


def compare(gpu: Gpu, options: argparse.Namespace) -> Iterator[list[str]]:
    """Yield a row for each model, percentage and way."""
    share = 1 - 100 / STOCK_PERCENT
    references = unconstrained(gpu, options.models, [0, share])
    with contextlib.ExitStack() as stack:
        started = []  # all at once, since the imports take longer than the steps
        for model, percent, way in itertools.product(options.models, options.percents, options.ways):
            alone = references[model, 0]
            capacity_mib = (alone.live_bytes * 100 // percent + alone.context_bytes) // MIB
            stage = stack.enter_context(Stage(gpu, ELBOWROOM_CAPACITY=f"{capacity_mib}M"))
            program = stage.run(model, command(model), "--overflow", "100%", **WAYS[way])
            started.append((model, percent, way, capacity_mib, stage, program))
        ballast = stack.enter_context(Stage(gpu)).ballast()
        for *_, program in started:
            program.expect("ready", TIMEOUT_S)
        for model, percent, way, capacity_mib, stage, program in started:
            ballast.ask("free")
            ballast.ask("leave", capacity_mib * MIB)
            alone, run = (
                references[model, 0],
                measure(gpu, stage, program, options.seconds * (way == "overflow")),
            )
            if run.results[: len(alone.results)] != alone.results[: len(run.results)]:
                raise StepFailed(f"{model} at {percent}% gave other results than alone")
            stock = references[model, share] if percent == STOCK_PERCENT else None
            times = [f"{each.step_s * 1e3:.0f}" if each else "" for each in (alone, run, stock)]
            sizes = [f"{each / GIB:.1f}" for each in (alone.live_bytes, run.overflow_bytes)]
            row = [model, f"{percent}%", way, *times, *sizes, f"{run.settling_s:.1f}"]
            print(*row, "| steps:", *(f"{each * 1e3:.0f}" for each in run.times[:40]), file=sys.stderr)
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--percents", nargs="+", type=int, default=[110, 125, 150])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seconds", type=float, default=9.0, help="of steps under --overflow")
    options, gpu = parser.parse_args(), Gpu.or_exit()
    heading = "model, size, way, alone ms, step ms, stock ms, live GiB, in host GiB, settled s"
    print(gpu)
    print_table([heading.split(", "), *compare(gpu, options)])


if __name__ == "__main__":
    main()
