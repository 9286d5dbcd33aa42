"""When a job leaves the queue."""

import pytest
from _core.machine import Machine, most_at_once
from _core.programs import CONTEXT, compute, drop, hold, ram, ramp, sleep, take

from elbowroom._base.sizes import GIB
from elbowroom._model.reasons import Code

GPU = 16 * GIB


def test_a_declared_size_starts_at_once_whatever_was_learned_and_whatever_the_load():
    machine = Machine(GPU, cores=2)
    machine.remember("large", 15 * GIB)
    machine.submit([CONTEXT, take(6 * GIB), compute(20, cores=2)])
    machine.run(1)
    run = machine.submit(hold(GIB, 1), command="large", vram=9 * GIB)
    machine.run(0)
    assert run.entered_at == machine.now


def test_a_job_that_is_stopped_as_it_starts_keeps_no_room():
    machine = Machine(GPU)
    first = machine.submit([sleep(100)], vram=10 * GIB)
    second = machine.submit(hold(10 * GIB, 1), vram=10 * GIB)
    machine.run(1)
    assert second.started_at is None
    machine.stopped = frozenset({first.id})
    machine.run(5)
    assert second.outcome == "finished"


def test_a_retry_keeps_its_gpu_and_its_stage_and_runs_beside_others():
    machine = Machine(GPU, GPU)
    neighbours = [machine.submit(hold(GIB, 30), vram=GIB) for _ in range(2)]
    flaky = machine.submit(hold(GIB, 1), vram=GIB, batch=1)
    below = machine.submit(hold(GIB, 1), vram=GIB, batch=1, stage=1)
    flaky.failing_attempts = 2
    machine.run(0)
    first_gpus = flaky.gpus
    assert machine.finish() == ["finished"] * 4
    assert (flaky.restarts, flaky.gpus) == (2, first_gpus)
    assert flaky.ended_at <= below.started_at < min(each.ended_at for each in neighbours)


def test_a_declared_size_is_no_cap():
    machine = Machine(GPU)
    machine.submit(hold(12 * GIB, 1), vram=GIB)
    assert machine.finish() == ["finished"]


def test_nothing_starts_on_a_gpu_where_a_process_is_blocked():
    machine = Machine(GPU)
    machine.submit(hold(8 * GIB, 5), vram=GIB)
    blocked = machine.submit(hold(9 * GIB, 1), vram=GIB)
    machine.run(1)
    late = machine.submit(hold(GIB, 1), vram=GIB)
    machine.run(1)
    assert (machine.job(blocked).state, machine.job(late).state) == ("blocked", "queued")
    assert machine.finish() == ["finished"] * 3


@pytest.mark.parametrize("known_by", ["declaration", "command", "family"])
def test_a_job_that_takes_20_seconds_to_allocate_is_not_double_booked(known_by):
    machine = Machine(GPU)
    options = {"vram": 10 * GIB} if known_by == "declaration" else {"command": "slow"}
    machine.remember("slow" if known_by == "command" else "other", 10 * GIB, family="slow")
    runs = [machine.submit([sleep(20), *ramp(9 * GIB, 2)], **options) for _ in range(3)]
    assert machine.finish() == ["finished"] * 3
    assert most_at_once(runs) == 1


@pytest.mark.parametrize(
    "start", [[sleep(20)], [CONTEXT, take(GIB / 8), compute(20)]], ids=["before its context", "after"]
)
def test_slow_starters_of_unknown_size_take_the_gpu_one_by_one(start):
    machine = Machine(GPU)
    script = [*start, *ramp(9 * GIB, 2)[CONTEXT in start :]]
    runs = [machine.submit(script, family="slow") for _ in range(4)]
    assert machine.finish() == ["finished"] * 4
    assert not any(run.waited for run in runs)


def test_small_jobs_of_unknown_size_run_side_by_side():
    machine = Machine(GPU)
    runs = [machine.submit(hold(GIB, 15), family="small") for _ in range(4)]
    machine.finish()
    assert most_at_once(runs, "entered_at") == 4


@pytest.mark.parametrize(
    "options", [{"vram": 15 * GIB}, {"alone": True}, {"gpus": 2}, {"ram_bytes": 30 * GIB}]
)
def test_a_stream_of_small_jobs_does_not_starve_a_large_one(options):
    machine = Machine(GPU, GPU, ram=32 * GIB)

    def stream(count):
        for _ in range(count):
            machine.submit([ram(3 * GIB), *hold(2 * GIB, 4)], vram=3 * GIB, ram_bytes=3 * GIB)
            machine.run(1)

    stream(4)
    large = machine.submit(hold(14 * GIB, 1), **options)
    stream(10)
    assert large.outcome == "finished"
    assert set(machine.finish()) == {"finished"}


def test_a_large_job_is_not_starved_on_the_one_gpu_that_its_batch_may_use():
    machine = Machine(GPU, GPU)
    limits = {"batch": 1, "batch_gpus": 1}
    runs = [
        machine.submit(hold(GIB, 2 + index % 3), vram=15 * GIB if index == 1 else 5 * GIB, **limits)
        for index in range(20)
    ]
    machine.finish()
    assert runs[1].started_at < runs[8].started_at


