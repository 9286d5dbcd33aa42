"""Who gives way to whom: urgent jobs, priorities, services, kernels, and processes that wake."""

import pytest
from _core import days
from _core.days import FOR_EVER, Workstation, calls, load
from _core.programs import CONTEXT, KERNEL, drop, free, hold, inside, sleep, take, timed, work

from elbowroom._base.sizes import GIB, MIB
from elbowroom._core import tuning
from elbowroom._model.actions import Answer, Park
from elbowroom._model.events import ParkAsked

LARGE = load(16 * GIB, 16 * GIB)
IDLE = sleep(FOR_EVER)


@pytest.mark.parametrize("seed", range(5 * len(days.DAYS)))
@pytest.mark.slow
def test_days_of_taking_turns(seed):
    days.simulate(seed)


def test_an_urgent_job_takes_only_the_shortfall_and_the_other_comes_back():
    machine = Workstation()
    training = machine.training(idle_after=None)
    queued = machine.submit(hold(16 * GIB, 1), vram=16 * GIB, priority=0)
    urgent = machine.start(*LARGE, work(60), urgent=True, vram=16 * GIB)
    assert training.most_swapped == 9 * GIB and machine.job(training).gives_way_to == (urgent.id,)
    machine.run(60)
    assert (urgent.outcome, urgent.parks, queued.started_at) == ("finished", 0, None)
    assert machine.job(training).state == "running" and machine.job(training).gives_way_to == ()
    assert "which is urgent" in training.told[0] and "comes back by itself" in training.told[0]


def test_small_allocations_cost_few_parks_and_few_questions():
    machine = Workstation()
    machine.training()
    urgent = machine.start(*load(16 * GIB, 20 * MIB), IDLE, urgent=True)
    assert urgent.processes[0].bytes > 15.9 * GIB
    assert sum(isinstance(each, Park) for each in machine.actions) <= 4
    assert sum(isinstance(each, Answer) for each in machine.actions) <= 16


def test_an_urgent_request_that_could_never_fit_parks_nobody():
    machine = Workstation()
    training = machine.training()
    assert machine.start(CONTEXT, take(23.75 * GIB), urgent=True).outcome == "failed"
    assert not training.parks


@pytest.mark.parametrize("options", [{"urgent": True}, {"service": True}])
def test_what_a_parked_job_leaves_behind_is_made_up_from_host_ram_at_once(options):
    machine = Workstation()
    training = machine.training()
    [process] = machine.start(timed(CONTEXT, take(23.25 * GIB)), work(5), **options).processes
    assert process.delays[0] < 1.5 and 0 < process.overflow <= 512 * MIB and training.parks == 1


@pytest.mark.parametrize("options", [{"alone": True}, {"no_park": True}])
def test_some_jobs_are_not_parked_even_for_an_urgent_one(options):
    machine = Workstation()
    other = machine.start(*LARGE, work(30), **options)
    urgent = machine.start(*LARGE, urgent=True)
    assert machine.finish() == ["finished"] * 2 and not other.parks and urgent.ended_at >= other.ended_at


def test_the_idle_are_parked_first_and_then_the_last_in_rank():
    machine = Workstation()
    high, low = (machine.training(6 * GIB, vram=MIB, priority=each) for each in (1, 0))
    server = machine.start(*load(6 * GIB, GIB), IDLE, service=True)
    machine.start(CONTEXT, take(8 * GIB), work(4), take(6 * GIB), work(FOR_EVER), urgent=True)
    assert (server.parks, low.parks, high.parks) == (1, 0, 0)
    machine.run(3)
    assert (server.parks, low.parks, high.parks) == (1, 1, 0)


def test_a_job_inside_an_urgent_one_is_urgent():
    machine = Workstation()
    machine.training()
    assert machine.start(inside(hold(16 * GIB, 1)), urgent=True).outcome == "finished"


