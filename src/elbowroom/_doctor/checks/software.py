"""Whether the driver works, and whether it, the toolkit, the frameworks and the GPUs agree."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence

from elbowroom._base.messages import some
from elbowroom._cuda.error_codes import CudaError
from elbowroom._doctor.checks.phrases import SEE_KERNEL_LOG, dotted, fix_for, sentence
from elbowroom._doctor.facts import Facts, FrameworkFacts, Version
from elbowroom._doctor.findings import Finding, Status

# By major version: the first CUDA for an architecture, and the oldest architecture that a CUDA still has.
_FIRST_CUDA = {8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}
_OLDEST_CAPABILITY = {11: (3, 5), 12: (5, 0), 13: (7, 5)}
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")

_Issue = tuple[Status, str, str]  # with its reason and its fix


def check(facts: Facts) -> Iterator[Finding]:
    yield from _driver(facts)
    if facts.host.toolkit:
        yield _toolkit(facts, facts.host.toolkit)
    for framework in facts.frameworks:
        yield _framework(facts, framework)
    if not facts.frameworks:
        summary = "Neither the Python on PATH nor Elbowroom's own has PyTorch, CuPy, JAX or TensorFlow."
        yield Finding("framework", "skipped", summary, "Activate the jobs' environment, and run this again.")


def _driver(facts: Facts) -> Iterator[Finding]:
    nvml = facts.nvml
    if nvml.fault:
        yield Finding("driver", "problem", f"A process that queried NVML {nvml.fault}.", SEE_KERNEL_LOG)
    elif nvml.error and facts.host.has_nouveau and not nvml.gpus:
        fix = "Install NVIDIA's driver, blacklist nouveau, and reboot."
        yield Finding("driver", "problem", "The GPU is driven by nouveau, which has no CUDA.", fix)
    elif nvml.error:
        cause, fix = map(sentence, nvml.error)
        subject = "A GPU cannot be used." if nvml.driver else "The driver does not work."
        loaded = f" The kernel's module is {facts.host.kernel_driver}." * bool(facts.host.kernel_driver)
        yield Finding("driver", "problem", f"{subject} {cause}{loaded}", fix)
    elif not nvml.gpus:
        ask = "`--gres=gpu:1`" if facts.slurm_job else "`--gpus all`" if facts.host.is_container else None
        where = "the Slurm job" if facts.slurm_job else "the container"
        fix = f"If {where} should have one, start it with {ask}. " * bool(ask)
        fix += "To try Elbowroom without one, set ELBOWROOM_SIMULATE=2x8G."
        yield Finding("driver", "warning", "No NVIDIA GPU is visible here, so jobs run on the CPU.", fix)
    else:
        version = f"{'Simulated driver' if facts.is_simulated else 'Driver'} {nvml.driver}"
        yield Finding(
            "driver", "ok", version + (f", for CUDA up to {dotted(nvml.cuda)}." if nvml.cuda else ".")
        )
    if nvml.gpus:
        yield _cuda(facts)


def _cuda(facts: Facts) -> Finding:
    driver = facts.driver
    if driver.code == CudaError.NO_DEVICE and facts.visible is not None:
        fix = "Unset it, or list GPUs that exist, as in CUDA_VISIBLE_DEVICES=0."
        return Finding("cuda", "warning", f"CUDA_VISIBLE_DEVICES={facts.visible!r} hides every GPU.", fix)
    if driver.fault:
        cause, fix = map(sentence, driver.fault)
        loaded = f" The library is {driver.path}." * bool(driver.path)
        return Finding("cuda", "problem", f"CUDA does not start. {cause}{loaded}", fix)
    summary = f"CUDA starts, and shows {len(driver.order)} of {len(facts.nvml.gpus)} GPUs"
    if facts.visible is None:
        return Finding("cuda", "ok", f"{summary}.")
    summary += f" with CUDA_VISIBLE_DEVICES={facts.visible!r}."
    if len(driver.order) < len([each for each in facts.visible.split(",") if each.strip()]):
        fix = "Correct that list: CUDA stops reading at the first entry that it does not know."
        return Finding("cuda", "warning", summary, fix)
    return Finding("cuda", "ok", summary)


def _toolkit(facts: Facts, toolkit: Version) -> Finding:
    """Check nvcc. A mismatch is only a warning, since most programs bring their own runtime."""
    summary = f"nvcc is of CUDA {dotted(toolkit)}."
    issues = list(_against_runtime(facts, toolkit, ()))
    for framework in facts.frameworks:
        if framework.name == "PyTorch" and framework.cuda and framework.cuda[0] != toolkit[0]:
            fix = f"To build any, put a CUDA {framework.cuda[0]} toolkit first on PATH, and in CUDA_HOME."
            reason = f"It cannot build extensions for a PyTorch of CUDA {dotted(framework.cuda)}."
            issues.append(("warning", reason, fix))
    if issues:
        return Finding("toolkit", "warning", f"{summary} {issues[0][1]}", issues[0][2])
    return Finding("toolkit", "ok", summary)


def _framework(facts: Facts, framework: FrameworkFacts) -> Finding:
    build = f" for CUDA {dotted(framework.cuda)}" if framework.cuda else ""
    title = f"{f'{framework.name} {framework.version}'.strip()}{build}, in {framework.python}."
    if issues := list(_against_framework(facts, framework)):
        status, reason, fix = min(issues, key=lambda issue: issue[0] != "problem")
        return Finding("framework", status, f"{title} {reason}", fix)
    if facts.is_simulated or not facts.usable_gpus:
        return Finding("framework", "skipped", f"{title} There is no real GPU to compare it with.")
    return Finding("framework", "ok", f"{title} It suits the driver and the GPUs.")


def _against_framework(facts: Facts, framework: FrameworkFacts) -> Iterator[_Issue]:
    reinstall = f"Reinstall {framework.name} in a fresh environment."
    has_gpu = bool(facts.usable_gpus) and not facts.is_simulated
    if framework.conflict:
        yield "problem", f"{framework.conflict}.", "Uninstall all of them, and install one that matches."
    if framework.cuda:
        yield from _against_runtime(facts, framework.cuda, framework.architectures)
    if framework.timed_out:
        fix = "A first import from a network disk can take that long: run this again."
        yield "warning", f"A process that loaded it {framework.fault}.", fix
    # Without a GPU it is bound to fail once it looks for one, but it should still import.
    elif framework.fault and (has_gpu or not framework.version):
        yield "problem", f"A process that loaded it {framework.fault}.", reinstall
    elif framework.error and (has_gpu or not framework.version):
        words = textwrap.shorten(framework.error.replace("=" * 8, ""), 300, placeholder="...")
        yield "problem", f"It fails: {words}", fix_for(framework.error, reinstall)
    elif has_gpu and framework.has_cuda is False:
        yield "warning", "This build has no CUDA.", f"To use the GPU, install {framework.name}'s CUDA build."
    elif has_gpu and framework.devices == 0:
        fix = "Install its CUDA libraries, and take any other version's off LD_LIBRARY_PATH."
        yield "problem", "It finds no GPU, although the driver does.", fix


def _against_runtime(facts: Facts, cuda: Sequence[int], built: Sequence[str]) -> Iterator[_Issue]:
    if facts.is_simulated:
        return
    # Since CUDA 11, a driver runs every minor version of its own major one.
    if (newest := facts.nvml.cuda) and cuda[0] > newest[0]:
        fix = f"Install a build for CUDA {newest[0]}, or update the driver."
        yield "problem", f"The driver runs only CUDA {dotted(newest)} and earlier.", fix
    for gpu in facts.usable_gpus:
        if gpu.capability and (issue := _against_gpu(gpu.capability, tuple(cuda), built)):
            status, reason, fix = issue
            yield (
                status,
                f"GPU {gpu.reading.index} is sm_{gpu.capability[0]}{gpu.capability[1]}, {reason}",
                fix,
            )


def _against_gpu(capability: Version, cuda: tuple[int, ...], built: Sequence[str]) -> _Issue | None:
    oldest = _OLDEST_CAPABILITY.get(min(cuda[0], max(_OLDEST_CAPABILITY)), (0, 0))
    first = _FIRST_CUDA.get(capability[0], ())
    newer = f"Install a build for CUDA {dotted(first)} or later." if cuda < first[: len(cuda)] else None
    if capability < oldest:
        last = max((major for major, each in _OLDEST_CAPABILITY.items() if each <= capability), default=10)
        return "problem", f"which CUDA {cuda[0]} has dropped.", f"Install a build for CUDA {last}."
    if not built:
        return ("warning", "which is newer than that CUDA.", newer) if newer else None
    kinds = {kind for each in built if (kind := _serves(each, capability))}
    fix = newer or "Install a build that includes it, or compile one."
    if "sm" in kinds:
        return None
    if kinds:
        return "warning", "so its kernels are compiled from PTX at first use, which takes minutes.", fix
    return "problem", f"but it has kernels only for {some(built, 10)}.", fix


def _serves(architecture: str, capability: Version) -> str | None:
    """Return "sm" if the architecture gives the GPU machine code, "compute" if only PTX, or else None.

    Machine code serves the later GPUs of its generation, and PTX all later ones. "a" serves only one.
    """
    if not (match := _ARCHITECTURE.fullmatch(architecture)):
        return None
    kind, target, suffix = match[1], (int(match[2]), int(match[3])), match[4]
    if target > capability or (suffix == "a" and target != capability):
        return None
    if target[0] == capability[0]:
        return "sm"  # TensorFlow's compute_90 stands for both
    return kind if kind == "compute" and not suffix else None
