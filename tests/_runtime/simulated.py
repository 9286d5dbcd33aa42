"""Runs a few lines in a process of their own, on the test's simulated GPUs."""

import ast
import sys
import textwrap
from pathlib import Path

from elbowroom._base.units import parse_gpus
from elbowroom._cuda import simulator

PROGRAMS = Path(__file__).parent / "programs"
PRELUDE = """
import sys, elbowroom
from pretend import *
def room(device=None): return elbowroom.available(device) // MIB
"""
CACHES = ["cache_in_torch", "cache_in_cupy", "cache_in_numba", "cache_in_the_drivers_pool"]


def evaluate(machine, text, *, how="plain", **variables):
    """Returns the value that the lines print. `how` is "plain", "guard", "run", or "bare" for no driver."""
    command = [
        sys.executable,
        "-c",
        PRELUDE + "assert elbowroom.guard()\n" * (how == "guard") + textwrap.dedent(text),
    ]
    variables["PYTHONPATH"] = str(PROGRAMS)
    if how == "plain":
        machine.places.create()
        gpus = parse_gpus(machine.environ["ELBOWROOM_SIMULATE"])
        variables |= simulator.environment(gpus, Path(machine.places.runtime))
        variables["LD_LIBRARY_PATH"] = str(simulator.libraries())
    if how == "run":
        return ast.literal_eval(machine.run("--vram", "1M", "--", *command, env=variables).succeeds().out)
    return ast.literal_eval(machine.spawn(*command, env=variables).succeeds().out)
