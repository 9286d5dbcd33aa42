"""The real scheduler on a virtual clock, with injected failures. A seed replays any failure."""

import heapq
import itertools
import random
import statistics

import pytest

from elbowroom._executor.policy import accounting, oom_policy, worker_budget
from elbowroom._executor.policy.concurrency import Concurrency
from elbowroom._executor.policy.footprints import Footprints
from elbowroom._executor.policy.model import DeviceBudget, HandleRecord, Mode, Task, Use, Version
from elbowroom._executor.policy.oom_policy import RetryLevel
from elbowroom._executor.policy.scheduler import STALL_SECONDS, Scheduler
from elbowroom._executor.policy.warmup_pause import HEAD_START_SECONDS, LONGEST_SECONDS, WarmupPause
from elbowroom._executor.policy.worker_budget import WorkerCost
from elbowroom._executor.storage.extents import Extents, rounded

TICK = 0.004


class Job(Task):
    def __init__(self, footprint, true_bytes, seconds, declares):
        super().__init__(footprint)
        self.true_bytes, self.alone_seconds = true_bytes, seconds
        self.declared_bytes = true_bytes if declares else None
        self.has_failed, self.attempts = False, 0


class World:
    """Devices on which a task fails if its true size does not fit. `slowdown(n)` is for n tasks at once."""

    def __init__(self, capacities, max_workers, worker_bytes=0, slowdown=lambda count: 1):
        self.budgets = [DeviceBudget(index, each, max_workers) for index, each in enumerate(capacities)]
        for budget in self.budgets:
            budget.has_costly_workers = bool(worker_bytes)
            worker_budget.set_worker_cost(budget, WorkerCost(worker_bytes, 0, 0))
        self.scheduler, self.footprints = Scheduler(self.budgets, max_workers), Footprints()
        self.now, self.failures, self.fetches, self.ended = 0.0, 0, 0, []
        self._slowdown, self._events, self._count = slowdown, [], itertools.count()

    def submit(self, true_bytes=0, seconds=0.01, *, declares=False, uses=(), place=None):
        job = Job(self.footprints.find("f", 0, true_bytes), true_bytes, seconds, declares)
        job.uses, job.place = tuple(Use(*each) for each in uses), place
        self.scheduler.add(job, self.now)
        return job

    def store(self, size_bytes):
        record = HandleRecord(size_bytes)
        record.version = Version(record, stored=[])
        return record

    def run(self, seconds=600):
        next_tick = self.now
        while self.scheduler.unfinished:
            assert self.now < seconds, "it hangs"
            for job in self.scheduler.dispatch(self.now):
                self._begin(job)
            self._check()
            if self._events and self._events[0][0] <= next_tick:
                self.now, _, action, job = heapq.heappop(self._events)
                action(job)
            else:
                self.now, next_tick = next_tick, next_tick + TICK
                self.scheduler.tick(self.now)
        return self

    def _begin(self, job):
        budget, job.began_at = job.budget, self.now
        if job.phase == "staging":
            heapq.heappush(self._events, (self.now + 0.001, next(self._count), self._stage, job))
            return
        job.is_executing, budget.is_warming = True, False
        if job.task_limit == 1:
            budget.workers = budget.busy
        running = [each for each in budget.admitted if each.phase == "running" and not each.has_failed]
        used_bytes = sum(each.true_bytes for each in running) + budget.worker_bytes
        job.has_failed, job.attempts = used_bytes > budget.limit_bytes, job.attempts + 1
        job.seconds = 0.001 if job.has_failed else job.alone_seconds * self._slowdown(len(running))
        heapq.heappush(self._events, (self.now + job.seconds, next(self._count), self._end, job))

    def _stage(self, job):
        for version in job.awaits_room:
            if version in job.budget.data.leaving:
                version.stored = version.arrays[job.budget]
            accounting.end_write_back(job.budget, version)
        for use in job.uses:
            if use.pinned and job.budget not in use.pinned.arrays:
                use.pinned.arrays[job.budget] = contents(use.pinned)
                self.fetches += 1
        job.awaits_room = ()
        self.scheduler.staged(job)

    def _end(self, job):
        scheduler, concurrent_tasks = self.scheduler, self.scheduler.count_concurrent(job)
        scheduler.free_worker(job)
        if job.has_failed:
            retry_level = oom_policy.after(
                job.retry_level,
                concurrent_tasks=concurrent_tasks,
                may_retry=True,
                may_split=False,
                has_fallback=False,
            )
            assert retry_level is not RetryLevel.FAILED
            job.has_failed, self.failures = False, self.failures + 1
            scheduler.retry(job, retry_level, concurrent_tasks, 0)
            return
        job.saw = [contents(use.record.version) for use in job.uses]
        for use, seen in zip(job.uses, job.saw, strict=True):
            use.array = [*seen, job.number] if use.mode is Mode.WRITE else None
        scheduler.learn(job, job.true_bytes, job.true_bytes)
        scheduler.finish(job, self.now, None)
        self.ended.append(job)

    def _check(self):
        assert self.scheduler.busy <= self.scheduler.max_workers
        for budget in self.budgets:
            data = budget.data
            assert budget.reserved_bytes == sum(each.reserved_bytes for each in budget.admitted)
            assert budget.room_bytes >= 0 or len(budget.admitted) <= 1 or budget.worker_cost_bytes
            assert all(len(budget.admitted) <= limit for limit in budget.task_limits.values())
            assert data.bytes == sum(
                each.record.size_bytes for each in (*data.pins, *data.idle, *data.leaving)
            )
            assert all(budget in each.arrays for each in (*data.idle, *data.leaving))


