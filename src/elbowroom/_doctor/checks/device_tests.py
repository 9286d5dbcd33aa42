"""Findings from using the GPUs: a context, the tests, the shim, parking and overflow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from elbowroom._base.sizes import size
from elbowroom._cuda.error_codes import CudaError
from elbowroom._doctor import plan
from elbowroom._doctor.checks.phrases import SEE_KERNEL_LOG, fix_for, sentence
from elbowroom._doctor.facts import DeviceTest, Facts
from elbowroom._doctor.findings import Finding

_LATER = "Run this again when it is idle."
_FAULTY = "Undo any overclock and check its cooling. If it fails again, stop using it and have it replaced."
_NO_PARKING = "Jobs still wait for memory, but a deadlock then fails the youngest: make them --restartable."
_NO_MOVING = "Update the driver. Until then, set ELBOWROOM_NO_PARK=1, so that no job's memory moves."
_NO_OVERFLOW = "Jobs are still parked, but a deadlock that parking cannot break fails the youngest."
_OVERFLOW_CUDA = (12, 2)  # of driver 535, the first to map host RAM


def check(facts: Facts) -> Iterator[Finding]:
    if facts.can_govern:
        yield from (_shim(facts), _parking(facts), _overflow(facts))
    else:
        yield Finding(
            "shim", "skipped", "Jobs are governed on Linux only.", "For `run` and `batch`, use WSL."
        )
    tests = ("memory", "arithmetic") if facts.is_testing else ()
    for gpu in (each.reading for each in facts.usable_gpus):
        if result := facts.device_tests.get(gpu.index):
            found = [_context(result), *(_test(facts, result, name) for name in tests)]
        else:
            summary = f"Not tried, since {plan.obstacle(gpu)}."
            found = [Finding(f"{name}-test", "skipped", summary, _LATER) for name in tests]
        yield from (replace(each, gpu=gpu.index) for each in found)
    if not facts.usable_gpus:
        yield from (Finding(f"{name}-test", "skipped", "There is no GPU to test.") for name in tests)


def _stopped(result: DeviceTest) -> str:
    return sentence(result.error or f"the process {result.fault}")


def _context(result: DeviceTest) -> Finding:
    if "context" not in result.checked:
        fix = fix_for(result.error or "", SEE_KERNEL_LOG)
        return Finding("context", "problem", f"A program cannot use it. {_stopped(result)}", fix)
    if result.wrong["context"]:
        return Finding("context", "problem", "Data that was copied to it came back changed.", _FAULTY)
    return Finding("context", "ok", "A program can make a context on it, and copy data there and back.")


def _test(facts: Facts, result: DeviceTest, name: str) -> Finding:
    check = f"{name}-test"
    if name == "arithmetic" and facts.is_simulated:
        return Finding(check, "skipped", "The simulated GPU runs no kernels.")
    if name not in result.checked:
        if result.step != name:
            return Finding(check, "skipped", "Not tried, since an earlier step failed.")
        fix = fix_for(result.error or "", SEE_KERNEL_LOG) if name == "memory" else SEE_KERNEL_LOG
        return Finding(check, "problem", f"The test did not finish. {_stopped(result)}", fix)
    amount = size(result.checked[name])
    what = (
        f"{amount} of {'simulated ' * facts.is_simulated}memory"
        if name == "memory"
        else f"{amount} of results"
    )
    if wrong := result.wrong[name]:
        return Finding(check, "problem", f"Wrong bytes in {what}: {wrong:,}.", _FAULTY)
    if name == "memory":
        return Finding(check, "ok", f"{what} held a random pattern, and its inverse.")
    return Finding(check, "ok", f"{what}, in integers, float32 and float64, match the CPU's to the bit.")


def _shim(facts: Facts) -> Finding:
    result = facts.shim
    if facts.shim_setup_error:
        return Finding("shim", "problem", "The shim cannot be set up.", sentence(facts.shim_setup_error))
    if "load" not in result.checked or (result.step == "context" and "context" not in result.checked):
        fix = "Take any other CUDA wrapper out of LD_PRELOAD, and reinstall Elbowroom on this machine."
        return Finding("shim", "problem", f"A program does not work under the shim. {_stopped(result)}", fix)
    if "context" in result.checked:
        return Finding("shim", "ok", "The shim loads, and a program can use the GPU through it.")
    if not facts.usable_gpus:
        return Finding(
            "shim", "ok", "The shim loads. With no GPU to use, it was tried on the simulated driver."
        )
    return Finding("shim", "ok", "The shim loads over the driver.")


def _parking(facts: Facts) -> Finding:
    result = facts.shim
    if "parking" not in result.checked and result.step not in ("registering", "parking"):
        return Finding("parking", "skipped", f"Not tried, since {_why_not(facts)}.")
    if "parking" not in result.checked and (result.code == CudaError.NOT_SUPPORTED or result.function):
        fix = "It needs a discrete GPU with CUDA's virtual-memory API, which some virtual GPUs lack."
        return Finding(
            "parking", "warning", f"Jobs cannot be parked. {_stopped(result)}", f"{fix} {_NO_PARKING}"
        )
    if "parking" in result.checked and not result.wrong["parking"]:
        if result.wrong.get("registering"):
            summary = "Parking works, but slowly, since the driver refuses to register (pin) host memory."
            fix = "Check for a limit on locked memory: `ulimit -l`, or Docker's --ulimit memlock=-1."
            return Finding("parking", "warning", summary, fix)
        return Finding("parking", "ok", "GPU memory was swapped to host RAM and back, with its data intact.")
    how = "Its data had changed." if "parking" in result.checked else _stopped(result)
    return Finding("parking", "problem", f"Swapped memory did not come back whole. {how}", _NO_MOVING)


def _overflow(facts: Facts) -> Finding:
    result = facts.shim
    if "overflow" not in result.checked and result.step != "overflow":
        return Finding("overflow", "skipped", f"Not tried, since {_why_not(facts)}.")
    if "overflow" not in result.checked:
        summary = f"Host RAM cannot be mapped in place of GPU memory. {_stopped(result)}"
        return Finding("overflow", "warning", summary, f"{_overflow_fix(facts)} {_NO_OVERFLOW}")
    if result.wrong["overflow"]:
        return Finding("overflow", "problem", "The GPU read wrong data from mapped host RAM.", _NO_MOVING)
    reader = "The simulated GPU" if facts.is_simulated else "A kernel"
    return Finding("overflow", "ok", f"{reader} read host RAM that was mapped in place of GPU memory.")


def _overflow_fix(facts: Facts) -> str:
    if facts.nvml.cuda and facts.nvml.cuda < _OVERFLOW_CUDA:
        return "It needs driver 535 or later."
    if facts.host.is_container:
        return "Docker's default seccomp profile forbids the NUMA calls: add --cap-add SYS_NICE."
    return "It needs driver 535 or later, and a kernel with NUMA support (see `numactl --hardware`)."


def _why_not(facts: Facts) -> str:
    if not facts.usable_gpus:
        return "there is no GPU to use"
    if facts.host.is_wsl and not facts.is_simulated:
        return "WSL has no parking"
    if not facts.device_tests:
        gpu = facts.usable_gpus[0].reading
        return f"no GPU is free for it (GPU {gpu.index}: {plan.obstacle(gpu)})"
    return "an earlier step failed"
