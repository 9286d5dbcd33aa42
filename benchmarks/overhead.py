"""What Elbowroom costs, each figure beside its ungoverned peer from the same run.

  step        time added to a training step that the GPU bounds, between processes
  small-step  time added to a training step that its launches bound: with and without the shim in one process
  tracing     time that the tracing of memory adds to that step and to tiny operations, likewise
  launch      time added to a kernel launch, likewise in one process
  allocation  time of an allocation and its free, plain and stream-ordered, likewise in one process
  native      time added to a kernel launch from an nvcc-built program, between processes
  start       `elbowroom run -- true` against a bare Python start, with the governor up
  resume      from a neighbour's cuMemFree to the return of the allocation that waited for it
  idle        the governor's memory and CPU share beside one quiet job

All but the steps, `tracing` and `native` also run on the simulated GPU: set ELBOWROOM_SIMULATE=1x8G.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import random
import shutil
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median, variance
from typing import NamedTuple

import psutil
from harness import (
    ALLOCATOR,
    ELBOWROOM,
    GIB,
    MIB,
    PROGRAMS,
    START_TIMEOUT_S,
    Command,
    Gpu,
    Program,
    Stage,
    StepFailed,
    build_with_nvcc,
    duration,
    print_table,
)

from elbowroom._base import sizes

MIN_ROUNDS = 5
GROUPS = 10
TIMED_TORCH = (sys.executable, PROGRAMS / "timed_torch.py")
ALLOCATIONS = (
    ("plain", "plain", (4096, 2 * MIB, 64 * MIB, GIB, 16 * GIB)),
    ("kept", "stream-ordered, kept by the pool", (4096, 2 * MIB, 64 * MIB, GIB)),
    ("released", "stream-ordered, released by a sync", (4096, 2 * MIB, 64 * MIB, GIB)),
)


class Round(NamedTuple):
    """The seconds that some work took past the shim, through it, and past it again."""

    before_s: float
    through_s: float
    after_s: float

    @property
    def bare_s(self) -> float:
        return (self.before_s + self.after_s) / 2


class Row(NamedTuple):
    measure: str
    ungoverned: str
    governed: str
    result: str
    target: str


def excess(sample: Sequence[float], baseline: Sequence[float]) -> str:
    """How much longer one group of processes takes than another, give or take two standard errors."""
    error = math.sqrt(variance(sample) / len(sample) + variance(baseline) / len(baseline))
    return f"{fmean(sample) / fmean(baseline) - 1:+.2%} +/- {2 * error / fmean(baseline):.2%}"


class Contest:
    """Governed and ungoverned copies of a program, taking short turns.

    Two copies of a program differ by more than the cost being measured, and the machine drifts. So each turn
    is compared with the others of its round, each process gets the median of its turns, and the uncertainty
    comes from the spread between processes. The control, one half of the ungoverned copies against the other,
    shows what no difference looks like. The governor runs throughout, so a cost that it laid on every user of
    the GPU alike would not show.
    """

    def __init__(self, stage: Stage, command: Command, copies: int, *, on_one_core: bool) -> None:
        self.governed: list[Program] = []
        self.ungoverned: list[Program] = []
        for index in range(3 * copies):  # mixed, in case the order of starting matters
            group, start = (self.governed, stage.run) if index % 3 == 1 else (self.ungoverned, stage.start)
            group.append(start(f"copy-{index}", command, PYTHONHASHSEED="0", OMP_NUM_THREADS="1"))
        pids = [int(copy.expect("ready", 2 * START_TIMEOUT_S)) for copy in self.governed + self.ungoverned]
        core = max(os.sched_getaffinity(0))
        for pid in pids if on_one_core else ():
            for thread in psutil.Process(pid).threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, {core})

    def compare(self, measure: str, request: str, seconds: float) -> Row:
        copies = self.governed + self.ungoverned
        rounds: list[dict[Program, float]] = []
        deadline = time.monotonic() + seconds
        while len(rounds) < MIN_ROUNDS or time.monotonic() < deadline:
            rounds.append({copy: float(copy.ask(request)) for copy in random.sample(copies, len(copies))})

        paces = [median(turns.values()) for turns in rounds]

        def typical_s(copy: Program) -> float:
            ratios = (turns[copy] / pace for turns, pace in zip(rounds, paces, strict=True))
            return median(ratios) * median(paces)

        governed = [typical_s(copy) for copy in self.governed]
        ungoverned = [typical_s(copy) for copy in self.ungoverned]
        print(f"{measure}, by process, over {len(rounds)} rounds")
        print("  governed:  ", ", ".join(map(duration, sorted(governed))))
        print("  ungoverned:", ", ".join(map(duration, sorted(ungoverned))))
        result = f"{excess(governed, ungoverned)} (control {excess(ungoverned[::2], ungoverned[1::2])})"
        return Row(measure, duration(fmean(ungoverned)), duration(fmean(governed)), result, "1%")


def paired_row(measure: str, groups: Sequence[Sequence[Round]]) -> Row:
    """Compare the two routes. Each group counts by its median, and their spread gives the uncertainty."""
    bare = fmean(median(each.bare_s for each in group) for group in groups)
    added_s = [median(each.through_s - each.bare_s for each in group) for group in groups]
    added, error = fmean(added_s), math.sqrt(variance(added_s) / len(added_s))
    result = f"{added / bare:+.2%} +/- {2 * error / bare:.2%} ({added * 1e9:+,.0f} ns)"
    return Row(measure, duration(bare), duration(bare + added), result, "1%")


def build_with_cc(stage: Stage, name: str) -> Path:
    program = stage.folder / name
    stage.call(
        [os.environ.get("CC", "cc"), "-std=gnu11", "-O2", PROGRAMS / f"{name}.c", "-o", program, "-ldl"]
    )
    return program


def measure_step(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    contest = Contest(stage, [*TIMED_TORCH, 128, 224], options.copies, on_one_core=False)
    yield contest.compare("ResNet-18 step, 128 images of 224 px", "step", 3 * options.seconds)


def measure_small_step(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    program = stage.run("training", [*TIMED_TORCH, 32, 64], OMP_NUM_THREADS="1")
    program.expect("ready", START_TIMEOUT_S)
    print(program.ask("find_routes", timeout_s=START_TIMEOUT_S))
    for measure, work, seconds in (
        ("ResNet-18 step, 32 images of 64 px, paired", "step", 3 * options.seconds),
        ("PyTorch tiny operation, paired", "operation", options.seconds / 2),
    ):
        answers = [program.ask("pair", work, seconds / GROUPS) for _ in range(GROUPS)]
        yield paired_row(measure, [[Round(*each) for each in json.loads(answer)] for answer in answers])
    if program.ask("is_bypass_whole") != "True":
        raise StepFailed("some launches still passed through the shim, so those rows understate its cost")


def measure_tracing(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    pytorch = stage.run("pytorch", [*TIMED_TORCH, 32, 64], OMP_NUM_THREADS="1")
    cupy = stage.run("cupy", [sys.executable, PROGRAMS / "timed_cupy.py"])
    for program in (pytorch, cupy):
        program.expect("ready", START_TIMEOUT_S)
    for program, measure, work, seconds in (
        (pytorch, "ResNet-18 step, 32 images of 64 px", "step", 3 * options.seconds),
        (pytorch, "PyTorch operation that allocates 32 bytes", "tiny", options.seconds / 4),
        (pytorch, "PyTorch operation that allocates 1 MiB", "mebibyte", options.seconds / 4),
        (cupy, "CuPy operation that allocates 32 bytes", "tiny", options.seconds / 4),
        (cupy, "CuPy operation that allocates 1 MiB", "mebibyte", options.seconds / 4),
    ):
        answers = [program.ask("trace", work, seconds / GROUPS) for _ in range(GROUPS)]
        groups = [[Round(*each) for each in json.loads(answer)] for answer in answers]
        yield paired_row(f"tracing: {measure}", groups)


def measure_native(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    program = build_with_nvcc(PROGRAMS / "timed_launch.cu", stage.folder)
    contest = Contest(stage, [program], options.copies, on_one_core=True)
    yield contest.compare("raw kernel launch", "launch", options.seconds)


def measure_launch(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    # Where code lies in memory matters a little, and differs between processes.
    command = [
        *ELBOWROOM,
        "run",
        "--",
        build_with_cc(stage, "paired_launch"),
        options.seconds / options.copies,
    ]
    outputs = [stage.call(command, START_TIMEOUT_S) for _ in range(options.copies)]
    groups = [[Round(*map(float, line.split())) for line in output.splitlines()] for output in outputs]
    yield paired_row("kernel launch, paired", groups)


def measure_allocation(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    program = stage.run("allocations", [build_with_cc(stage, "paired_allocation")])
    free_bytes = int(program.expect("ready", START_TIMEOUT_S))
    for way, title, sizes_bytes in ALLOCATIONS:
        for size_bytes in (size for size in sizes_bytes if 3 * size < 2 * free_bytes):
            answer = program.ask(way, size_bytes, options.seconds / 10)
            rounds = [Round(*map(float, each.split())) for each in answer.rstrip(",").split(",")]
            bare_s, through_s = median(r.bare_s for r in rounds), median(r.through_s for r in rounds)
            result = f"{through_s / bare_s:.2f} times, over {len(rounds)} rounds"
            measure = f"allocate and free {sizes.size(size_bytes)}, {title}"
            yield Row(measure, duration(bare_s), duration(through_s), result, "2 times")


def start_quiet_job(stage: Stage) -> None:
    """Keep the governor up, and give it something to watch."""
    job = stage.run("quiet", ALLOCATOR)
    job.expect("ready", START_TIMEOUT_S)
    job.ask("take", 16 * MIB)


def measure_start(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    def seconds(command: Command) -> float:
        started = time.perf_counter()
        stage.call(command)
        return time.perf_counter() - started

    script = shutil.which("elbowroom", path=Path(sys.executable).parent) or shutil.which("elbowroom")
    commands = [sys.executable, "-c", "pass"], [*([script] if script else ELBOWROOM), "run", "--", "true"]
    start_quiet_job(stage)
    pairs = [[seconds(command) for command in commands] for _ in range(1 + options.repeats)]
    bare_s, governed_s = map(median, zip(*pairs[1:], strict=True))  # the first pair fills caches
    measure = f"{'' if script else 'python -m '}elbowroom run -- true"
    result = f"{governed_s / bare_s:.1f} times `python -c pass`"
    yield Row(measure, duration(bare_s), duration(governed_s), result, "10 times")


def measure_resume(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    waiter = stage.run("waiter", ALLOCATOR)
    neighbours = {"governed": stage.run("neighbour", ALLOCATOR)}
    if stage.gpu:
        neighbours["foreign"] = stage.start("stranger", ALLOCATOR)
    for program in (waiter, *neighbours.values()):
        program.expect("ready", START_TIMEOUT_S)
    # The waiter holds most of the GPU itself. The contested block is then small, and the driver's own time
    # to clear and map it does not swamp ours.
    block_bytes = min(GIB, int(waiter.ask("room")) // 4)
    waiter.ask("leave", block_bytes * 3 // 2)

    for kind, neighbour in neighbours.items():
        delays_s = []
        for _ in range(options.repeats):
            neighbour.ask("take", block_bytes)
            waiter.send("take", block_bytes)
            stage.await_state(waiter, "blocked")
            time.sleep(random.uniform(0, 0.2))  # out of step with any polling
            freed_at = float(neighbour.ask("free"))
            delays_s.append(float(waiter.expect("take")) - freed_at)
            waiter.ask("free")
        result = f"worst of {len(delays_s)}: {duration(max(delays_s))}"
        yield Row(f"resume, {kind} neighbour", "fails", duration(median(delays_s)), result, "50 ms")


def measure_idle(stage: Stage, options: argparse.Namespace) -> Iterator[Row]:
    start_quiet_job(stage)
    governor = psutil.Process(stage.status()["governor_pid"])
    time.sleep(1)  # let the job's start-up pass
    clock = ~governor.pid << 3 | 2  # Linux's id for a process's CPU clock; /proc counts only in ticks
    before_s, started = time.clock_gettime(clock), time.monotonic()
    time.sleep(options.idle_seconds)
    elapsed_s = time.monotonic() - started
    share = (time.clock_gettime(clock) - before_s) / elapsed_s
    yield Row("idle governor, memory", "-", f"{governor.memory_info().rss / MIB:.1f} MiB", "RSS", "60 MiB")
    result = f"of a core, over {elapsed_s:.0f} s"
    yield Row("idle governor, CPU", "-", f"{share:.2%}", result, "0.5%")


REAL_PARTS = {
    "step": measure_step,
    "small-step": measure_small_step,
    "tracing": measure_tracing,
    "native": measure_native,
}
PARTS = {
    **REAL_PARTS,
    "launch": measure_launch,
    "allocation": measure_allocation,
    "start": measure_start,
    "resume": measure_resume,
    "idle": measure_idle,
}


def parse_options(simulated: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all that can run")
    parser.add_argument("--copies", type=int, default=4, help="governed processes; twice as many are not")
    parser.add_argument("--seconds", type=float, default=5, help="to time launches; steps get longer")
    parser.add_argument("--repeats", type=int, default=20, help="of each start and each resumption")
    parser.add_argument("--idle-seconds", type=float, default=10, help="to watch the idle governor")
    options = parser.parse_args()
    possible = [part for part in PARTS if not (simulated and part in REAL_PARTS)]
    options.parts = options.parts or possible
    if not set(options.parts) <= set(possible):
        parser.error(f"the parts that can run here are: {', '.join(possible)}")
    if options.copies < 2 or options.repeats < 1:
        parser.error("--copies must be at least 2, and --repeats at least 1")
    return options


def main() -> int:
    simulated = os.environ.get("ELBOWROOM_SIMULATE")
    options = parse_options(bool(simulated))
    gpu = None if simulated else Gpu.or_exit()
    rows: list[Row] = []
    failed = False
    for part in options.parts:
        started = time.monotonic()
        try:
            with Stage(gpu) as stage:
                rows.extend(PARTS[part](stage, options))
        except Exception:  # one broken part must not cost the figures of the others
            traceback.print_exc(file=sys.stdout)
            rows.append(Row(part, "-", "-", "FAILED: see above", "-"))
            failed = True
        print(f"{part} took {time.monotonic() - started:.0f} s", flush=True)

    print(f"\n{gpu or f'simulated GPU ({simulated})'}; Python {sys.version.split()[0]}")
    print_table([Row._fields, *rows])
    if {*REAL_PARTS, "launch"} & set(options.parts):
        print("+/- is two standard errors, from the spread between processes or between groups of rounds.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