def contents(version):
    return next(iter(version.arrays.values()), version.stored)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_fits_alone_finishes(seed):
    rng = random.Random(seed)
    world = World([1000] * rng.randint(1, 3), rng.randint(1, 20), rng.choice([0, 0, 100]))
    declares = rng.random() < 0.3
    jobs = [
        world.submit(int(10 * 100 ** rng.random()), rng.uniform(0.001, 0.05), declares=declares)
        for _ in range(60)
    ]
    world.run()
    assert max(each.attempts for each in jobs) <= 4
    assert not world.failures or not declares or world.budgets[0].worker_cost_bytes
    assert [(budget.reserved_bytes, budget.busy, budget.ahead) for budget in world.budgets] == [
        (0, 0, 0)
    ] * len(world.budgets)


@pytest.mark.parametrize("seed", range(40))
def test_tasks_on_shared_data_see_what_they_would_in_order(seed):
    rng = random.Random(seed)
    world = World([rng.choice([300, 500, 2000])] * rng.randint(1, 3), rng.randint(1, 8))
    records = {world.store(rng.randint(1, 100)): [] for _ in range(12)}
    expected = {}
    for _ in range(60):
        uses = [
            (each, rng.choice([Mode.READ, Mode.WRITE]))
            for each in rng.sample(list(records), rng.randint(0, 3))
        ]
        job = world.submit(
            rng.randint(0, 200), rng.uniform(0.001, 0.01), uses=uses, place=rng.choice(world.budgets)
        )
        expected[job] = [records[each] for each, _ in uses]
        records |= {each: [*records[each], job.number] for each, mode in uses if mode is Mode.WRITE}
    world.run()
    assert {job: job.saw for job in expected} == expected
    for record in records:
        world.scheduler.free(record)
    assert not any(budget.data.bytes for budget in world.budgets)


def test_small_tasks_overtake_a_large_one_without_delaying_it():
    world = World([1000], 16)
    for _ in range(5):
        world.submit(600, 1.0, declares=True)
    small = [world.submit(50, 0.3, declares=True) for _ in range(200)]
    world.run()
    assert world.ended[0] in small
    assert max(each.began_at for each in world.ended if each not in small) < 4.01


def test_eviction_uses_the_queues_knowledge():
    """Going round five blocks with room for four, dropping the stalest would fetch every time."""
    world = World([400], 1)
    records = [world.store(100) for _ in range(5)]
    order = world.store(0)
    for record in records * 20:
        world.submit(uses=[(record, Mode.READ), (order, Mode.WRITE)], declares=True)
    assert world.run().fetches <= 30


