"""Real programs go to host RAM and come back whole."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
from gpu.gpu_harness import KINDS, PROGRAMS, Kind, Troupe, each_of
from harness import ELBOWROOM, GIB, MIB, START_TIMEOUT_S, poll

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("torch"), reason="needs torch")]

FIRST_CALLS = {"cublas": "cupy", "cufft": "cupy", "cudnn": "torch", "queries": "torch", "event": "torch"}
WOKEN = KINDS | {name: Kind(needs, "ramp_after.py", (name,)) for name, needs in FIRST_CALLS.items()}
TIES = {"managed": "managed memory", "ipc": "shares GPU memory", "nccl": "NCCL"}
CYCLES = 17  # for each of three trainings, which run side by side: a cycle takes three seconds


def command(stage, *words):
    argv = [*ELBOWROOM, *map(str, words)]
    return subprocess.run(argv, env=stage.environment, capture_output=True, text=True, timeout=60)


@pytest.fixture(scope="module")
def parked_when_idle(open_stage):
    """A job that wants the GPU to itself has them all parked. Then each goes on."""
    with open_stage(shares=True) as stage:
        stage.environment["ELBOWROOM_IDLE_AFTER"] = "1s"
        troupe = Troupe(stage, WOKEN)
        troupe.warm_up()
        if command(stage, "run", "--alone", "--max-wait", "20s", "true").returncode:
            troupe.overviews.append(stage.overview())
        for name, job in stage.jobs().items():
            if name in troupe.records:
                troupe.records[name].states.add(job["state"])
        troupe.left_on_gpu = stage.gpu.bytes_by_pid()
        troupe.proceed()
        troupe.collect_totals(timeout_s=30)
        troupe.finish()
    return troupe


@each_of(WOKEN)
@pytest.mark.xdist_group("frameworks")
def test_an_idle_program_is_parked_and_comes_back_at_its_next_call(parked_when_idle, name):
    parked_when_idle.assert_finished(name)
    record = parked_when_idle.records[name]
    assert record.states == {"parked"}
    assert record.pids.isdisjoint(parked_when_idle.left_on_gpu)


@pytest.fixture(scope="module")
def parked_by_hand(open_stage):
    with open_stage(shares=True) as stage:
        kinds = {name: Kind("torch", "ramp_after.py", (name,)) for name in (*TIES, "profiler")}
        troupe = Troupe(stage, kinds)
        troupe.warm_up()
        numbers = {name: job["id"] for name, job in stage.jobs().items()}
        troupe.answers = {name: command(stage, "park", numbers[name]).stderr for name in kinds}
        command(stage, "unpark", numbers["profiler"])
        troupe.proceed()
        troupe.collect_totals()
        troupe.finish()
    return troupe


@pytest.mark.parametrize("name", TIES)
@pytest.mark.xdist_group("unparkable")
def test_what_the_driver_cannot_checkpoint_is_never_tried(parked_by_hand, name):
    parked_by_hand.assert_finished(name)
    assert TIES[name] in parked_by_hand.answers[name].partition("cannot be parked")[2]


@pytest.mark.xdist_group("unparkable")
def test_a_program_that_is_being_profiled_comes_to_no_harm(parked_by_hand):
    print(parked_by_hand.answers["profiler"])
    parked_by_hand.assert_finished("profiler")


def test_a_deadlock_is_broken_and_a_parked_program_can_exit(stage):
    stage.environment["ELBOWROOM_CAPACITY"] = "6G"
    program = [sys.executable, PROGRAMS / "on_request.py", "torch"]
    older = stage.run("older", program)
    stage.await_state(older, "running")
    younger = stage.run("younger", program, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    stage.ballast().ask("leave", 6 * GIB)
    for job in (older, younger):
        job.expect("ready", START_TIMEOUT_S)
        job.send("take", 1800 * MIB)
    for job in (older, younger):
        job.expect("take", START_TIMEOUT_S)
    for job in (younger, older):
        job.send("take", 2 * GIB)

    assert older.expect("take") == "done"
    assert stage.jobs()["younger"]["state"] == "parked"
    assert older.ask("intact") == "True"
    assert command(stage, "park", stage.jobs()["older"]["id"]).returncode == 0
    assert (younger.expect("take"), younger.ask("intact")) == ("done", "True")
    assert older.finish() == 0  # there is no room for it, and it needs none
    assert younger.finish() == 0


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.xdist_group(f"cycles{seed}")) for seed in range(3)]
)
def test_many_cycles_leave_a_trainings_losses_bit_identical(stage, capsys, seed):
    program = [sys.executable, PROGRAMS / "deterministic.py", seed]
    job = stage.run("training", program)
    job.expect("training", START_TIMEOUT_S)
    for _ in range(CYCLES):
        for verb in ("park", "unpark"):
            assert (done := command(stage, verb, 1)).returncode == 0, done.stderr
    job.hang_up()
    losses = job.expect("losses").split()
    assert poll(lambda: job.stderr.count("is being parked") == CYCLES, 2)

    undisturbed = stage.start("undisturbed", [*program, len(losses)])
    assert undisturbed.expect("losses", 2 * START_TIMEOUT_S).split() == losses
    assert len(set(losses)) > CYCLES
    with capsys.disabled():
        print(f"\n{len(losses)} steps, {CYCLES} cycles ", end="")
