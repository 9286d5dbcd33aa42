"""`retry_on_oom`, `available` and `on_pressure` with real frameworks. programs/retrying.py has the checks.

Starting a framework is slow, so the programs start side by side, and then take turns at the whole GPU.
Each test judges one answer.
"""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import START_TIMEOUT_S, StepFailed

pytestmark = pytest.mark.gpu

PROGRAM = Path(__file__).parent / "programs" / "retrying.py"


class Kind(NamedTuple):
    needs: tuple[str, ...]
    arguments: tuple[str, ...]
    checks: tuple[str, ...]


def basics(*frameworks):
    names = (
        "counts_the_cache",
        "finds_the_largest_size",
        "frees_memory_while_the_error_is_held",
        "calls_back",
    )
    return tuple(f"{name} {framework}" for framework in frameworks for name in names)


EACH_WAY = ("takes_from_the_cache_of torch cupy", "takes_from_the_cache_of cupy torch")
KINDS = {
    "guarded": Kind(("torch", "cupy"), ("torch,cupy", "guarded"), (*basics("torch", "cupy"), *EACH_WAY)),
    "numba": Kind(("numba_cuda",), ("numba",), basics("numba")),
    "jax": Kind(("jax_plugins",), ("jax",), ("jax_shrinks_and_falls_back",)),
    "plain": Kind(
        ("torch", "cupy"),
        ("torch,cupy",),
        (
            *basics("torch", "cupy"),
            *EACH_WAY,
            "leaves_a_capture_alone",
            *(f"retries_a_library {name}" for name in ("cuBLAS", "cuFFT", "cuDNN")),
            "never_retries_a_destroyed_context",
        ),
    ),
}
# XLA's own pool would keep the GPU from the other programs, and waits ten seconds before each failure.
JAX_VARIABLES = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def is_installed(kind):
    return all(map(find_spec, kind.needs))


def verdict(program, word, **options):
    """None, or what went wrong. A program that hangs is aborted, for its stack and for its memory."""
    try:
        return json.loads(program.expect(word, **options))
    except StepFailed as error:
        program.dump_stacks()
        return str(error)


def run_check(program, check):
    try:
        program.send(check)
    except StepFailed as error:
        return str(error)
    return verdict(program, check.split()[0])


@pytest.fixture(scope="module")
def failures(open_stage):
    """By program and check: None, or all that is known of its failure."""
    found = {}

    def record(program, check, failure):
        found[program.name, check] = failure and f"{failure}\n{program.transcript()}"

    with open_stage() as stage:
        programs = [
            stage.start(name, [sys.executable, PROGRAM, *kind.arguments], **JAX_VARIABLES)
            for name, kind in KINDS.items()
            if is_installed(kind)
        ]
        deadline = time.monotonic() + START_TIMEOUT_S
        for program in programs:
            record(program, "load", verdict(program, "load", timeout_s=max(1, deadline - time.monotonic())))
        # None ends before the last check: its context would come free in the middle of another's.
        for program in programs:
            for check in KINDS[program.name].checks:
                record(program, check, run_check(program, check))
    return found


@pytest.mark.parametrize(
    ("name", "check"),
    [
        pytest.param(
            name, check, marks=pytest.mark.skipif(not is_installed(kind), reason=f"needs {kind.needs}")
        )
        for name, kind in KINDS.items()
        for check in ("load", *kind.checks)
    ],
)
def test_on_a_real_gpu(failures, name, check):
    if failure := failures[name, check]:
        pytest.fail(failure, pytrace=False)