@pytest.mark.parametrize(("useful", "seconds"), [(1, 0.001), (4, 0.002), (8, 0.005), (64, 0.005), (64, 0.2)])
def test_workers_are_added_while_throughput_grows(useful, seconds):
    world = World([1000], 64, slowdown=lambda count: max(1, count / useful))
    for _ in range(count := 3000):
        world.submit(0, seconds)
    world.run()
    assert useful <= world.budgets[0].workers <= 2 * useful
    assert world.now < 1.05 * count * seconds / useful + 0.3


def test_long_tasks_that_hinder_each_other_are_given_fewer_workers():
    """Until one ends they cannot be told from tasks that wait for each other."""
    world = World([1000], 16, slowdown=lambda count: max(1, count / 2) ** 1.5)
    for _ in range(1000):
        world.submit(0, 0.1)
    assert world.run().now < 70  # it is 50 with two workers, and 141 with sixteen


@pytest.mark.parametrize("useful", [1, 4, 16])
def test_a_short_queue_that_is_fed_as_it_drains_keeps_only_the_workers_that_help(useful):
    concurrency, values = Concurrency(16), []
    for tick in range(50):  # the first task is slow
        concurrency.tick(tick * TICK, 64)
    assert concurrency.value == 16
    for tick in range(50, 2000):
        for _ in range(min(concurrency.value, useful)):
            concurrency.finish(tick * TICK, TICK)
        concurrency.tick(tick * TICK, 0 if tick % 3 == 0 else 10)
        values.append(concurrency.value)
    assert statistics.mode(values) == useful


def test_no_worker_is_added_beside_one_that_waits_for_its_callers_stream():
    world = World([1000], 16)
    world.budgets[0].concurrency.value = 16
    first, *later = [world.submit(0) for _ in range(4)]
    first.awaits_caller = True
    assert world.scheduler.dispatch(0) == [first]
    first.awaits_caller = False
    assert world.scheduler.dispatch(0) == later


def test_a_stream_that_stays_busy_does_not_keep_other_tasks_from_a_worker():
    world = World([1000], 16)
    world.budgets[0].concurrency.value = 16
    world.submit(0).awaits_caller = True
    other = world.submit(0)
    assert other not in world.scheduler.dispatch(0)
    world.scheduler.tick(STALL_SECONDS)
    assert world.scheduler.dispatch(STALL_SECONDS) == [other]


@pytest.mark.parametrize(
    ("busy_seconds", "held_seconds"),
    [(0, HEAD_START_SECONDS), (0.4, 0.4 + HEAD_START_SECONDS), (60, LONGEST_SECONDS)],
)
def test_a_lull_ends_soon_after_the_gpu_is_quiet_or_else_at_its_limit(busy_seconds, held_seconds):
    pause, moments = WarmupPause(), [tick * TICK for tick in range(1000)]
    pause.begin(7)
    held = [each for each in moments if pause.holds(7 + each, is_wanted=True, is_busy=each < busy_seconds)]
    assert held == moments[: len(held)]
    assert held[-1] == pytest.approx(held_seconds, abs=3 * TICK)
    assert not pause.holds(7 + moments[-1], is_wanted=True, is_busy=True)


def test_lulls_do_not_begin_late_and_take_a_second_in_all():
    pause, held = WarmupPause(), 0
    pause.begin(0)
    assert not pause.holds(LONGEST_SECONDS, is_wanted=True, is_busy=True)
    for start in range(10, 100, 10):
        pause.begin(start)
        held += sum(
            pause.holds(start + tick * TICK, is_wanted=tick < 75, is_busy=True) for tick in range(200)
        )
    assert held * TICK == pytest.approx(LONGEST_SECONDS, abs=3 * TICK)


def test_work_that_comes_in_rounds_reaches_every_worker():
    concurrency, left = Concurrency(16), 0
    for tick in range(500):
        done = min(left := left or 32, concurrency.value)
        for _ in range(done):
            concurrency.finish(tick * TICK, TICK)
        concurrency.tick(tick * TICK, left := left - done)
        if concurrency.value == 16:
            break
    assert concurrency.value == 16


