"""`batch --ray` and `elbowroom.ray` on one cluster: a head with an 8 GiB GPU, and a node with 4 GiB."""

import ipaddress
import json
import re
import signal
import sys

import psutil
import pytest
from support.harness import ACTOR, GIB, acting, is_alive, until

from _ray.nodes import PROGRAMS

pytestmark = pytest.mark.timeout(600)

AUTO = ("--ray", "auto")


def held(name, mebibytes=3000):
    """Takes that much, notes its node in `name.on`, and ends when `name` is there."""
    actor = acting(f"need:{mebibytes}", f"touch:{name}.has", f"await:{name}")
    return f"echo $NODE >> {name}.on; echo $$ > {name}.pid; {actor}"


def nodes_of(desk, name):
    path = desk.work / f"{name}.on"
    return path.read_text().split() if path.exists() else []


def holding(desk, node, names):
    return [n for n in names if (desk.work / f"{n}.has").exists() and nodes_of(desk, n)[-1:] == [node]]


def test_an_undeclared_batch_finishes_on_both_nodes_and_each_job_goes_where_there_is_room(cluster, desk):
    names = [f"job{number}" for number in range(10)]
    batch = desk.batch(map(held, names), "--ray", cluster.address)
    (slow,) = until(lambda: holding(desk, "small", names), batch.__repr__)
    until(lambda: holding(desk, "large", names), batch.__repr__)
    number = 2 + names.index(slow)
    desk.job(number, "running", because="on small")
    until(lambda: "took 3000" in desk.log(number))  # while it runs

    quick = [name for name in names if name != slow]
    desk.touch(*quick)
    until(lambda: all(nodes_of(desk, name) for name in names), batch.__repr__)
    # Until its size shows, a job keeps a quarter of its GPU. So up to three may have begun beside it.
    assert sum(nodes_of(desk, name) == ["large"] for name in quick) >= 6
    desk.touch(slow)
    assert "10 finished" in batch.succeeds().err
    assert "starts on simulated GPU 0 of small" in batch.err
    assert all(job["state"] == "finished" and job["peak_bytes"] > 2.9 * GIB for job in desk.status()["jobs"])


def test_every_listener_is_on_loopback(cluster):
    listeners = []
    for node in cluster.nodes.values():
        for process in node.processes():
            try:
                listeners += [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"]
            except psutil.NoSuchProcess:
                continue
    assert listeners and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listeners)


def test_failures_logs_variables_and_resume_are_as_on_one_machine(desk):
    lines = [
        'echo "$GREETING from $PWD"; echo once >> runs; head -c 3000000 /dev/zero',
        "[ -e mended ] || (echo 'RuntimeError: CUDA error: device-side assert triggered'; exit 3)",
        "wait",
        "test -e runs",
        "[vram=20G] true",
    ]
    first = desk.batch(lines, *AUTO, env={"GREETING": "hello"}).end()
    assert first.status == 1 and "2 finished, 2 failed" in first.err and "device-side assert" in first.err, (
        first
    )
    assert re.search(r"jobs.txt:5: no node can run it: .*at most 8\.0 GiB", first.err)
    assert desk.log(2) == f"hello from {desk.work}\n" + "\0" * 3_000_000
    assert desk.job(3)["exit_code"] == 3
    assert "device-side assert" in desk.elbowroom("logs", "3").succeeds().out
    assert json.loads(desk.elbowroom("explain", "--job", "3", "--json").end().out)["cause"] == "device-assert"

    desk.touch("mended")
    for outcome in ("2 finished, 1 skipped", "0 finished, 3 skipped"):
        assert outcome in desk.batch(lines[:-1], *AUTO, "--resume", env={"GREETING": "hello"}).succeeds().err
    assert (desk.work / "runs").read_text() == "once\n"


def test_a_grid_is_retried_and_halted_as_on_one_machine(desk):
    line = "echo >> runs{x}; [ {x} = 1 ] && [ $(wc -l < runs1) = 2 ]"
    flags = ("--retries", "1", "--halt-after", "1", "--jobs", "1")
    batch = desk.elbowroom("batch", *AUTO, *flags, "--grid", "x=1..4", "--", line).end()
    assert batch.status == 1 and "1 finished, 1 failed, 2 cancelled" in batch.err, batch
    rows = json.loads(desk.elbowroom("status", "1", "--json").succeeds().out)["jobs"]
    assert [(row["grid"]["x"], row["attempts"]) for row in rows] == [("1", 2), ("2", 2), ("3", 0), ("4", 0)]
    assert "--halt-after" in rows[3]["reason"] and rows[0]["blocked_seconds"] is None
    assert sorted(path.name for path in desk.work.glob("runs*")) == ["runs1", "runs2"]


def test_no_park_reaches_the_job_on_its_node(desk):
    echo = 'echo "[$_ELBOWROOM_NO_PARK]"'
    desk.batch([f"[no-park] {echo} with", f"{echo} without"], *AUTO).succeeds()
    assert (desk.log(2), desk.log(3)) == ("[1] with\n", "[] without\n")


def test_no_line_runs_without_the_cd_above_it(desk):
    lines = ["cd /", "touch ran"]
    desk.batch(lines, *AUTO).is_refused("jobs.txt:2: a script runs on one machine")
    assert "0 finished, 1 refused" in desk.elbowroom("batch", *AUTO, "-").tell(*lines).end().err
    assert desk.states() == []


