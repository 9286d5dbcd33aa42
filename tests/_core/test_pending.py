"""Who joins the queue, and in which order priorities leave it."""

import random

import pytest
from _core.machine import Machine
from _core.programs import hold

from elbowroom._base.sizes import GIB
from elbowroom._core.queue.pending import WINDOW, PendingQueue
from elbowroom._model.spec import Spec


def pending_with(specs):
    pending = PendingQueue()
    for number, spec in specs.items():
        pending.track(number, spec)
        pending.add(number, 0.0, dict.fromkeys(spec.after, "job"))
    return pending


def released(pending, *, with_detached=True):
    return [number for number, _, _ in pending.release(with_detached=with_detached)]


def test_only_the_front_of_each_lane_is_released():
    specs = {n: Spec("", "", ticket="t", allowed=("GPU-0",)) for n in range(1, 101)}
    specs[101] = Spec("", "", ticket="t", allowed=("GPU-1",))
    specs[102] = Spec("", "", allowed=("GPU-0",))
    pending = pending_with(specs)
    assert released(pending, with_detached=False) == [102]
    assert released(pending) == [*range(1, WINDOW + 1), 101]
    pending.free_place(5)
    assert list(pending.release(with_detached=True)) == [(WINDOW + 1, specs[WINDOW + 1], 0.0)]


def test_the_wait_for_an_earlier_stage_is_not_counted():
    pending = pending_with({2: Spec("", "", batch=1), 3: Spec("", "", batch=1, stage=4)})
    assert released(pending) == [2] and "`wait`" in str(pending.reason(3))
    pending.remove(2, 50.0, succeeded=False)
    assert [(number, since) for number, _, since in pending.release(with_detached=True)] == [(3, 50.0)]


@pytest.mark.parametrize("seed", range(40))
def test_every_job_is_released_once_or_doomed_and_never_early(seed):
    chance, specs, stage = random.Random(seed), {}, 0
    for number in range(1, 300):
        stage += chance.random() < 0.01
        batch = chance.choice([None, 1000, 1001])
        after = tuple(chance.sample(sorted(specs), min(len(specs), chance.choice([0, 0, 0, 1, 2]))))
        priority = chance.choice([0, 0, 0, 1, -1])
        specs[number] = Spec("", "", batch=batch, stage=stage, after=after, priority=priority, ticket="t")
    pending, queued, running, ended = pending_with(specs), [], [], {}

    def end(number, succeeded):
        if number not in ended:
            ended[number] = succeeded
            for each in (queued, running):
                if number in each:
                    each.remove(number)
            for doomed in pending.remove(number, 0.0, succeeded=succeeded):
                assert number in specs[doomed].after and not succeeded
                end(doomed, False)

    while len(ended) < len(specs):
        for number in released(pending):
            spec = specs[number]
            assert number not in (*queued, *running, *ended) and all(ended.get(each) for each in spec.after)
            earlier = [
                n for n, other in specs.items() if other.batch == spec.batch and other.stage < spec.stage
            ]
            assert spec.batch is None or ended.keys() >= set(earlier)
            queued.append(number)
        assert len(queued) + len(running) > 0 and len(queued) <= 9 * WINDOW
        if chance.random() < 0.05:
            end(chance.choice(list(specs)), False)
        elif queued and (chance.random() < 0.5 or not running):
            running.append(queued.pop(chance.randrange(len(queued))))
            pending.free_place(running[-1])
        else:
            end(chance.choice(running), chance.random() < 0.9)
    assert released(pending) == [] and vars(pending) == vars(PendingQueue())


def test_a_lower_priority_starts_first_only_where_it_delays_nobody():
    machine = Machine(16 * GIB)
    machine.submit(hold(8 * GIB, 5), vram=9 * GIB)
    machine.run(1)
    in_the_way = machine.submit(hold(4 * GIB, 60), vram=4.5 * GIB)
    beside = machine.submit(hold(GIB, 60), vram=2 * GIB)
    urgent = machine.submit(hold(11 * GIB, 1), vram=12 * GIB, priority=1)
    machine.run(1)
    assert "which has a higher priority" in str(machine.job(in_the_way).reason)
    assert machine.finish() == ["finished"] * 4
    assert beside.started_at < urgent.started_at < in_the_way.started_at
