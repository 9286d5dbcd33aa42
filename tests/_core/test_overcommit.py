"""GPUs whose driver grants what does not fit: under WSL, and where the memory is the host's."""

import random

import pytest
from _core.machine import CONTEXT_BYTES, Machine, most_at_once
from _core.programs import CONTEXT, free, hold, ram, ramp, sleep, take, work

from elbowroom._base.sizes import GIB, MIB

GPU = 8 * GIB
EAGER = {"vram": MIB, "share": True}
KINDS = [("paged", "hidden"), ("host", "hidden"), ("host", "plain"), ("host", "other namespace")]


def spills(machine):
    return [run.id for run in machine.runs.values() if any(each.spilled for each in run.processes)]


def notices(machine):
    return [run.id for run in machine.runs.values() for text in run.told if "Windows keeps" in text]


@pytest.mark.parametrize(("memory", "nvml"), KINDS)
def test_jobs_wait_instead_of_spilling_and_their_size_is_learned(memory, nvml):
    machine = Machine(GPU, memory=memory, nvml=nvml)
    cold = [machine.submit(hold(3 * GIB, 5), command="train", **EAGER) for _ in range(4)]
    assert machine.finish(within=15) == ["finished"] * 4
    assert sum(run.waited for run in cold) == 2
    warm = [machine.submit(hold(3 * GIB, 5), command="train") for _ in range(4)]
    machine.finish(within=15)
    assert most_at_once(warm) == 2 and not any(run.waited for run in warm)
    assert spills(machine) == []


def test_a_job_that_is_too_large_spills_as_it_would_alone_and_is_told_once():
    machine = Machine(GPU, memory="paged", nvml="hidden")
    machine.outsider(GIB, display=True)
    machine.submit([CONTEXT, *[take(GIB), work(0.5)] * 12])
    assert machine.finish(within=15) == ["finished"]
    assert spills(machine) == notices(machine) == [1]


@pytest.mark.parametrize(
    ("memory", "outcome", "spilled"), [("paged", "finished", [2]), ("host", "failed", [])]
)
def test_a_deadlock_ends_in_a_spill_only_where_that_is_safe(memory, outcome, spilled):
    machine = Machine(GPU, memory=memory, nvml="hidden")
    for _ in range(2):
        machine.submit(ramp(7 * GIB, 2, parts=2), **EAGER)
    assert machine.finish(within=60) == ["finished", outcome]
    assert spills(machine) == notices(machine) == spilled


def test_a_jobs_ram_is_part_of_its_size_where_the_memory_is_the_hosts():
    machine = Machine(GPU, memory="host")
    machine.outside_ram = GIB
    first = machine.submit([ram(4 * GIB), *hold(GIB, 5)], command="loads", **EAGER)
    machine.run(1)
    second = machine.submit(hold(4 * GIB, 1), **EAGER)
    assert machine.finish(within=10) == ["finished"] * 2
    assert second.waited and second.ended_at > first.ended_at
    assert machine.history["1:command:loads"][0].vram_bytes == 5 * GIB + CONTEXT_BYTES


@pytest.mark.parametrize("seed", range(40))
def test_every_job_ends_and_none_spills_untold(seed):
    rng = random.Random(seed)
    memory, nvml = rng.choice(KINDS)
    machine = Machine(GPU, memory=memory, nvml=nvml, tick=0.5)
    machine.outsider(rng.choice([0, GIB // 2]), display=True)
    for _ in range(rng.randint(2, 5)):
        sizes = [rng.randrange(64, 3000) * MIB for _ in range(2)]
        growth = [take(sizes[0]), work(rng.uniform(0, 2)), *[free()] * rng.randint(0, 1), take(sizes[1])]
        machine.submit([sleep(rng.uniform(0, 2)), CONTEXT, *growth, work(2)], **rng.choice([{}, EAGER]))
        machine.run(rng.choice([0, 1]))
        if rng.random() < 0.2:
            machine.restart_governor()
    machine.finish(within=200)
    assert set(spills(machine)) <= set(notices(machine))
    for run in machine.runs.values():
        assert run.outcome == "finished" or (memory == "host" and "deadlock" in run.told[-1]), run.told