def test_small_jobs_pass_a_large_one_that_waits_for_a_foreign_process():
    machine = Machine(GPU)
    machine.outsider(8 * GIB)
    machine.submit(hold(GIB, 1), vram=12 * GIB)
    small = [machine.submit(hold(GIB, 1), vram=2 * GIB) for _ in range(10)]
    machine.run(10)
    assert {run.outcome for run in small} == {"finished"}


def test_a_long_batch_that_is_stuck_does_not_hide_the_next_one():
    machine = Machine(GPU, GPU)
    machine.outsider(GIB, gpu=0, user="ada")
    for _ in range(100):
        machine.submit(hold(GIB, 1), batch=1, devices=[0])
    run = machine.submit(hold(GIB, 1), batch=2)
    machine.run(0)
    assert run.gpus == (1,)


def test_a_batch_keeps_to_its_limits():
    machine = Machine(GPU, GPU, GPU)
    runs = [machine.submit(hold(GIB, 2), vram=2 * GIB, batch=1, batch_jobs=3, batch_gpus=2) for _ in range(6)]
    machine.run(1)
    assert [run.gpus for run in runs] == [(0,), (1,), (0,), (), (), ()]
    assert "--jobs" in str(machine.job(runs[-1]).reason)
    machine.finish()
    assert most_at_once(runs) == 3


def test_max_wait_ends_a_queued_job_and_counts_from_its_submission():
    machine = Machine(GPU)
    machine.outsider(15 * GIB)
    machine.now += 1000  # with no observation
    submitted_at = machine.now
    run = machine.submit(hold(GIB, 1), vram=8 * GIB, max_wait=5)
    assert machine.finish() == ["given up"]
    assert run.ended_at == submitted_at + 5
    assert "gave up after --max-wait: it needs 8.0 GiB" in run.told[-1]


def test_an_idle_jobs_cache_is_emptied_for_a_queued_job():
    machine = Machine(GPU)
    machine.submit([CONTEXT, take(15 * GIB), drop(), sleep(100)])
    machine.run(10)
    run = machine.submit(hold(8 * GIB, 1), vram=9 * GIB)
    machine.run(2)
    assert run.outcome == "finished"


@pytest.mark.parametrize("declared", [True, False])
def test_host_ram_is_not_double_booked(declared):
    machine = Machine(ram=32 * GIB)
    machine.remember("hungry", ram=12 * GIB, gpus=0)
    options = {"ram_bytes": 12 * GIB} if declared else {"command": "hungry"}
    runs = [machine.submit([sleep(20), ram(12 * GIB), sleep(2)], **options) for _ in range(4)]
    assert machine.finish() == ["finished"] * 4
    assert most_at_once(runs) == 2
    assert "12.0 GiB of host RAM" in runs[2].told[0]


def test_a_declared_ram_size_waits_for_other_peoples_ram():
    machine = Machine(ram=32 * GIB)
    machine.outside_ram = 20 * GIB
    run = machine.submit([ram(16 * GIB), sleep(1)], ram_bytes=16 * GIB)
    machine.run(10)
    assert run.started_at is None
    machine.outside_ram = 0
    assert machine.finish() == ["finished"]


def test_a_batch_is_paced_by_the_cpu():
    machine = Machine(cores=4)
    runs = [machine.submit([compute(30)], batch=1) for _ in range(8)]
    machine.finish()
    assert most_at_once(runs) == 4
    assert "all 4 CPU cores are busy" in runs[4].told[0]


def test_other_peoples_load_alone_stops_nothing():
    machine = Machine(GPU, cores=4)
    machine.outside_cores = 4
    run = machine.submit(hold(GIB, 1))
    machine.run(0)
    assert run.started_at == machine.now


def test_one_job_that_takes_every_core_delays_another_only_briefly():
    machine = Machine(GPU, cores=4)
    machine.submit([compute(1000, cores=4)])
    machine.run(1)
    run = machine.submit(hold(GIB, 1))
    machine.run(5)
    assert run.started_at is None
    machine.run(15)
    assert run.outcome == "finished"


def test_separate_runs_do_not_pile_up_on_a_full_cpu():
    machine = Machine(cores=2, tick=1)
    runs = [machine.submit([compute(100)]) for _ in range(6)]
    machine.finish()
    assert most_at_once(runs) == 3


def test_jobs_that_never_touch_their_gpu_soon_keep_no_room_on_it():
    machine = Machine(GPU)
    machine.remember("large", 15 * GIB)
    for _ in range(4):
        machine.submit([compute(1000)])
    runs = [machine.submit(hold(14 * GIB, 1), command="large"), machine.submit(hold(GIB, 1))]
    machine.run(10)
    assert [run.outcome for run in runs] == ["finished"] * 2


def test_a_job_that_is_held_at_its_first_use_names_the_job_whose_size_is_unknown():
    machine = Machine(16 * GIB)
    first, second = (machine.submit(hold(GIB, 10)) for _ in range(2))
    machine.run(1)
    reason = machine.job(second).reason
    assert reason.code is Code.SIZES_UNKNOWN
    assert [each.fields["id"] for each in reason.fields["jobs"]] == [first.id]
