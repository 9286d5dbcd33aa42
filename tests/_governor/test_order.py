"""`--after` and `--priority`."""

from support.harness import AT_ONCE, held_until


def test_after_a_job_and_a_batch(machine):
    first = machine.detach(*AT_ONCE, "sh", "-c", held_until("one"))
    batch = machine.detach_batch([held_until("two"), "true"], *AT_ONCE)
    last = machine.run(*AT_ONCE, "--after", f"{first},{batch}", "touch", "ran")
    last.says("job 5 (touch) is queued: it starts when job 1 and batch 2 have succeeded")
    machine.touch("one")
    machine.job(5, "queued", "when batch 2 has succeeded")
    machine.kill_governor()
    machine.job(5, "queued", "when batch 2 has succeeded")
    assert not (machine.work / "ran").exists()
    machine.touch("two")
    last.succeeds()


def test_a_failure_cancels_the_whole_chain(machine):
    first = machine.detach("sh", "-c", held_until("go") + "; false")
    second = machine.detach_batch(["touch ran", "touch ran"], "--after", str(first))
    third = machine.run("--after", str(second), "touch", "too").says("is queued")
    machine.touch("go")
    assert third.end().status == 125 and "it was to follow batch 2, which was cancelled" in third.err
    assert machine.job(3, "cancelled")["reason"] == "it was to follow job 1, which failed"
    assert not (machine.work / "ran").exists()


def test_after_what_has_ended_already(machine):
    machine.run("true").succeeds()
    machine.run("false").end()
    machine.run("--after", "1", "true").succeeds()
    machine.run("--after", "2", "true").is_refused("it was to follow job 2, which failed")
    for flags in (("--after", "2", "--after", "1"), ("--after", "1", "--after", "2")):
        machine.job(machine.detach(*flags, "true"), "cancelled")


def test_bad_values(machine):
    machine.run("--after", "9", "true").is_refused("--after 9", "no job 9")
    machine.run("--after", "last", "true").is_refused("--after", "not a job's id")
    machine.run("--priority", "high", "true").is_refused("--priority", "whole number")


def test_a_higher_priority_goes_first_even_from_far_back(machine):
    holder = machine.holder(100, "--alone")
    lines = [*(f"echo {n} >> order" for n in range(40)), "[priority=2] echo line >> order"]
    machine.detach("--alone", "--priority", "-1", "sh", "-c", "echo low >> order")
    machine.detach_batch(lines, "--alone")
    machine.detach("--alone", "--priority", "1", "sh", "-c", "echo high >> order")
    holder.succeeds()
    assert machine.wait(2).status == 0
    assert (machine.work / "order").read_text().split() == ["line", "high", *map(str, range(40)), "low"]


def test_max_wait_counts_for_a_whole_batch_at_once_but_not_while_it_waits_for_another(machine):
    first = machine.detach("--num-gpus", "0", "sh", "-c", held_until("go"))
    patient = machine.detach(
        "--num-gpus", "0", "--ram", "1M", "--max-wait", "1s", "--after", str(first), "true"
    )
    machine.holder(100, "--alone")
    assert "200 failed" in machine.wait(machine.detach_batch(["sleep 1"] * 200, "--max-wait", "1s")).err
    machine.touch("go")
    assert machine.wait(patient).status == 0
