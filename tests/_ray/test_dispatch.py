"""Which job goes to which node, with no Ray."""

import random

import pytest

from elbowroom._ray import variables
from elbowroom._ray.dispatch import MOST_RERUNS, NO_NODE, PATIENCE_SECONDS, SETTLE_SECONDS, Dispatcher, Work

ROOM = {"obstacle": None, "may_queue": True, "may_take_bytes": 0}
FULL = ROOM | {"obstacle": "it is full"}
NEVER = {"refusal": "it is too large"}


def cluster(*works, **nodes):
    dispatcher = Dispatcher()
    dispatcher.nodes |= nodes or {"a": 8, "b": 8}
    for work in works:
        dispatcher.add(work)
    return dispatcher


def start(dispatcher, node, fits, now=0.0, gpu="gpu"):
    if work := dispatcher.choose(node, fits, dispatcher.nodes[node], now):
        dispatcher.place(work, node, now)
        assert dispatcher.begin(work, (gpu,))
    return work and work.job


def test_the_first_job_with_room_goes_and_priority_comes_before_age():
    dispatcher = cluster(Work(1), Work(2), Work(3), Work(4, priority=1))
    assert start(dispatcher, "a", dict.fromkeys((1, 2, 3, 4), FULL)) is None
    assert start(dispatcher, "a", {1: FULL, 2: ROOM, 3: ROOM, 4: ROOM}) == 4
    assert start(dispatcher, "b", {1: FULL, 2: ROOM, 3: ROOM, 4: ROOM}) == 2


def test_a_job_that_is_overtaken_queues_on_one_node_and_still_takes_room_on_another():
    dispatcher = cluster(*map(Work, range(1, 7)))
    fits = dict.fromkeys(range(2, 7), ROOM) | {1: FULL}
    assert [start(dispatcher, "a", fits) for _ in range(3)] == [2, 3, 4]
    large = dispatcher.choose("a", fits, 8, 0.0)
    assert large.job == 1
    dispatcher.place(large, "a", 0.0)
    assert dispatcher.choose("b", {1: FULL}, 8, SETTLE_SECONDS) is None
    assert dispatcher.choose("b", {1: ROOM}, 8, 0.1) is None  # "a" may be starting it
    assert dispatcher.choose("b", {1: ROOM}, 8, SETTLE_SECONDS) is large


def test_a_long_wait_earns_a_place_among_the_nodes_other_jobs():
    dispatcher = cluster(first := Work(1), Work(2))
    assert dispatcher.choose("a", {1: FULL, 2: FULL}, 8, PATIENCE_SECONDS - 1) is None
    assert dispatcher.choose("a", {1: FULL, 2: FULL}, 8, PATIENCE_SECONDS) is first


@pytest.mark.parametrize(("other", "expected"), [(8, None), (None, None), (4, 1)])
def test_a_small_gpu_is_tried_only_when_there_is_no_larger(other, expected):
    assert start(cluster(Work(1), a=4, b=other), "a", {1: ROOM | {"may_take_bytes": 6}}) == expected


def test_a_small_node_finds_the_small_job_behind_many_large_ones():
    dispatcher = cluster(*map(Work, range(100)), small=4, large=8)
    fits = dict.fromkeys(range(99), ROOM | {"may_take_bytes": 6}) | {99: ROOM}
    assert next(filter(None, (start(dispatcher, "small", fits) for _ in range(10)))) == 99


def test_a_larger_node_that_refuses_the_job_is_not_waited_for():
    dispatcher = cluster(Work(1), small=4, large=8)
    dispatcher.choose("large", {1: NEVER}, 8, 0.0)
    assert start(dispatcher, "small", {1: ROOM | {"may_take_bytes": 6}}) == 1


def given_up(dispatcher, now):
    return [(work, str(reason)) for work, reason in dispatcher.to_give_up(now)]


