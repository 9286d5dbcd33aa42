"""Single observations, for the moments that the fake machine steps over."""

import copy
from dataclasses import replace

import pytest

from elbowroom._base.sizes import GIB
from elbowroom._core.queue import placement
from elbowroom._core.state import State
from elbowroom._core.step import step
from elbowroom._model.actions import Answer, Enqueued, Learn, Notify, Reclaim, Start
from elbowroom._model.events import (
    Adopted,
    CapacityOffered,
    Ended,
    GpusLent,
    Observed,
    RefillAsked,
    Submitted,
)
from elbowroom._model.readings import (
    GpuReading,
    GpuUsage,
    HostReading,
    NvmlProcess,
    ParkBlocker,
    ProcessReading,
    Request,
    RequestKind,
)
from elbowroom._model.spec import Footprint, Spec

SPEC = Spec("train", "train", exact_key="exact", family_key="family", allowed=("GPU-0",))
TIED = {"blockers": ParkBlocker.DIRECT_ACCESS}


def running(count, spec=SPEC):
    state = State()
    for number in range(1, count + 1):
        step(state, Adopted(0, number, spec, ("GPU-0",)))
    return state


def submit(state, number, spec):
    return step(state, Submitted(0, number, spec)) + step(state, RefillAsked())


def process(job, gib, *requests, **facts):
    usage = GpuUsage(gib * GIB, gib * GIB, movable_bytes=gib * GIB)
    return ProcessReading(job, job, job, {"GPU-0": usage}, requests, **facts)


def failed(gib, now, question=1):
    return Request(0, question, RequestKind.FAILED, "GPU-0", gib * GIB, since=0.0, alive_at=now)


def observed(now, *processes, listed=None):
    """A GPU of 16 GiB. By default NVML agrees with the processes' own counts."""
    if listed is None:
        listed = [NvmlProcess(each.pid, each.holdings["GPU-0"].bytes, job=each.job) for each in processes]
    used = sum(entry.bytes for entry in listed)
    gpu = GpuReading("GPU-0", 0, "Fake", 16 * GIB, used, 16 * GIB - used, listed=tuple(listed))
    return Observed(now, (gpu,), processes, HostReading(64 * GIB, 64 * GIB, 8, 0))


def verdicts(actions):
    return {action.process: action.go for action in actions if isinstance(action, Answer)}


def test_a_job_from_submission_to_its_end():
    state = State()
    assert submit(state, 1, SPEC) == [Enqueued(1)]
    assert step(state, observed(0)) == [Start(1, ("GPU-0",))]
    for question, kind in enumerate((RequestKind.ASK, RequestKind.REPORT), 1):
        request = replace(failed(0, 1, question), kind=kind)
        assert step(state, observed(1, process(1, 0, request))) == [Answer(1, 0, question, go=True)]
    assert step(state, observed(2, process(1, 3, alive=False), listed=[])) == []
    footprint = Footprint(3 * GIB, GIB, True, usual_bytes=3 * GIB, lead_seconds=1, gpu_seconds=1)
    assert step(state, Ended(0, 1, "finished", GIB)) == [
        Learn("exact", footprint),
        Learn("family", footprint),
    ]
    assert not state.running and not state.processes


def test_a_job_cancelled_in_the_queue_never_starts():
    state = State()
    submit(state, 1, SPEC)
    assert step(state, Ended(0, 1, "cancelled")) == []
    assert step(state, observed(0)) == []


def test_a_job_that_ended_unwatched_teaches_nothing():
    assert step(running(1), Ended(0, 1, "finished", watched=False)) == []


def test_an_adopted_jobs_declared_size_stays_booked():
    state = running(1, replace(SPEC, vram_bytes=10 * GIB))
    submit(state, 2, replace(SPEC, vram_bytes=10 * GIB))
    assert [type(action) for action in step(state, observed(5000))] == [Notify]


def test_a_process_without_the_shim_is_its_jobs_and_is_waited_for():
    state = running(2)
    listed = [NvmlProcess(77, 10 * GIB, job=1)]
    assert verdicts(step(state, observed(0, process(2, 0, failed(8, 0)), listed=listed))) == {}
    assert state.running[1].held == {"GPU-0": 10 * GIB}
    assert not state.gpus["GPU-0"].foreign