def test_a_large_task_that_is_running_keeps_no_worker_from_small_ones():
    world = World([8000], 16, worker_bytes=100)
    world.budgets[0].concurrency.value = 16
    jobs = [world.submit(size, declares=True) for size in (6000, *[1] * 15)]
    begun = world.scheduler.dispatch(0)
    world.budgets[0].is_warming = False
    assert begun + world.scheduler.dispatch(0) == jobs


@pytest.mark.parametrize(("seconds", "value"), [(0.3, 2), (0.001, 1)])
def test_a_long_first_task_counts_as_a_stall_although_no_tick_saw_it(seconds, value):
    concurrency = Concurrency(16)
    concurrency.tick(0, 50)
    concurrency.finish(0.3, seconds)
    concurrency.finish(9, 8)
    assert concurrency.value == value


def test_tiny_tasks_stay_on_one_worker():
    world = World([1000], 64)
    for _ in range(10_000):
        world.submit(0, 1e-5)
    assert world.run().budgets[0].workers == 1


def test_a_worker_is_added_only_if_its_own_cost_fits():
    world = World([1024], 50, worker_bytes=160)
    for _ in range(50):
        world.submit(50, 0.2, declares=True)
    assert (world.run().budgets[0].workers, world.failures) == (5, 0)


@pytest.mark.parametrize(("largest_bytes", "workers"), [(24, range(16, 17)), (2400, range(4, 9))])
def test_small_tasks_get_no_workers_that_would_crowd_out_the_large_ones(largest_bytes, workers):
    world, rng = World([6000], 16, worker_bytes=160), random.Random(0)
    for _ in range(300):
        world.submit(int(24 * (largest_bytes / 24) ** rng.random()), 0.1, declares=True)
    assert world.run().budgets[0].workers in workers
    assert not world.failures


@pytest.mark.parametrize(
    ("capacity_bytes", "need_bytes", "has_handles", "is_freed"),
    [
        (6000, 100, False, True),
        (6000, 1900, False, False),
        (9000, 100, False, False),
        (6000, 100, True, False),
    ],
)
def test_a_cache_is_freed_only_if_it_is_far_too_large_and_room_is_short(
    capacity_bytes, need_bytes, has_handles, is_freed
):
    budget, task = DeviceBudget(0, capacity_bytes, 4), Job(None, need_bytes, 0, declares=True)
    budget.workers, task.reserved_bytes = 4, need_bytes
    task.uses = (Use(HandleRecord(1), Mode.READ),) if has_handles else ()
    assert worker_budget.would_waste(budget, 2000, task) == is_freed


def test_an_index_is_not_taken_for_a_size_for_long():
    world = World([10_000], 16, worker_bytes=200)
    for index in range(2000):
        world.scheduler.add(Job(world.footprints.find("f", 0, index), 100, 0.01, False), 0)
    assert world.run().budgets[0].workers == 16


def test_workers_leave_room_for_a_task_of_unknown_size():
    world = World([4000], 16, worker_bytes=200)
    for size_bytes in [10] * 50 + [2900]:
        world.submit(size_bytes, 0.1)
    for tick in range(100):
        for job in world.scheduler.dispatch(tick * TICK):
            job.is_executing, job.budget.is_warming = True, False
        world.scheduler.tick(tick * TICK)
    assert world.budgets[0].worker_bytes == 1000


def test_what_workers_do_not_spend_goes_to_tasks_and_never_to_more_workers_than_would_fit():
    world = World([1000], 16, worker_bytes=200)
    [budget] = world.budgets
    for _ in range(16):
        world.submit(150, declares=True)
    running = []
    for is_audited in (False, True):
        for tick in range(100):
            for job in world.scheduler.dispatch(world.now):
                job.is_executing, budget.is_warming = True, False
            if is_audited:
                worker_budget.correct_worker_cost(budget, -10_000, budget.workers - 1)
            world.scheduler.tick(tick * TICK + is_audited)
        running.append(budget.busy)
    assert running == [3, 4]