def test_a_higher_priority_waits_briefly_behind_a_long_job_and_age_alone_parks_nobody():
    machine = Workstation()
    training = machine.training()
    equal, high = (machine.submit(hold(16 * GIB, 20), vram=16 * GIB, priority=each) for each in (0, 100))
    machine.run(9)
    assert high.started_at is None
    machine.run(60)
    assert (high.outcome, high.parks, training.parks, equal.started_at) == ("finished", 0, 1, None)
    assert machine.job(training).state == "running"


def test_a_process_that_wakes_takes_its_room_back():
    machine = Workstation()
    sleeper = machine.start(*LARGE, timed(work(2), at=30), IDLE, idle_after=5.0)
    training = machine.training()
    machine.run_until(33)
    assert sleeper.parks == 1 and sleeper.processes[0].delays[0] < 1
    assert machine.job(training).gives_way_to == (sleeper.id,)
    machine.run(10)
    assert machine.job(training).state == "running"


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({}, 1, 2), ({"idle_after": 30.0}, 30, 32), ({"idle_after": 300.0}, 300, 302)],
)
@pytest.mark.parametrize("is_kernel", [False, True])
def test_a_service_or_a_kernel_gives_way_after_a_second_unless_told_otherwise(
    is_kernel, options, least, most
):
    machine = Workstation(tick=1)
    machine.submit([KERNEL] * is_kernel + [*LARGE, IDLE], service=not is_kernel, **options)
    other = machine.submit([sleep(0.1), *LARGE], vram=MIB)
    machine.run(most)
    assert least <= other.ended_at - machine.made_at <= most and other.outcome == "finished"


def test_a_kernel_with_idle_after_never_stays():
    machine = Workstation()
    kernel = machine.start(KERNEL, *LARGE, IDLE, idle_after=None)
    machine.start(*LARGE, IDLE, service=True, vram=MIB)
    machine.run(60)
    assert not kernel.parks


def test_a_cell_that_needs_more_memory_does_not_wait_for_a_training():
    machine = Workstation()
    training = machine.training()
    kernel = machine.start(
        KERNEL, CONTEXT, take(4 * GIB), timed(take(10 * GIB), work(1), free(), at=20), IDLE
    )
    machine.run_until(30)
    assert kernel.processes[0].delays[0] < 1 and (kernel.parks, training.parks) == (0, 1)
    assert machine.job(training).state == "running" and not kernel.told


def test_a_kernel_gives_up_its_cache_rather_than_being_parked():
    machine = Workstation()
    kernel = machine.start(KERNEL, CONTEXT, take(2 * GIB), take(14 * GIB), drop(), IDLE)
    assert machine.start(*LARGE, work(1), vram=MIB).outcome == "finished" and not kernel.parks


def test_a_queued_job_gets_in_between_two_services_that_never_rest():
    machine = Workstation()
    for _ in range(2):
        machine.training(service=True)
    run = machine.submit(hold(16 * GIB, 10), vram=16 * GIB)
    assert machine.finish(within=120) == ["finished"] and run.parks


def test_jobs_that_do_not_fit_together_still_queue_beside_a_kernel_that_never_rests():
    machine = Workstation()
    machine.start(KERNEL, *LARGE, work(FOR_EVER))
    first, second = (machine.submit(hold(16 * GIB, 20), vram=16 * GIB) for _ in range(2))
    machine.run(200)
    assert second.outcome == "finished" and second.started_at >= first.ended_at


def test_nobody_gives_way_to_a_job_that_is_parked_itself():
    machine = Workstation()
    server = machine.start(*LARGE, IDLE, service=True)
    training = machine.training()
    assert machine.job(server).gives_way_to == (training.id,)
    urgent = machine.start(*LARGE, work(60), urgent=True)
    assert [machine.job(each).gives_way_to for each in (server, training)] == [(urgent.id,)] * 2
    machine.run(80)
    assert [machine.job(each).gives_way_to for each in (server, training)] == [(training.id,), ()]


