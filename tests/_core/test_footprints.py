"""What is measured, learned, and expected next time."""

import random
from dataclasses import replace

import pytest
from _core.machine import CONTEXT_BYTES, Machine, most_at_once
from _core.programs import CONTEXT, free, hold, launch, ram, ramp, sleep, take, work
from _core.sweeps import GPU_BYTES, run_sweep, training

from elbowroom._base.sizes import GIB, MIB
from elbowroom._model.readings import NvmlProcess
from elbowroom._model.spec import Footprint

GPU = 16 * GIB
each_nvml = pytest.mark.parametrize("nvml", ["plain", "other namespace", "no sizes", "hidden"])


@each_nvml
def test_a_peak_between_two_samples_is_learned_with_its_context(nvml):
    machine = Machine(GPU, nvml=nvml)
    machine.submit([ram(GIB), CONTEXT, work(1), take(5 * GIB), free()], command="a", family="f")
    machine.finish()
    footprint = Footprint(5 * GIB + CONTEXT_BYTES, GIB, complete=True, gpu_seconds=1)
    assert machine.history == {"1:command:a": (footprint,), "1:family:f": (footprint,)}


def test_implicit_memory_and_every_process_count():
    machine = Machine(GPU)
    machine.submit([CONTEXT, launch(100 * MIB), take(GIB), work(1)], hold(2 * GIB, 1), command="a")
    machine.finish()
    assert machine.history["1:command:a"][0].vram_bytes == 3 * GIB + 100 * MIB + 2 * CONTEXT_BYTES


@each_nvml
def test_our_processes_are_told_from_each_other_and_from_foreign_ones(nvml):
    machine = Machine(GPU, nvml=nvml)
    machine.outsider(2 * GIB + CONTEXT_BYTES)
    runs = [machine.submit(hold(size * GIB, 5), vram=4 * GIB, share=True) for size in (1, 2, 3)]
    machine.run(3)
    assert [machine.job(run).held["GPU-0"] - CONTEXT_BYTES for run in runs] == [GIB, 2 * GIB, 3 * GIB]
    assert machine.state.gpus["GPU-0"].releasable_bytes == 2 * GIB + CONTEXT_BYTES


@each_nvml
def test_my_own_job_is_never_taken_for_another_users(nvml):
    machine = Machine(GPU, nvml=nvml)
    machine.submit(hold(GIB, 5), vram=2 * GIB)
    machine.run(1)
    run = machine.submit(hold(GIB, 1), vram=2 * GIB)
    machine.run(2)
    assert (run.outcome, run.told) == ("finished", [])


def test_a_cancelled_run_teaches_only_a_lower_bound_for_its_own_command():
    machine = Machine(GPU)
    run = machine.submit(hold(GIB, 100), command="a")
    machine.run(1)
    machine.cancel(run)
    machine.finish()
    assert machine.history == {
        "1:command:a": (Footprint(GIB + CONTEXT_BYTES, 0, complete=False, gpu_seconds=1),)
    }


def test_a_commands_own_runs_count_for_more_than_its_familys():
    machine = Machine(GPU)
    for name in "abc":
        machine.remember(name, 12 * GIB, family="f")
    machine.remember("small", 2 * GIB, family="f")
    runs = [machine.submit(hold(GIB, 2), command="small", family="f") for _ in range(4)]
    machine.run(0)
    assert [run.entered_at for run in runs] == [machine.now] * 4


def test_a_few_giants_do_not_make_their_family_run_alone():
    machine = Machine(GPU)
    for index, size in enumerate([2, 15, 2, 15, 2]):
        machine.remember(f"run {index}", size * GIB, family="f")
    runs = [machine.submit(hold(GIB, 10), family="f") for _ in range(3)]
    machine.finish()
    assert most_at_once(runs, "entered_at") == 3


def test_runs_that_used_no_gpu_do_not_make_the_next_ones_look_small():
    machine = Machine(GPU)
    for _ in range(3):
        machine.remember("train --help", 0, family="train")
    runs = [machine.submit([sleep(1), *ramp(9 * GIB, 2)], family="train") for _ in range(3)]
    assert machine.finish() == ["finished"] * 3
    assert not any(run.waited for run in runs)


def test_a_command_known_to_use_no_gpu_starts_on_a_full_gpu():
    machine = Machine(GPU)
    machine.remember("plot", 0)
    machine.outsider(GPU)
    machine.submit([sleep(1)], command="plot")
    assert machine.finish(within=2) == ["finished"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_dozen_trainings_with_late_peaks_all_finish_and_overlap(seed):
    rng = random.Random(seed)
    machine = Machine(GPU_BYTES, cores=16)
    scripts = [training(rng) for _ in range(12)]
    for batch in (1, 2):  # cold, then with what that taught
        runs, share_of_serial = run_sweep(machine, scripts, batch)
        assert [run.outcome for run in runs] == ["finished"] * 12
        assert most_at_once(runs, "entered_at") >= 2
        assert share_of_serial < 0.9


def test_a_job_is_told_once_that_it_bypasses_the_shim():
    machine = Machine(GPU)
    run = machine.submit([sleep(60)])
    machine.run(1)
    plain = machine.gpus[0].reading
    bypassing = (NvmlProcess(4242, GIB, user="me", mine=True, job=run.id),)
    machine.gpus[0].reading = lambda: replace(plain(), listed=bypassing, used_bytes=GIB, free_bytes=GPU - GIB)
    machine.run(9)
    assert run.told == []
    machine.finish()
    [told] = run.told
    assert "without Elbowroom's shim, in pid 4242" in told