@pytest.mark.parametrize(("made_bytes", "unspent_bytes"), [(0, 100), (120, 40), (150, 0), (900, 0)])
def test_a_cold_workers_workspace_is_counted_with_its_handles(made_bytes, unspent_bytes):
    budget = DeviceBudget(0, 1000, 4)
    worker_budget.set_worker_cost(budget, WorkerCost(200, 200, 0, outside_share=0.75))
    budget.workers = 2
    worker_budget.correct_worker_cost(budget, made_bytes, 1)
    assert budget.unspent_bytes == unspent_bytes


def test_a_task_that_is_to_run_alone_waits_for_a_worker_that_is_in_a_callback():
    world = World([1000], 4)
    scheduler, world.budgets[0].concurrency.value = world.scheduler, 4
    first, alone = world.submit(), world.submit()
    alone.task_limit = 1
    assert scheduler.dispatch(0) == [first]
    scheduler.finish(first, 0, None)
    assert scheduler.dispatch(0) == []
    scheduler.free_worker(first)
    assert scheduler.dispatch(0) == [alone]


def test_the_first_worker_is_paid_for_although_its_task_has_been_admitted():
    budget = DeviceBudget(0, 1000, 4)
    accounting.update_capacity(budget, 1000, 0)
    accounting.admit(budget, Job(None, 300, 0, declares=True))
    worker_budget.set_worker_cost(budget, WorkerCost(200, 200, 0))
    accounting.update_capacity(budget, 800, 0)
    assert budget.capacity_bytes == 800


def test_the_room_follows_other_users_of_the_device():
    budget = DeviceBudget(0, 1000, 4)
    accounting.update_capacity(budget, 800, 0)
    task = Job(None, 300, 0, declares=True)
    accounting.admit(budget, task)
    seen = []
    for available_bytes in (800, 500, 100, 600, 900):
        accounting.update_capacity(budget, available_bytes, 0)
        seen.append(budget.capacity_bytes)
    assert seen == [800, 800, 400, 800, 900]


def climb(concurrent_tasks, **can):
    can = {"may_retry": True, "may_split": False, "has_fallback": False} | can
    levels = [RetryLevel.FIRST]
    while levels[-1] is not RetryLevel.FAILED:
        levels.append(oom_policy.after(levels[-1], concurrent_tasks=concurrent_tasks, **can))
        can["may_split"] &= levels[-1] is not RetryLevel.SPLIT
    return " ".join(each.name.lower() for each in levels[1:-1])


def test_the_ladder():
    assert climb(8, may_split=True, has_fallback=True) == "reclaimed fewer alone split fallback"
    assert climb(1) == "reclaimed alone"
    assert climb(8, may_retry=False, may_split=True, has_fallback=True) == "fallback"


def test_a_new_size_is_guessed_from_its_neighbours():
    footprints = Footprints()
    for side in (2000, 4000):
        footprints.find("matrix", 0, side).learn(8 * side**2, 8 * side**2)
        footprints.find("indexed", 0, side).learn(5000, 5000)
    assert footprints.find("matrix", 0, 10_000).estimate() == pytest.approx(8e8, rel=0.05)
    assert footprints.find("indexed", 0, 1000).estimate() == 5000
    assert footprints.find("batch", 9000, 32) is not footprints.find("batch", 9000, 512)
    assert footprints.find("axis", 9000, 0) is footprints.find("axis", 9000, 2)


@pytest.mark.parametrize("seed", range(20))
def test_extents_never_overlap_and_all_come_back(seed):
    rng, space, taken = random.Random(seed), Extents(), []
    slab = 64 * rounded(1)
    for index in range(3):
        space.add(index * slab, slab)
    for _ in range(300):
        if (wanted := rng.randint(0, slab // 3)) <= space.free_bytes:
            taken.append(space.take(wanted))
            assert sum(size for _, size in taken[-1]) == rounded(wanted)
        else:
            space.give(taken.pop(rng.randrange(len(taken))))
        pieces = sorted(itertools.chain(*taken))
        assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(pieces))
        assert all(start // slab == (start + size - 1) // slab for start, size in pieces)
    space.give(list(itertools.chain(*taken)))
    assert space.take(3 * slab) == [(index * slab, slab) for index in range(3)]
