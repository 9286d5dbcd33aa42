"""Runs six jobs without Elbowroom and with it, then shows turns and overflow."""

from __future__ import annotations

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from elbowroom._base.sizes import size
from elbowroom._cli.demo.choose_gpu import DemoGpu, choose
from elbowroom._config.settings import VARIABLES
from elbowroom._cuda import simulator
from elbowroom._jobs.batch.backend import SCRATCH_VARIABLE
from elbowroom._platform import native, paths

JOBS, STEPS = 6, 12
MODEL_SHARE, ACTIVATION_SHARE = 0.03, 0.26
_TURN_SHARE, _OVERFLOW_SHARE = 0.53, 1.05  # only just too much, so that little host RAM is needed
_ELBOWROOM = (sys.executable, "-m", "elbowroom")


def show(environ: Mapping[str, str], *, simulate: bool) -> int:
    gpu = choose(environ, simulate=simulate)
    sizes = [int(gpu.free_bytes * share) >> 20 for share in (MODEL_SHARE, ACTIVATION_SHARE)]
    commands = [["training.py", *map(str, (seed, *sizes, STEPS))] for seed in range(1, JOBS + 1)]
    _print(f"This demo uses {gpu.description}. It has {size(gpu.free_bytes)} free.")
    model, activations = (size(mib << 20) for mib in sizes)
    _print(f"{JOBS} jobs each hold {model}, and take {activations} more during each of {STEPS} steps.")

    with _scratch(environ, gpu) as (folder, job_environ):
        _print("\nWithout Elbowroom, all at once:")
        without = _ungoverned(commands, folder, job_environ, gpu)
        _print("\nWith `elbowroom batch jobs.txt`, and no sizes declared:")
        governed = _governed(commands, folder, job_environ)
        counts = f"{without} of {JOBS} without Elbowroom, {governed} of {JOBS} with it"
        _print(f"\nRight results on the {'real' if gpu.uuid else 'simulated'} GPU: {counts}.")
        _take_turns(int(gpu.free_bytes * _TURN_SHARE), folder, job_environ)
        _overflow(int(gpu.free_bytes * _OVERFLOW_SHARE), folder, job_environ)
    return int(governed < JOBS)


def _print(text: str) -> None:
    print(text, flush=True)


@contextlib.contextmanager
def _scratch(environ: Mapping[str, str], gpu: DemoGpu) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield a folder and an environment with a governor of their own, apart from the user's jobs."""
    with tempfile.TemporaryDirectory(prefix="elbowroom-demo-") as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("training.py"), folder)
        own = {
            key: value for key, value in native.without_shim(environ).items() if key not in VARIABLES.values()
        }
        own |= {"ELBOWROOM_HOME": str(folder / "home"), "CUDA_VISIBLE_DEVICES": gpu.uuid or "0"}
        own[SCRATCH_VARIABLE] = "1"
        if not gpu.uuid:
            own["ELBOWROOM_SIMULATE"] = f"1x{gpu.free_bytes >> 20}M"
        try:
            yield folder, own
        finally:
            subprocess.run([*_ELBOWROOM, "shutdown", "--force"], env=own, capture_output=True)
            shutil.rmtree(paths.find(own, () if gpu.uuid else (gpu.free_bytes,)).runtime, ignore_errors=True)


def _is_right(command: list[str], output: str) -> bool:
    seed, steps = int(command[1]), int(command[-1])
    return output.strip() == str(seed * steps * (steps + 1) // 2)


def _ungoverned(commands: list[list[str]], folder: Path, environ: dict[str, str], gpu: DemoGpu) -> int:
    if not gpu.uuid:
        environ = environ | simulator.environment([gpu.free_bytes], folder)
        native.prepend(environ, "LD_LIBRARY_PATH", str(simulator.libraries()))
    right, began = 0, time.monotonic()
    with contextlib.ExitStack() as stack:
        running = {}
        for number, command in enumerate(commands, 1):
            process = subprocess.Popen(
                [sys.executable, *command],
                cwd=folder,
                env=environ,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            running[number] = stack.enter_context(process)
            stack.callback(process.kill)
        while running:
            time.sleep(0.05)
            for number in [number for number, process in running.items() if process.poll() is not None]:
                output = running.pop(number).communicate()[0]
                right += (is_right := _is_right(commands[number - 1], output))
                fate = "finished" if is_right else f"crashed: {''.join(output.splitlines()[-1:])}"
                _print(f"  seed {number}, after {time.monotonic() - began:.1f} s, {fate}")
    return right


def _governed(commands: list[list[str]], folder: Path, environ: dict[str, str]) -> int:
    results = [folder / f"{command[1]}.out" for command in commands]
    lines = (
        f'[label="seed {command[1]}"] {shlex.join([sys.executable, *command])} > {result.name}\n'
        for command, result in zip(commands, results, strict=True)
    )
    (folder / "jobs.txt").write_text("".join(lines))
    subprocess.run([*_ELBOWROOM, "batch", "jobs.txt"], cwd=folder, env=environ, stderr=sys.stdout)
    return sum(
        result.exists() and _is_right(command, result.read_text())
        for command, result in zip(commands, results, strict=True)
    )


def _take_turns(model_bytes: int, folder: Path, environ: dict[str, str]) -> None:
    _print(f"\nTaking turns: a training holds {size(model_bytes)}, and an `--urgent` job needs as much:")
    with _job("training", [], model_bytes, 6, folder, environ) as training:
        while training.poll() is None and _held_bytes(environ) < model_bytes // 2:
            time.sleep(0.1)
        with _job("evaluation", ["--urgent"], model_bytes, 1, folder, environ):
            pass


def _overflow(model_bytes: int, folder: Path, environ: dict[str, str]) -> None:
    _print(
        f"\nOverflow: a job needs {size(model_bytes)}, more than the GPU has, and is given `--overflow 25%`:"
    )
    with _job("large model", ["--overflow", "25%"], model_bytes, 1, folder, environ):
        pass


def _held_bytes(environ: dict[str, str]) -> int:
    status = subprocess.check_output([*_ELBOWROOM, "status", "--json"], env=environ)
    return sum(job["gpu_bytes"] or 0 for job in json.loads(status)["jobs"])


@contextlib.contextmanager
def _job(
    label: str, flags: list[str], model_bytes: int, steps: int, folder: Path, environ: dict[str, str]
) -> Iterator[subprocess.Popen[str]]:
    """Start a training under `run`. On leaving, wait for it, and print whether its result is right."""
    command = ["training.py", *map(str, (1, model_bytes >> 20, 2, steps))]
    run = [*_ELBOWROOM, "run", "--label", label, *flags, "--", sys.executable, *command]
    process = subprocess.Popen(
        run, cwd=folder, env=environ, text=True, stdout=subprocess.PIPE, stderr=sys.stdout
    )
    with process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        yield process
        is_right = _is_right(command, process.communicate()[0])
    _print(f"  The {label} {'gave the right result' if is_right else 'failed; try `elbowroom doctor`'}.")