@pytest.mark.parametrize(("max_wait", "last_words"), [(4.0, "gave up"), (None, "is queued")])
@pytest.mark.parametrize("is_idle", [True, False])
def test_a_queued_job_is_told_when_and_how_an_idle_one_gives_way(is_idle, max_wait, last_words):
    machine = Workstation()
    machine.start(*LARGE, IDLE if is_idle else work(FOR_EVER))
    queued = machine.submit(hold(16 * GIB, 1), vram=16 * GIB, max_wait=max_wait)
    machine.run(100)
    hint = (
        "after 300 s without GPU work (--idle-after), or at once to `elbowroom park 1` or a job with --urgent"
    )
    assert last_words in queued.told[-1] and (hint in queued.told[-1]) == is_idle
    assert len(queued.told) == 1 + bool(is_idle or max_wait)


@pytest.mark.parametrize("is_kernel", [True, False])
def test_a_kernel_that_was_parked_by_hand_is_told_so_when_it_calls(is_kernel):
    machine = Workstation()
    run = machine.start(*[KERNEL] * is_kernel, *LARGE, timed(work(1), at=30), IDLE)
    machine.ask(ParkAsked(run.id))
    machine.run_until(29)
    assert len(run.told) == 1
    machine.run(600)
    waiting = "job 1 (program1) is waiting: it is parked until `elbowroom unpark 1`."
    assert run.told[1:] == [waiting] * is_kernel


def test_a_new_governor_goes_on_with_the_turns():
    machine = Workstation()
    training = machine.training()
    server = machine.training(service=True)
    machine.restart_governor()
    assert machine.job(training).gives_way_to == (server.id,)
    assert min(machine.measure(60, training, server)[1:]) > 0.2


def two_servers(**options):
    machine = Workstation(**options)
    servers = [machine.start(*LARGE, *calls(at, 4, 3, work(0.1)), service=True) for at in (10, 12)]
    machine.run_until(22)
    return machine, servers


def test_those_that_take_turns_keep_their_host_copies_for_a_while():
    machine, (first, second) = two_servers()
    [process] = second.processes
    assert process.spare_copy == 9 * GIB and machine.job(second).ram_peak_bytes == 0
    assert [len(each.told) for each in (first, second)] == [1, 1]
    machine.cancel(first)
    machine.run(1)
    assert process.spare_copy == 0


def beside_a_parked_server(ram=512 * GIB, **options):
    machine = Workstation(ram=ram)
    server = machine.start(*LARGE, IDLE, service=True)
    machine.run(3)
    other = machine.start(*LARGE, work(FOR_EVER), **options)
    machine.run(5)
    assert machine.job(server).is_parked and not other.parks
    return machine, other.processes[0]


@pytest.mark.parametrize("options", [{"service": True}, {}])
def test_the_next_to_give_way_has_its_host_copy_ready_for_a_while(options):
    machine, process = beside_a_parked_server(**options)
    assert process.spare_copy == 9 * GIB
    machine.run(tuning.KEEP_COPY_SECONDS)
    assert process.spare_copy == 0 and machine.state.running[process.job].ram_peak_bytes == 0


@pytest.mark.parametrize("options", [{"urgent": True}, {"idle_after": None}, {"ram": 26 * GIB}])
def test_no_copy_is_made_for_one_that_would_stay_or_without_plenty_of_ram(options):
    assert beside_a_parked_server(**options)[1].spare_copy == 0


@pytest.mark.parametrize("ram", [20 * GIB, 24 * GIB])
def test_no_copy_is_kept_unless_host_ram_is_plentiful(ram):
    machine, servers = two_servers(ram=ram)
    assert [len(each.processes[0].delays) for each in servers] == [3, 3]
    machine.outside_ram = ram - 18 * GIB
    machine.run(1)
    assert not any(each.processes[0].spare_copy for each in servers)
