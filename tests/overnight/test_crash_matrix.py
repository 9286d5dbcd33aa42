"""Each cell of the crash matrix once. `make crashes` plays them at random."""

import random
import sys

import pytest
from commands.harness import until
from overnight.crashes import CASES, FLEETING, LAUNCHERS, STEADY, Arena


@pytest.mark.parametrize("moment", STEADY + FLEETING)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_no_job_is_lost_or_run_twice(machine, launcher, moment):
    arena, chance = Arena(machine), random.Random(f"{launcher} {moment}")
    cases = [case for case in CASES if (case.launcher, case.moment) == (launcher, moment)]
    assert len([arena.play(case, chance) for case in cases]) >= 2


def test_a_run_that_died_just_before_its_turn_is_cancelled_although_its_hang_up_is_unread(machine):
    """A child keeps its socket open, which stretches that moment."""
    program = """if True:
        import os, sys, threading
        from elbowroom._cli import main
        def die():
            os.read(0, 1)
            os.kill(os.getpid(), 9) if os.fork() else (os.read(0, 1), os._exit(0))
        threading.Thread(target=die, daemon=True).start()
        main()
    """
    neighbour = machine.holder(5000)
    command = machine.spawn(sys.executable, "-c", program, "run", "--vram", "5G", "--", "true")
    machine.job(2, "queued", "has room for")
    command.tell("")
    until(lambda: command.status is not None)
    neighbour.succeeds()
    machine.job(2, "cancelled", "ended while it was queued")