def test_a_job_is_hopeless_only_when_every_node_has_refused_it():
    dispatcher = cluster(work := Work(1))
    dispatcher.choose("a", {1: NEVER}, 8, 0.0)
    assert not dispatcher.to_give_up(0.0)
    dispatcher.choose("b", {1: NEVER}, 8, 0.0)
    assert given_up(dispatcher, 0.0) == [(work, "no node can run it: on a and b, it is too large")]


def test_a_job_outwaits_the_loss_of_the_only_node_that_suits_it():
    dispatcher = cluster(work := Work(1, max_wait=100))
    dispatcher.choose("a", {1: NEVER}, 8, 0.0)
    dispatcher.choose("b", {1: FULL}, 8, 0.0)
    assert dispatcher.leave("b") == [] and not dispatcher.to_give_up(99.0)
    dispatcher.leave("a")
    assert given_up(dispatcher, 100.0) == [(work, f"it gave up after --max-wait: {NO_NODE}")]


def test_a_job_that_keeps_losing_its_node_is_given_up():
    dispatcher, runs = cluster(work := Work(1, restartable=True)), 0
    while start(dispatcher, "a", {1: ROOM}):
        runs += 1
        dispatcher.again(work, 0.0)
    assert runs == 1 + MOST_RERUNS


@pytest.mark.parametrize("seed", range(100))
def test_every_job_ends_once_within_its_limits_as_nodes_come_and_go(seed):
    chance = random.Random(seed)
    sizes = {job: chance.randint(1, 8) for job in range(40)}
    works = [Work(job, job // 15, chance.randint(0, 1), chance.random() < 0.5) for job in sizes]
    dispatcher = cluster(*works, large=8, small=4)
    dispatcher.most_jobs, dispatcher.most_gpus = chance.choice([None, 3]), chance.choice([None, 1])
    ended = []

    def running(node=None):
        return [work for work in dispatcher.attempts.values() if work.gpus and node in (None, work.node)]

    def end(work):
        ended.append(work.job)
        dispatcher.remove(work, now)

    for now in range(5000):
        node, gpu = chance.choice(list(dispatcher.nodes.items()))
        free = gpu - sum(sizes[work.job] for work in running(node))
        if chance.random() < 0.01:
            for work in dispatcher.leave(node):
                if not dispatcher.again(work, now):
                    assert not work.restartable or work.reruns == MOST_RERUNS
                    end(work)
            dispatcher.nodes[f"node{now}"] = gpu
        elif chance.random() < 0.3 and running():
            end(chance.choice(running()))
        elif queued := [work for work in dispatcher.attempts.values() if work.node == node and not work.gpus]:
            if sizes[queued[0].job] <= free and not dispatcher.begin(queued[0], ("gpu",)):
                dispatcher.recall(queued[0])
        else:
            fits = {
                job: (ROOM if size <= free else FULL) | {"may_take_bytes": size}
                for job, size in sizes.items()
            }
            if work := dispatcher.choose(node, fits, gpu, now):
                assert sizes[work.job] <= gpu and not work.gpus
                dispatcher.place(work, node, now)
        assert not dispatcher.to_give_up(now)
        assert len(running()) <= (dispatcher.most_jobs or 40)
        assert len({work.node for work in running()}) <= (dispatcher.most_gpus or 2)
        assert all(work.stage <= other.stage for work in running() for other in dispatcher.works.values())
        if not dispatcher.works:
            break
    assert sorted(ended) == list(sizes)


def test_a_job_has_the_submitters_variables_and_the_nodes_idea_of_itself():
    mine = {"RATE": "1", "PATH": "/venv:/bin", "CUDA_VISIBLE_DEVICES": "3", "ELBOWROOM_HOME": "/mine"}
    its = {"RATE": "2", "PATH": "/bin:/cuda", "ELBOWROOM_HOME": "/its", "NCCL_DEBUG": "WARN"}
    of_ray = {"RAY_AUTH_TOKEN": "secret", "OMP_NUM_THREADS": "1"}
    assert variables.combined(its | of_ray, variables.to_send(mine)) == {
        "RATE": "1",
        "PATH": "/venv:/bin:/cuda",
        "ELBOWROOM_HOME": "/its",
        "NCCL_DEBUG": "WARN",
    }
