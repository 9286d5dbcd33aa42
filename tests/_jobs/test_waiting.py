"""What happens when an allocation fails."""

import os
import re
import signal

from support.harness import AT_ONCE, CONTEXT_BYTES, MIB, acting, until


def test_a_job_waits_says_why_and_finishes(machine):
    holder = machine.holder(6000, "--label", "eval")
    job = machine.actor("need:4096").says("when there is room.\n")
    assert re.search(
        r"^elbowroom: job 2 \(actor.py\) is waiting for 4.0 GiB on GPU 0 at actor.py:\d+\.\n"
        r"  job 1 \(eval\) holds 5.9 GiB\. It goes on by itself when there is room\.$",
        job.err,
        re.MULTILINE,
    )
    assert (machine.states(), job.out) == (["running", "blocked"], "opened\n")
    holder.tell("free")
    assert job.succeeds().out == "opened\ntook 4096\n"
    assert machine.job(2, "finished")["peak_bytes"] == 4096 * MIB + CONTEXT_BYTES


def test_a_killed_neighbours_memory_reaches_the_waiter(machine):
    holder = machine.holder(6000)
    job = machine.actor("need:4000").says("is waiting for")
    os.killpg(holder.pid, signal.SIGKILL)
    assert "took 4000" in job.succeeds().out


def test_what_would_fail_alone_fails_without_waiting(machine):
    machine.holder(1000)
    job = machine.actor("take:9000", "need:5000", "take:5000", "take:1000").succeeds()
    assert job.out == "opened\nrefused 9000\ntook 5000\nrefused 5000\ntook 1000\n"
    assert "waiting" not in job.err


def test_the_oldest_waiter_goes_first_and_nothing_new_starts_meanwhile(machine):
    holder = machine.holder(6000)
    older, younger = (machine.actor("open", "-").prints("opened") for _ in range(2))
    for job in (younger, older):
        job.tell("need:5000").says("is waiting for")
    newcomer = machine.run(*AT_ONCE, "true").says("a running job is waiting for memory on GPU 0")
    holder.succeeds()
    older.prints("took")
    machine.job(3, "blocked", "job 2")
    assert machine.states() == ["finished", "running", "blocked", "queued"]
    assert [job.end().status for job in (older, younger, newcomer)] == [0, 0, 0]


def test_processes_of_one_job_wait_for_each_other(machine):
    first, second = acting("need:6000", "touch:held", "await:go"), acting("await:held", "need:6000")
    job = machine.run("bash", "-c", f"{first} & {second} && wait $!").says("in the same job")
    machine.touch("go")
    assert job.succeeds().out.count("took 6000") == 2


def test_max_wait_in_the_queue(machine):
    machine.holder(100, "--alone")
    for limit in ("0s", "0.3s"):
        job = machine.run("--max-wait", limit, "touch", "ran").end()
        assert job.status == 125
        assert "gave up after --max-wait: job 1 (actor.py) has GPU 0 to itself" in job.err
    assert machine.states() == ["running", "failed", "failed"]
    assert not (machine.work / "ran").exists()


def test_max_wait_fails_a_blocked_call(machine):
    machine.holder(6000)
    job = machine.actor("need:4000", flags=(*AT_ONCE, "--max-wait", "0.3s")).end()
    assert (job.status, job.out) == (1, "opened\nrefused 4000\n")
    assert "after --max-wait" in job.err and "job 1 (actor.py) holds 5.9 GiB" in job.err
    machine.job(2, "failed", "--max-wait")


def test_a_stopped_job_is_named_and_takes_no_place_from_the_queue(machine):
    holder = machine.holder(6000)
    queued = machine.run("--vram", "4G", "true").says("is queued")
    for job in (holder, queued):
        os.killpg(job.pid, signal.SIGSTOP)
    machine.job(1, "running", "is stopped")
    machine.job(2, "queued", "its command is stopped")
    waiter = machine.actor("need:7000").says("job 1 (actor.py), which is stopped, holds")
    os.killpg(holder.pid, signal.SIGKILL)
    waiter.succeeds()
    machine.run("--vram", "7G", "echo").succeeds()
    os.killpg(queued.pid, signal.SIGCONT)
    queued.succeeds()


def test_a_new_governor_does_not_start_a_job_whose_command_is_stopped(machine):
    holder = machine.holder(6000)
    queued = machine.run("--vram", "4G", "true").says("is queued")
    os.killpg(queued.pid, signal.SIGSTOP)
    machine.job(2, "queued", "its command is stopped")
    machine.kill_governor()
    holder.succeeds()
    machine.run("--vram", "7G", "--alone", "echo").succeeds()
    machine.job(2, "queued", "its command is stopped")
    os.killpg(queued.pid, signal.SIGCONT)
    queued.succeeds()


def test_a_queued_job_makes_an_idle_neighbour_give_up_its_cache(machine):
    idle = machine.actor("cache:7000", "-").prints("took")
    machine.actor("need:4000", flags=("--vram", "4G")).succeeds()
    until(lambda: "emptied its cache" in idle.out)
    assert idle.status is None
