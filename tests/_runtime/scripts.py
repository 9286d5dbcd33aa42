"""Short programs, written into a test's machine, that use `programs/fakes.py`."""

import itertools
import sys
import textwrap
from pathlib import Path

from support.harness import AT_ONCE

PROGRAMS = Path(__file__).parent / "programs"
GUARD = "import elbowroom; assert elbowroom.guard()"
_numbers = itertools.count()


def write(machine, first_line, body):
    """The body begins on line 3."""
    folder = machine.work / str(next(_numbers))
    folder.mkdir()
    (folder / "job.py").write_text(
        f"{first_line}\nfrom fakes import *; enter()\n{textwrap.dedent(body).strip()}"
    )
    machine.environ["PYTHONPATH"] = str(PROGRAMS)
    return str(folder / "job.py")


def guarded(machine, body):
    return machine.spawn(sys.executable, write(machine, GUARD, body))


def governed(machine, body, python=sys.executable):
    return machine.run(*AT_ONCE, "--", python, write(machine, "", body))


def reports(command):
    return [line for line in command.err.splitlines() if "ran out of GPU memory" in line]
