"""Crashes that people have reported in other projects, each cut to a scenario."""

from support.harness import ACTOR, acting, until


def test_two_jobs_that_hold_42_percent_and_keep_taking_15_more(machine):
    """ultralytics/ultralytics#9189"""
    machine.environ["ELBOWROOM_SIMULATE"] = "10000M"
    spikes = ["need:1500", "sleep:0.01", "free"] * 20
    first = machine.actor("need:4200", "-", flags=()).prints("took 4200")
    second = machine.actor("need:4200", "-", flags=["--allow-duplicate", "--vram", "4200M"]).prints(
        "took 4200"
    )
    first.tell("need:1500").prints("took 1500")
    second.tell(*spikes).says("is waiting for")
    first.tell("free", *spikes)
    assert [job.succeeds().out.count("took 1500") for job in (first, second)] == [21, 20]


def test_an_idle_process_with_a_full_cache_lets_another_run(machine):
    """JuliaGPU/CUDA.jl#692"""
    idle = machine.actor("cache:8000", "-").prints("took")
    assert "took 2000" in machine.actor("need:2000", flags=()).succeeds().out
    until(lambda: "emptied its cache" in idle.out)
    idle.tell("need:8000").succeeds()


def test_a_library_gets_memory_that_its_own_process_has_cached(machine):
    """JuliaGPU/CUDA.jl#340"""
    job = machine.actor("cache:8000", "need:2000").succeeds()
    assert job.out == "opened\ntook 8000\nemptied its cache\ntook 2000\n"


def test_three_copies_of_a_framework_that_reserves_most_of_the_gpu(machine):
    """thtrieu/darkflow#636"""
    alone = machine.foreigner("reserve:90", "-").prints("took")
    assert machine.foreigner("reserve:90").end().status == 1
    alone.succeeds()
    copies = [machine.actor("reserve:90", "need:500", "-", flags=["--allow-duplicate"]) for _ in range(3)]
    for copy in copies:
        copy.prints("took 500")
    assert machine.states() == ["running"] * 3
    assert [copy.end().status for copy in copies] == [0, 0, 0]


def test_tiny_processes_wait_when_contexts_no_longer_fit(machine):
    """exalearn/EXARL#28"""
    machine.environ["ELBOWROOM_SIMULATE"] = "56M"
    ranks = f"for n in 1 2 3 4 5 6; do {acting('open', 'await:go')} & done; wait"
    job = machine.run("bash", "-c", ranks).says("is waiting for")
    until(lambda: job.out.count("opened") == 3)
    assert machine.states() == ["blocked"]
    machine.touch("go")
    assert job.succeeds().out == "opened\n" * 6


def test_a_job_that_is_slow_to_allocate_is_not_booked_over(machine):
    """justanhduc/task-spooler#59"""
    command = ("--allow-duplicate", "--", *ACTOR, "say:began", "-")
    machine.run(*command).tell("need:5000").succeeds()
    slow = machine.run(*command).prints("began")
    later = machine.run(*command).tell("need:5000").says("reserved for processes that may still grow")
    slow.tell("sleep:1", "need:5000").prints("took 5000")
    assert machine.states() == ["finished", "running", "queued"]
    assert "waiting" not in slow.succeeds().err + later.succeeds().err


def test_slow_jobs_of_unknown_size_all_finish(machine):
    """The same report, with nothing learned: together they would deadlock half way."""
    line = acting("sleep:0.5", "need:3000", "sleep:0.3", "need:3000")
    assert "3 finished" in machine.batch([line] * 3).succeeds().err