def test_a_dead_processs_memory_is_waited_for_until_the_driver_frees_it():
    state = running(2)
    lingering = [NvmlProcess(1, 10 * GIB)]
    seen = observed(0, process(1, 10, alive=False), process(2, 0, failed(8, 0)), listed=lingering)
    assert verdicts(step(state, seen)) == {}
    step(state, Ended(0, 1, "finished"))
    assert verdicts(step(state, observed(0.1, process(2, 0, failed(8, 0.1)), listed=lingering))) == {}
    assert verdicts(step(state, observed(0.2, process(2, 0, failed(8, 0.2))))) == {2: True}


def test_a_neighbour_caught_in_the_middle_of_an_allocation_does_not_make_a_request_hopeless():
    state = running(2)
    step(state, observed(0, process(1, 1), process(2, 0)))
    neighbour, waiter = process(1, 1, steady=False), process(2, 0, failed(8, 1))
    assert verdicts(step(state, observed(1, neighbour, waiter, listed=[NvmlProcess(1, 11 * GIB)]))) == {}


@pytest.mark.parametrize(("gib", "verdict"), [(8, {1: True}), (13, {1: False})])
def test_a_waiter_that_frees_during_an_observation_is_judged_at_the_next(gib, verdict):
    state = running(1)
    step(state, observed(0, process(1, 12)))
    early = observed(1, process(1, 4, failed(8, 1), steady=False), listed=[NvmlProcess(1, 12 * GIB)])
    assert verdicts(step(state, early)) == {}
    assert verdicts(step(state, observed(1.1, process(1, 4, failed(gib, 1.1))))) == verdict


@pytest.mark.parametrize("is_sized", [True, False])
@pytest.mark.parametrize(("gib", "starts"), [(4, True), (5, False)])
@pytest.mark.parametrize("nvml_gib", [1, 4, 10])
def test_memory_that_is_taken_during_an_observation_is_not_free_as_well(nvml_gib, gib, starts, is_sized):
    def seen(now, holder, gib):
        listed = [NvmlProcess(1, gib * GIB, job=1), NvmlProcess(9, 2 * GIB, display=True)]
        whole = observed(now, holder, listed=listed)
        listed[0] = replace(listed[0], bytes=gib * GIB if is_sized else None)
        return replace(whole, gpus=(replace(whole.gpus[0], listed=tuple(listed)),))

    state = running(1, replace(SPEC, vram_bytes=10 * GIB))
    step(state, seen(0, process(1, 1), 1))
    submit(state, 2, replace(SPEC, vram_bytes=gib * GIB))
    assert (Start(2, ("GPU-0",)) in step(state, seen(1, process(1, 10, steady=False), nvml_gib))) == starts


def test_a_neighbour_caught_in_the_middle_of_an_allocation_gets_no_job_refused():
    state = running(1, replace(SPEC, service=True, no_park=True))
    step(state, Adopted(0, 2, SPEC, ("GPU-0",)))
    step(state, observed(0, process(1, 4), process(2, 1)))
    submit(state, 3, replace(SPEC, vram_bytes=10 * GIB))
    listed = [NvmlProcess(1, 4 * GIB), NvmlProcess(2, 9 * GIB)]
    step(state, observed(1, process(1, 4), process(2, 1, steady=False), listed=listed))
    assert 3 in state.queue


def test_a_neighbour_that_is_slow_to_empty_its_cache_does_not_delay_what_another_released():
    state = running(3)
    seen = observed(0, process(1, 2, worked=True), process(2, 10), process(3, 0, failed(8, 0)))
    assert Reclaim(1) in step(state, seen)
    seen = observed(0.01, process(1, 2, reclaiming=True), process(3, 0, failed(8, 0.01)))
    assert verdicts(step(state, seen)) == {3: True}


