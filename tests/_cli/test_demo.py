"""`elbowroom demo` on the simulated GPU, with fewer steps than a person is shown."""

import re
import sys

from support.harness import until

SHORTENED = """
from elbowroom._cli import main
from elbowroom._cli.demo import show
show.STEPS = 1
main()
"""


def test_every_job_is_right_with_elbowroom_and_nothing_is_left(machine):
    demo = machine.spawn(
        sys.executable, "-c", SHORTENED, "demo", env={"TMPDIR": str(machine.work)}
    ).succeeds()
    without, governed, turns, overflow = re.split("With `elbowroom batch|\nTaking turns|\nOverflow", demo.out)
    assert "a simulated GPU" in without and governed.endswith("6 of 6 with it.\n")
    assert sorted(re.findall(r"seed (\d), after", without)) == list("123456")
    assert sorted(re.findall(r"\(seed (\d)\) finished", governed)) == list("123456")
    assert "(training) is being parked" in turns and turns.count("gave the right result") == 2
    assert "host RAM in its place" in overflow and overflow.endswith("gave the right result.\n")
    assert str(machine.work) not in demo.out and list(machine.work.iterdir()) == []
    until(lambda: not machine.processes(), machine.processes)