def test_duplicates_and_a_full_queue_are_refused_as_on_one_machine(desk):
    desk.environ |= desk.customised("few", "from elbowroom._protocol import wire; wire.MOST_JOBS = 5")
    first = desk.batch([held("one", 100)], *AUTO)
    desk.job(2, "running")
    desk.batch([held("one", 100)], *AUTO).is_refused("job 2 (", "already running", "--allow-duplicate")
    assert desk.batch(["touch ran"] * 4, *AUTO).end().err.count("takes at most 5 jobs") == 1
    desk.touch("one")
    first.succeeds()
    assert not (desk.work / "ran").exists()


def test_what_one_node_learns_keeps_a_large_job_off_the_small_gpu(desk, block):
    batch = desk.elbowroom("batch", *AUTO, "-")
    known, unknown = (f"echo $NODE >> {name}.on; {acting('need:6000', f'say:{name}')}" for name in "ku")
    with block("small"):
        batch.tell(known).says("job 2 finished")
    with block("large"):
        batch.tell(known)
        desk.job(3, "queued", because="on small, its GPUs are too small")
        # Under another name, it is of no family that anybody knows.
        (desk.work / "other.py").symlink_to(ACTOR[-1])
        batch.tell("[restartable] " + unknown.replace(ACTOR[-1], "other.py"))
        batch.says("job 4 (other.py) needs a larger GPU than small has")
    batch.succeeds()
    assert (nodes_of(desk, "k"), nodes_of(desk, "u")) == (["large", "large"], ["small", "large"])


def test_gpus_are_taken_through_ray_and_given_back_even_by_a_batch_that_is_killed(desk):
    rival = desk.spawn(sys.executable, PROGRAMS / "rival.py").tell("take").prints("has ")
    names = ["one", "two", "three"]
    batch = desk.batch([held(name, 100) for name in names], *AUTO, "--vram", "100M")
    desk.has(*(f"{name}.has" for name in names))
    assert {f"has {nodes_of(desk, name)[0]}\n" for name in names}.isdisjoint([rival.out])

    rival.tell("try").prints("none is free")
    pids = [int((desk.work / f"{name}.pid").read_text()) for name in names]
    batch.process.kill()
    until(lambda: not any(map(is_alive, pids)))
    desk.job(2, "lost")
    rival.tell("take").succeeds()
    assert sorted(re.findall(r"has (\w+)", rival.out)) == ["large", "small"]


def test_cancel_and_interrupt_end_the_jobs_on_their_nodes(desk):
    lines = [f"echo $$ > {name}.new; mv {name}.new {name}; exec sleep 600" for name in "abc"]
    batch = desk.batch(lines, *AUTO, "--jobs", "2", "--vram", "1M")
    desk.has("a", "b")
    assert desk.job(4)["state"] == "queued"
    desk.elbowroom("cancel", "2").succeeds()
    desk.job(2, "cancelled", because="elbowroom cancel")
    desk.has("c")
    batch.process.send_signal(signal.SIGINT)
    assert batch.end().status == 130 and "3 cancelled" in batch.err, batch
    assert not any(is_alive(int((desk.work / name).read_text())) for name in "abc")


def jobs_named(cluster, name):
    return [job for node in cluster.nodes.values() for job in node.peek()["jobs"] if job["command"] == name]


def test_ray_tasks_share_gpus_and_wait_instead_of_failing(cluster, desk):
    desk.spawn(sys.executable, PROGRAMS / "tasks.py").succeeds()
    seen = json.loads((desk.work / "seen.json").read_text())
    assert list(seen["grown"]) == list("abcd") and sorted(seen["grown"].values()) == 2 * ["large"] + 2 * [
        "small"
    ]
    assert (seen["counted"], seen["error"]) == ([0, 1], "no room for 1048576 MiB")
    jobs = jobs_named(cluster, "grow")
    assert len(jobs) == 4 and all(job["state"] == "finished" and job["peak_bytes"] > 2 * GIB for job in jobs)


def test_tune_trials_are_governed(cluster, desk):
    desk.spawn(sys.executable, PROGRAMS / "trials.py").succeeds()
    assert json.loads((desk.work / "seen.json").read_text()) == [0.5, 1]
    jobs = jobs_named(cluster, "train")
    assert len(jobs) == 2 and all(job["state"] == "finished" and job["peak_bytes"] > 2 * GIB for job in jobs)


def test_the_executor_uses_both_gpus_and_outlives_a_worker(desk):
    desk.spawn(sys.executable, PROGRAMS / "futures.py").succeeds()
    assert json.loads((desk.work / "seen.json").read_text()) == {
        "nodes": ["large", "small"],
        "squares": [number**2 for number in range(30)],
        "large": ["large"] * 4,
        "fallback": "on the CPU",
        "errors": ["MemoryError", "ZeroDivisionError", "TypeError", "BrokenExecutor"],
        "crash": "survived",
    }


def test_killing_a_node_loses_no_restartable_job_and_a_new_node_is_put_to_work(cluster, desk, block):
    block("large")
    names = ["tough", "frail"]
    lines = ["[restartable] " + held("tough", 100), held("frail", 100)]
    batch = desk.batch(lines, *AUTO, "--vram", "100M")
    until(lambda: holding(desk, "small", names) == names, batch.__repr__)
    cluster.kill("small")
    desk.job(3, "lost", because="not --restartable")
    cluster.add("fresh", "4G")
    desk.touch(*names)
    assert batch.end().status == 1 and "1 finished, 1 lost" in batch.err, batch
    assert (nodes_of(desk, "tough"), nodes_of(desk, "frail")) == (["small", "fresh"], ["small"])