def test_what_a_busy_neighbour_is_just_giving_up_is_kept_for_it():
    state = running(2)
    step(state, observed(0, process(1, 10, worked=True), process(2, 0, failed(8, 0))))
    seen = observed(0.01, process(1, 2, reclaiming=True), process(2, 0, failed(8, 0.01)))
    assert verdicts(step(state, seen)) == {}


def test_a_stopped_waiter_is_passed_over():
    seen = observed(5, process(1, 1, failed(9, now=0)), process(2, 1, failed(9, now=5)))
    assert verdicts(step(running(2), seen)) == {2: True}


def test_a_call_that_keeps_failing_with_room_to_spare_fails_with_a_word():
    state = running(2)
    rounds = [step(state, observed(0, process(1, 1), process(2, 0, failed(2, 0, n)))) for n in range(1, 5)]
    assert [verdicts(actions)[2] for actions in rounds] == [True, True, True, False]
    assert "refused 2.0 GiB on GPU 0 with 15.0 GiB free" in str(rounds[-1][1].reason)


def test_a_call_that_keeps_losing_a_race_with_a_foreign_process_goes_on_waiting():
    state = running(1)
    for question in range(1, 10):
        waiter = process(1, 0, failed(8, 0, question))
        assert verdicts(step(state, observed(0, waiter, listed=[NvmlProcess(77, 10 * GIB)]))) == {}
        assert verdicts(step(state, observed(0, waiter, listed=[NvmlProcess(77, GIB)]))) == {1: True}


def test_a_deadlock_is_called_later_while_another_thread_is_at_work():
    state = running(2)

    def at(now):
        older, younger = (
            process(1, 6, failed(6, now), worked=True, **TIED),
            process(2, 6, failed(6, now), **TIED),
        )
        return verdicts(step(state, observed(now, older, younger)))

    assert [at(0), at(10), at(20), at(40)] == [{}, {}, {}, {2: False}]


def test_a_process_linked_to_a_waiter_cannot_make_room():
    state = running(2)

    def at(now):
        peer = replace(process(3, 5, linked=True, **TIED), job=1)
        waiters = (
            process(1, 5, failed(4, now), linked=True, **TIED),
            process(2, 5, failed(4, now), **TIED),
        )
        return verdicts(step(state, observed(now, peer, *waiters)))

    assert [at(0), at(5)] == [{}, {2: False}]


def test_the_usual_size_is_weighted_by_time_whatever_comes_between_observations():
    state = running(1)
    for now, gib in [(0, 2), *((100 + tenth / 10, 8) for tenth in range(20))]:
        submit(state, 2, SPEC)
        step(state, Ended(now, 2, "cancelled"))
        step(state, observed(now, process(1, gib)))
    learned, _ = step(state, Ended(102, 1, "finished"))
    assert (learned.footprint.usual_bytes, learned.footprint.vram_bytes) == (2 * GIB, 8 * GIB)


def test_the_capacity_cannot_change_under_a_job():
    state = running(1)
    step(state, CapacityOffered(8 * GIB))
    assert state.capacity_bytes is None
    step(state, Ended(0, 1, "finished"))
    step(state, CapacityOffered(8 * GIB))
    assert state.capacity_bytes == 8 * GIB


def test_a_queued_job_may_use_a_gpu_that_is_lent_later_if_that_is_large_enough():
    state = State()
    step(state, observed(0))
    for number, gib in (1, 8), (2, 20):
        submit(state, number, replace(SPEC, vram_bytes=gib * GIB, allowed=("GPU-9",)))
        step(state, GpusLent(number, ["GPU-0"]))
    assert [job.spec.allowed for job in state.queue.values()] == [("GPU-9", "GPU-0"), ("GPU-9",)]


def test_asking_where_a_job_would_go_uses_its_history_and_changes_nothing():
    state = running(1)
    step(state, observed(0, process(1, 10)))
    before = repr(state), copy.deepcopy(vars(state.pending))
    history = {"exact": (Footprint(9 * GIB, 0, True),), "family": ()}
    obstacle, most_bytes = placement.preview(state, SPEC, history)
    assert (obstacle.kind, obstacle.lacks, most_bytes) == ("memory", {"GPU-0": 3 * GIB}, 9 * GIB)
    assert (repr(state), vars(state.pending)) == before
