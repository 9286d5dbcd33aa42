"""The scheduler on a virtual clock, with tasks that grow in steps and are never called twice."""

import random

import pytest

from elbowroom._executor.policy import waiting
from elbowroom._executor.policy.footprints import Footprints
from elbowroom._executor.policy.model import Answer, DeviceBudget, Task, Wait
from elbowroom._executor.policy.scheduler import Scheduler

CAPACITY, TICK = 1_000_000, 0.02


class Job(Task):
    """`steps` are pairs of a pause and an allocation."""

    def __init__(self, footprint, steps):
        super().__init__(footprint)
        self.steps, self.held_bytes, self.next_at, self.outcome = list(steps), 0, None, None


def run(programs, *, is_active=True, seconds=600):
    """Returns the jobs, each with its outcome and when that came."""
    budget, footprint = DeviceBudget(0, CAPACITY, 8), Footprints().find("task", 0, 0)
    scheduler, jobs = Scheduler([budget], 8), [Job(footprint, steps) for steps in programs]
    for job in jobs:
        scheduler.add(job, 0.0)

    def end(job, outcome):
        if outcome == "finished" and footprint.count_run():
            scheduler.learn(job, job.held_bytes, job.held_bytes)
        job.outcome, job.ended_at, job.held_bytes = outcome, now, 0
        scheduler.finish(job, now, None)
        scheduler.free_worker(job)

    for now in (TICK * count for count in range(int(seconds / TICK))):
        scheduler.tick(now)
        for job in scheduler.dispatch(now):
            job.is_executing, job.next_at = True, now + job.steps[0][0]
        for wait, answer in list(scheduler.answer_waits(budget, now)) if budget.waits else ():
            if answer is Answer.REFUSE:
                end(wait.task, "failed")
        for job in [each for each in budget.admitted if each not in budget.waits]:
            if is_active:
                budget.active_at = now
            if now < job.next_at:
                continue
            size_bytes = job.steps[0][1]
            if job.held_bytes + size_bytes > job.allowed_bytes:
                scheduler.wait(Wait(job, job.held_bytes, size_bytes, has_failed=False))
            elif sum(each.held_bytes for each in jobs) + size_bytes > CAPACITY:
                scheduler.wait(Wait(job, job.held_bytes, size_bytes, has_failed=True))
            else:
                job.held_bytes += job.steps.pop(0)[1]
                if job.steps:
                    job.next_at = now + job.steps[0][0]
                else:
                    end(job, "finished")
        if not scheduler.unfinished:
            assert not (budget.waits or budget.reserved_bytes)
            break
    return jobs


def ramp(share, steps=4, pause=0.1, first_pause=0.5):
    return [(first_pause, 0), *[(pause, int(share * CAPACITY / steps))] * steps, (pause, 0)]


@pytest.mark.parametrize("seed", range(60))
def test_tasks_of_one_unknown_size_all_finish(seed):
    rng = random.Random(seed)
    share = rng.uniform(0.01, 0.85)
    programs = [ramp(share, rng.randint(1, 12), rng.uniform(0, 1), rng.uniform(0, 3)) for _ in range(12)]
    assert {job.outcome for job in run(programs)} == {"finished"}


@pytest.mark.parametrize("seed", range(60))
def test_whatever_the_sizes_every_task_ends_and_one_that_cannot_fit_fails(seed):
    rng = random.Random(seed)
    shares = [rng.choice([0.01, 0.01, 0.01, 0.3, 0.6, 0.95, 1.2]) for _ in range(20)]
    jobs = run([ramp(share, rng.randint(1, 6), rng.uniform(0, 0.3), rng.uniform(0, 1)) for share in shares])
    for share, job in zip(shares, jobs, strict=True):
        assert job.outcome in ({"failed"} if share > 1 else {"finished", "failed"})


@pytest.mark.parametrize("seed", range(60))
def test_rare_large_tasks_among_small_ones_all_finish(seed):
    rng = random.Random(seed)
    shares = [0.002] * 4 + [rng.choice([0.002] * 4 + [0.3, 0.6, 0.8]) for _ in range(30)]
    programs = [ramp(share, rng.randint(1, 6), rng.uniform(0, 0.3), rng.uniform(0, 1)) for share in shares]
    assert {job.outcome for job in run(programs)} == {"finished"}


def test_long_tasks_run_side_by_side_once_the_first_has_stopped_growing():
    jobs = run([[*ramp(0.1), (100, 0)]] * 8)
    assert max(job.ended_at for job in jobs) < 100 + 3 * waiting.STEADY_SECONDS


def test_a_task_does_not_wait_for_ever_for_one_that_does_nothing():
    """That one may be waiting for it, on a lock or queue that the scheduler cannot see."""
    holder, waiter = run([[*ramp(0.6), (10_000, 0)], ramp(0.6, first_pause=3)], is_active=False)
    assert holder.outcome is None and waiter.outcome == "failed"
    assert waiter.ended_at >= waiting.IDLE_BEFORE_REFUSAL_SECONDS
