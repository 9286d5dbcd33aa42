"""--retries and --halt-after."""

import json
import signal
import subprocess

import pytest
from support.harness import AT_ONCE, held_until, until


def failing(times, name="runs"):
    """A line that fails that often, and then succeeds."""
    return f"echo >> {name}; [ $(wc -l < {name}) -gt {times} ]"


def runs(machine, name="runs"):
    return (machine.work / name).read_text().count("\n")


def record(machine, number):
    return json.loads(machine.elbowroom("status", str(number), "--json").succeeds().out)["jobs"][0]


@pytest.mark.parametrize("detach", [(), ("--detach",)], ids=["attached", "detached"])
def test_a_batch_retries_each_line_up_to_its_own_count(machine, detach):
    lines = [failing(2, "a"), f"[retries=1] {failing(9, 'b')}", "wait", "wc -l < a"]
    batch = machine.batch(lines, "--retries", "5", *AT_ONCE, *detach).end()
    assert machine.wait(1).status == 1
    found = [(each["state"], each["attempts"]) for each in (record(machine, n) for n in (2, 3, 4))]
    assert found == [("finished", 3), ("failed", 2), ("finished", 1)]
    assert (runs(machine, "a"), runs(machine, "b"), machine.log(4)) == (3, 2, "3\n")
    assert "failed (exit status 1), and is queued for retry 2 of 5" in (
        batch.err + machine.log(2) * len(detach)
    )

    machine.batch(lines, "--resume", *AT_ONCE).end()
    assert (runs(machine, "a"), runs(machine, "b")) == (3, 4)


def test_each_attempt_reads_the_whole_of_a_file_and_none_of_a_pipe(machine):
    (machine.work / "data").write_text("one\ntwo\n")
    with (machine.work / "data").open() as data:
        job = machine.run("--retries", "1", "bash", "-c", f"cat; {failing(1)}", stdin=data).succeeds()
    assert job.out == "one\ntwo\n" * 2

    script = "cat; one=$?; cat $1; echo $one $?; exit 7"
    job = machine.shell(f"echo a | elbowroom run --retries 1 -- bash -c '{script}' _ <(echo b)").end()
    assert (job.status, job.out) == (7, "a\nb\n0 0\n1 1\n")
    assert "cannot read its piped input a second time" in job.err


def test_a_job_that_was_asked_to_end_is_not_retried(machine):
    line = f"echo >> runs; trap 'exit 1' TERM; {held_until('go')}"
    job = machine.run("--retries", "3", "bash", "-c", line, stdin=subprocess.DEVNULL)
    machine.has("go.began")
    job.process.send_signal(signal.SIGTERM)
    assert (job.end().status, runs(machine)) == (1, 1)


def test_only_the_last_attempt_is_diagnosed(machine):
    first, last = "torch.OutOfMemoryError: CUDA out of memory.", "OSError: [Errno 28] No space left on device"
    machine.batch([f"[retries=1] if {failing(1)}; then echo '{last}'; else echo '{first}'; fi; false"]).end()
    text = machine.elbowroom("explain", "2").succeeds().out
    number = machine.log(2).splitlines().index(last) + 1
    assert f"log line {number}: {last}" in text and "CUDA" not in text


def test_a_retry_that_is_queued_keeps_its_gpu_under_a_new_governor(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x8G"
    line = f"echo $CUDA_VISIBLE_DEVICES; {held_until('go')}; {failing(1)}"
    number = machine.detach("--retries", "1", "--vram", "5G", "bash", "-c", line)
    machine.has("go.began")
    [gpu] = machine.job(number)["devices"]
    holder = machine.holder(6000, "--devices", str(gpu))
    machine.touch("go")
    machine.job(number, "queued", f"GPU {gpu} has room")
    machine.kill_governor()
    machine.job(number, "queued", f"GPU {gpu} has room")
    holder.succeeds()
    machine.wait(number).succeeds()
    assert (record(machine, number)["attempts"], machine.job(number)["devices"]) == (2, [gpu])


@pytest.mark.parametrize("detach", [(), ("--detach",)], ids=["attached", "detached"])
def test_a_halted_batch_starts_no_more_and_lets_the_running_end(machine, detach):
    lines = [
        held_until("go"),
        "false one",
        f"[retries=1] {failing(1)}",
        "false two",
        "touch late",
        "wait",
        "touch below",
    ]
    batch = machine.batch(lines, "--halt-after", "2", "--jobs", "2", *AT_ONCE, *detach)
    machine.job(6, "cancelled", "2 jobs of its batch had failed (--halt-after)")
    machine.touch("go")
    batch.end()
    assert "failed: 2 finished, 2 failed, " in machine.wait(1).err
    assert not {"late", "below"} & {path.name for path in machine.work.iterdir()}

    machine.batch(lines, "--resume", *AT_ONCE).end()
    machine.has("late", "below")
    assert runs(machine) == 2


def test_a_halted_batch_stops_reading_its_pipe(machine):
    batch = machine.elbowroom("batch", "--jobs", "1", "--halt-after", "2", "-")
    batch.tell(*["echo >> runs; false"] * 50)
    until(lambda: batch.status is not None, batch.__repr__)  # with its stdin still open
    assert (batch.status, runs(machine)) == (1, 2)
    assert "starts no more jobs (--halt-after)" in batch.err
