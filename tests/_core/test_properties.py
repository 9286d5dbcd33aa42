"""Random mixes of jobs. A seed replays any failure."""

import cProfile
import pstats
import random

import pytest
from _core.machine import Machine
from _core.programs import CONTEXT, compute, drop, free, hold, inside, launch, probe, sleep, take, work

from elbowroom._base.sizes import GIB, MIB

GPU = 16 * GIB


def random_script(rng, *, can_deadlock):
    """It cannot deadlock if it holds only its context whenever it asks for more."""
    script = [rng.choice([sleep, compute])(rng.uniform(0, 3)), CONTEXT]
    for _ in range(rng.randint(1, 4)):
        if can_deadlock:
            size = rng.uniform(0.1, 6) * GIB
            script += [rng.choice([take(size), take(size), probe(3 * size), launch(size / 16)])]
            script += [work(rng.uniform(0, 2)), *rng.choice([[], [take(GIB), drop()]])]
        else:
            script += [take(rng.uniform(0.1, 10) * GIB), work(rng.uniform(0, 2)), rng.choice([free, drop])()]
            script += [sleep(rng.uniform(0, 1))]
    return script


def random_run(seed, *, can_deadlock):
    rng = random.Random(seed)
    gpus = rng.randint(1, 2)
    nvml = rng.choice(["plain", "plain", "other namespace", "no sizes", "hidden"])
    machine = Machine(*[GPU] * gpus, nvml=nvml, cores=rng.choice([2, 16]), tick=0.5)
    outsider = machine.outsider(0)
    for _ in range(rng.randint(3, 8)):
        scripts = [random_script(rng, can_deadlock=can_deadlock) for _ in range(rng.choice([1, 1, 2]))]
        if rng.random() < 0.15:
            scripts = [[inside(script)] for script in scripts]
        machine.submit(
            *scripts,
            family=rng.choice("ab"),
            vram=rng.choice([0, 0, MIB, MIB, 8 * GIB]),
            gpus=gpus if rng.random() < 0.1 else 1,
            alone=rng.random() < 0.1,
            share=True,
            **rng.choice([{}, {"batch": 1, "batch_jobs": 3}, {"batch": 2, "batch_gpus": gpus}]),
        )
        if rng.random() < 0.2:
            outsider.bytes = rng.choice([0, (outsider.bytes + machine.gpus[0].free) // 2])
        if machine.live and rng.random() < 0.1:
            machine.cancel(rng.choice(list(machine.live.values())))
        machine.run(rng.choice([0, 0, 2]))
    outsider.bytes = 0
    machine.finish()
    return machine


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_jobs_that_cannot_deadlock_all_finish(seed):
    machine = random_run(seed, can_deadlock=False)
    assert {run.outcome for run in machine.runs.values()} <= {"finished", "cancelled"}
    assert machine.refusals == []


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_every_job_ends_and_a_call_that_fits_alone_fails_only_in_a_deadlock_and_never_silently(seed):
    machine = random_run(seed, can_deadlock=True)
    assert {run.outcome for run in machine.runs.values()} <= {"finished", "failed", "cancelled"}
    for refusal in machine.refusals:
        assert not refusal.could_be_served
        assert refusal.explained or not refusal.fits_alone
    machine.observe()
    assert not (machine.state.processes or machine.state.retries or machine.state.deadlock)
    assert not any(gpu.blocked for gpu in machine.state.gpus.values())


def test_a_seed_replays_exactly():
    assert random_run(0, can_deadlock=True).actions == random_run(0, can_deadlock=True).actions


@pytest.mark.parametrize("nested", [False, True])
def test_each_job_at_the_back_of_a_long_batch_adds_only_a_few_calls_to_a_step(nested):
    def calls_in_a_step(queued):
        machine = Machine(GPU)
        parent = machine.submit([sleep(100)]).id if nested else None
        machine.run(0)
        for _ in range(queued):
            machine.submit(hold(9 * GIB, 100), vram=10 * GIB, batch=1, parent=parent)
        machine.run(0)
        profile = cProfile.Profile()
        profile.runcall(machine.observe)
        return pstats.Stats(profile).total_calls

    assert calls_in_a_step(5000) - calls_in_a_step(1000) <= 4000 * 3
