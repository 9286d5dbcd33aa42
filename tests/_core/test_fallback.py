"""--overflow and a process's other remedies: when a call is left to them, and how much they may take."""

import pytest
from _core.machine import CONTEXT_BYTES, Machine
from _core.programs import CONTEXT, hold, launch, pin, take, work

from elbowroom._base.sizes import GIB, MIB
from elbowroom._model.actions import Answer
from elbowroom._model.events import ParkAsked, UnparkAsked

GPU = 16 * GIB


def submit(machine, *scripts, allowed=4 * GIB):
    return machine.submit(*scripts, vram=MIB, share=True, overflow_bytes=allowed)


@pytest.mark.parametrize(("size", "outcome"), [(19.5 * GIB, "finished"), (20 * GIB, "failed")])
@pytest.mark.parametrize("neighbour", [MIB, 6 * GIB])
def test_the_limit_is_the_same_whatever_our_other_jobs_hold(size, outcome, neighbour):
    machine = Machine(GPU, parking=True)
    machine.submit(hold(neighbour, 10), vram=MIB)
    submit(machine, [CONTEXT, work(1), take(size), work(1)])
    assert machine.finish() == ["finished", outcome]


def test_a_job_within_its_limit_is_not_failed_for_what_a_foreign_process_holds():
    machine = Machine(GPU, parking=True)
    outsider = machine.outsider(6 * GIB, busy=True)
    run = submit(machine, hold(18 * GIB, 1))
    machine.run(100)
    assert machine.job(run).state == "blocked"
    outsider.bytes = 0
    assert machine.finish() == ["finished"]
    assert run.most_overflow == 2.5 * GIB


def test_a_job_that_fits_alone_waits_ten_seconds_for_a_busy_foreign_process():
    machine = Machine(GPU, parking=True)
    machine.outsider(6 * GIB, busy=True)
    run = submit(machine, hold(12 * GIB, 1))
    assert machine.finish() == ["finished"]
    assert run.ended_at - run.started_at == pytest.approx(11, abs=0.5)


def test_a_call_that_cannot_move_waits_for_a_neighbour_although_its_process_is_larger_than_the_gpu():
    machine = Machine(GPU, parking=True)
    neighbour = machine.submit(hold(GPU - 2 * CONTEXT_BYTES, 10), vram=MIB)
    run = submit(machine, [CONTEXT, work(1), take(17 * GIB), launch(MIB), pin(GIB)])
    assert machine.finish() == ["finished"] * 2
    assert run.ended_at >= neighbour.ended_at


def test_a_process_that_is_larger_than_the_gpu_is_parked_and_restored():
    machine = Machine(GPU, parking=True)
    run = submit(machine, hold(18 * GIB, 10))
    machine.run(1)
    machine.ask(ParkAsked(run.id))
    machine.run(3)
    assert machine.gpus[0].free == GPU - CONTEXT_BYTES
    machine.ask(UnparkAsked(run.id))
    assert machine.finish() == ["finished"]


def test_two_processes_are_not_both_given_the_same_host_ram():
    machine = Machine(GPU, GPU, parking=True, ram=8 * GIB)
    for index in range(2):
        machine.submit(hold(20 * GIB, 1), vram=MIB, overflow_bytes=8 * GIB, devices=[index])
    assert sorted(machine.finish()) == ["failed", "finished"]


def test_a_call_whose_fallback_comes_to_nothing_is_left_to_it_once_and_then_fails():
    machine = Machine(GPU, parking=True)
    machine.has_threads = True
    submit(machine, hold(17 * GIB, 1), allowed=0)
    assert machine.finish() == ["failed"]
    refusals = [each for each in machine.actions if isinstance(each, Answer) and not each.go]
    assert [each.falls_back for each in refusals] == [True, False]
