"""What came of using the GPUs: a context, the tests, the shim and parking."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from elbowroom._base.sizes import size
from elbowroom._doctor import plan
from elbowroom._doctor.checks.phrases import SEE_KERNEL_LOG, cause_and_fix, fix_for, sentence
from elbowroom._doctor.facts import Facts, Trial
from elbowroom._doctor.findings import Finding

_NOT_SUPPORTED = 801
_LATER = "Run this again when it is idle."
_FAULTY = "Undo any overclock and check its cooling. If it fails again, stop using it and have it replaced."
_NO_PARKING = "Jobs still wait for memory, but a deadlock then fails the youngest: make them --restartable."


def check(facts: Facts) -> Iterator[Finding]:
    yield _shim(facts)
    yield _parking(facts)
    tests = ("memory", "arithmetic") if facts.is_testing else ()
    for gpu in (each.reading for each in facts.usable_gpus):
        if trial := facts.trials.get(gpu.index):
            found = [_context(trial), *(_test(facts, trial, name) for name in tests)]
        else:
            summary = f"Not tried, since {plan.obstacle(gpu)}."
            found = [Finding(f"{name}-test", "skipped", summary, _LATER) for name in tests]
        yield from (replace(each, gpu=gpu.index) for each in found)
    if not facts.usable_gpus:
        yield from (Finding(f"{name}-test", "skipped", "There is no GPU to test.") for name in tests)


def _stopped(trial: Trial) -> str:
    return sentence(trial.error or f"the process {trial.fault}")


def _context(trial: Trial) -> Finding:
    if "context" not in trial.checked:
        fix = fix_for(trial.error or "", SEE_KERNEL_LOG)
        return Finding("context", "problem", f"A program cannot use it. {_stopped(trial)}", fix)
    if trial.wrong["context"]:
        return Finding("context", "problem", "Data that was copied to it came back changed.", _FAULTY)
    return Finding("context", "ok", "A program can make a context on it, and copy data there and back.")


def _test(facts: Facts, trial: Trial, name: str) -> Finding:
    check = f"{name}-test"
    if name == "arithmetic" and facts.is_simulated:
        return Finding(check, "skipped", "The simulated GPU runs no kernels.")
    if name not in trial.checked:
        if trial.step != name:
            return Finding(check, "skipped", "Not tried, since an earlier step failed.")
        fix = fix_for(trial.error or "", SEE_KERNEL_LOG) if name == "memory" else SEE_KERNEL_LOG
        return Finding(check, "problem", f"The test did not finish. {_stopped(trial)}", fix)
    amount = size(trial.checked[name])
    what = (
        f"{amount} of {'simulated ' * facts.is_simulated}memory"
        if name == "memory"
        else f"{amount} of results"
    )
    if wrong := trial.wrong[name]:
        return Finding(check, "problem", f"Wrong bytes in {what}: {wrong:,}.", _FAULTY)
    if name == "memory":
        return Finding(check, "ok", f"{what} held a random pattern, and its inverse.")
    return Finding(check, "ok", f"{what}, in integers, float32 and float64, match the CPU's to the bit.")


def _shim(facts: Facts) -> Finding:
    trial = facts.shim
    if trial.step == "load" and "load" not in trial.checked and trial.error and "; " in trial.error:
        return Finding("shim", "problem", *cause_and_fix(trial.error))
    if "load" not in trial.checked or (trial.step == "context" and "context" not in trial.checked):
        fix = "Take any other CUDA wrapper out of LD_PRELOAD, and reinstall Elbowroom on this machine."
        return Finding("shim", "problem", f"A program does not work under the shim. {_stopped(trial)}", fix)
    if "context" in trial.checked:
        return Finding("shim", "ok", "The shim loads, and a program can use the GPU through it.")
    if not facts.usable_gpus:
        return Finding(
            "shim", "ok", "The shim loads. With no GPU to use, it was tried on the simulated driver."
        )
    return Finding("shim", "ok", "The shim loads over the driver.")


def _parking(facts: Facts) -> Finding:
    trial = facts.shim
    if trial.step != "parking":
        return Finding("parking", "skipped", f"Not tried, since {_why_not(facts)}.")
    if "parking" not in trial.checked:
        summary = f"Jobs cannot be parked. {_stopped(trial)}"
        if trial.code == _NOT_SUPPORTED:
            fix = f"It needs driver 570 or later, on x86-64, and no virtual GPU. {_NO_PARKING}"
            return Finding("parking", "warning", summary, fix)
        if trial.error and trial.error.startswith(
            ("cuCheckpointProcessLock", "cuCheckpointProcessCheckpoint")
        ):
            return Finding("parking", "warning", summary, f"Update the driver. {_NO_PARKING}")
    elif not trial.wrong["parking"]:
        return Finding("parking", "ok", "A process was moved to host RAM and back, with its data intact.")
    how = "Its data had changed." if "parking" in trial.checked else _stopped(trial)
    fix = "Update the driver. Until then, give jobs --alone, so that none is parked."
    return Finding("parking", "problem", f"A parked process did not come back whole. {how}", fix)


def _why_not(facts: Facts) -> str:
    if not facts.usable_gpus:
        return "there is no GPU to use"
    if facts.host.is_wsl and not facts.is_simulated:
        return "WSL has no parking"
    if not facts.trials:
        gpu = facts.usable_gpus[0].reading
        return f"no GPU is free for it (GPU {gpu.index}: {plan.obstacle(gpu)})"
    return "an earlier step failed"
