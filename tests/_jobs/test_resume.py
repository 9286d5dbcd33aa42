"""What `--resume` and `rerun` run again."""

import hashlib
from pathlib import Path

import pytest
from support.harness import held_until, until

from elbowroom._config.script import lines_of
from elbowroom._jobs.batch.line_inputs import inputs_of

PARTS = ["echo 1 >> part1", "test -e mended && echo 2 >> part2", "wait", "cat part* > total"]


def words(machine, name):
    return (machine.work / name).read_text().split()


def run_batch(machine, lines, *flags, **options):
    batch = machine.batch(lines, *flags, **options).end()
    if batch.out:
        machine.wait(batch.out.strip())


def rerun(machine, number):
    """Returns the command, once what it queued has ended."""
    command = machine.elbowroom("rerun", str(number)).succeeds()
    machine.wait(command.out.strip())
    return command


@pytest.mark.parametrize("flags", [(), ("--detach",)])
def test_resume_redoes_what_lies_below_a_wait(machine, flags):
    run_batch(machine, PARTS, *flags)
    machine.touch("mended")
    run_batch(machine, PARTS, "--resume", *flags)
    assert words(machine, "total") == ["1", "2"]
    assert "0 finished, 3 skipped" in machine.batch(PARTS, "--resume").succeeds().err


def test_resume_from_a_pipe_redoes_what_lies_below_a_wait(machine):
    run_batch(machine, PARTS)
    machine.touch("mended")
    batch = machine.elbowroom("batch", "--resume", "-").tell(*PARTS[:2]).says("finished after")
    batch.tell(*PARTS[2:]).succeeds()
    assert words(machine, "total") == ["1", "2"]


@pytest.mark.parametrize("finish", ["--resume", "rerun"])
def test_a_line_is_redone_if_one_above_was_redone_earlier(machine, finish):
    run_batch(machine, PARTS)
    machine.touch("mended")
    rerun(machine, 3)
    assert words(machine, "total") == ["1"]
    rerun(machine, 1) if finish == "rerun" else run_batch(machine, PARTS, "--resume")
    assert words(machine, "total") == ["1", "2"]


def test_equal_lines_on_both_sides_of_a_wait_stay_finished(machine):
    lines = ["echo >> out", "wait", "test -e mended", "wait", "echo >> out"]
    run_batch(machine, lines)
    machine.touch("mended")
    for outcome in ("2 finished, 1 skipped", "0 finished, 3 skipped"):
        assert outcome in machine.batch(lines, "--resume").succeeds().err


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["false", "wait", f"{held_until('go')}; echo"], "has to follow its `wait` anew"),
        ([f"{held_until('go')}; echo $SEED"], "with another environment"),
    ],
)
def test_a_line_left_running_does_not_stand_in_for_a_different_run(machine, lines, reason):
    killed = machine.batch(lines, env={"SEED": "1"})
    machine.has("go.began")
    killed.process.kill()
    until(lambda: killed.status)
    machine.batch(lines, "--resume", env={"SEED": "2"}).is_refused("still running as job", reason)


@pytest.mark.parametrize("flags", [(), ("--detach",)])
def test_a_variable_that_a_line_names_is_part_of_it_and_is_not_stored(machine, flags):
    lines = ['echo "${SEED:-none}" >> out', "echo plain >> other"]
    for seed in ("first-secret", "first-secret", "second", None):
        run_batch(machine, lines, "--resume", *flags, env={"SEED": seed})
    assert words(machine, "out") == ["first-secret", "second", "none"]
    assert words(machine, "other") == ["plain"]
    stored = [path for path in machine.home.rglob("*") if path.is_file() and path.parent.name != "tickets"]
    assert not any(b"first-secret" in path.read_bytes() for path in stored if "flights" not in path.parts)


def test_a_shell_script_and_its_variables_are_part_of_the_line(machine):
    for version, seed in (("v1", "1"), ("v1", "1"), ("v1", "2"), ("v2", "2")):
        (machine.work / "train.sh").write_text(f"echo {version}:$SEED >> out\n")
        run_batch(machine, ["bash train.sh"], "--resume", env={"SEED": seed})
    assert words(machine, "out") == ["v1:1", "v1:2", "v2:2"]


@pytest.mark.parametrize(
    ("line", "change", "counts"),
    [
        ("python train.py $((SEED + 1))", "SEED", True),
        ("bash -c 'python a.py $SEED'", "SEED", True),
        ("python train.py", "SEED", True),
        ("python train.py", "train.py", False),
        ("python train.py", "OTHER", False),
        ("python a.py > $SLURM_JOB_ID.log", "SLURM_JOB_ID", True),
        ("echo $CUDA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", False),
        ("cd sub && nohup ./outer > log &", "sub/outer", True),
        ("cd sub && ./outer", "sub/inner.sh", True),
        ("cd sub && ./outer", "SEED", True),
        ("cd sub && ./outer", "SLURM_JOB_ID", False),
        ("cd sub && ./outer", "TERM", False),
        ("sh $FOLDER/inner.sh", "sub/inner.sh", True),
        (". sub/activate && python a.py", "sub/activate", False),
    ],
)
def test_what_counts_as_part_of_a_line(tmp_path, line, change, counts):
    files = {
        "train.py": "import os; os.environ.get('SEED')",
        "sub/outer": "#!/bin/sh\necho $SLURM_JOB_ID $TERM\n. ./inner.sh\n./outer",
        "sub/inner.sh": "python ../train.py",
        "sub/activate": "",
    }
    (tmp_path / "sub").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = inputs_of(line, str(tmp_path), {"FOLDER": "sub"})
    if change in files:
        (tmp_path / change).write_text(files[change] + "\n# mended")
    assert (inputs_of(line, str(tmp_path), {"FOLDER": "sub", change: "1"}) != before) == counts


@pytest.mark.parametrize(
    "script",
    [
        '. "$(dirname "$0")/common.sh"',
        "source `dirname $0`/../sub/common.sh",
        'source "${BASH_SOURCE%/*}/common.sh"',
        'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\nsource "$HERE/common.sh"',
        'cd "$(dirname "$0")"\n. ./common.sh',
    ],
)
@pytest.mark.parametrize("is_plain", [True, False], ids=["LF", "CRLF"])
def test_a_script_that_is_sourced_from_beside_another_is_part_of_the_line(tmp_path, script, is_plain):
    [line] = lines_of(script, "sub/run.sh", is_plain=is_plain)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/run.sh").write_text(script)
    (tmp_path / "sub/common.sh").write_text("LR=1")
    before = inputs_of(line.command, str(tmp_path), {})
    (tmp_path / "sub/common.sh").write_text("LR=0.1")
    assert inputs_of(line.command, str(tmp_path), {}) != before


def test_records_that_know_only_a_lines_text_count_where_that_is_all_of_it(machine):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    (machine.work / "train.py").touch()
    lines = ["python train.py", "for n in 1; do echo $n $HOME; done", "echo $SEED"]
    (folder := Path(machine.places.shared, "finished")).mkdir(parents=True)
    (folder / f"{digest(str(machine.work))}.v1").write_text("".join(f"\nfinished {digest(x)}" for x in lines))
    machine.batch(lines, "--resume").succeeds()
    assert [job["command"] for job in machine.status()["jobs"]] == ["echo $SEED"]


@pytest.mark.parametrize("flags", [(), ("--detach",)])
def test_rerun_redoes_what_lies_below_a_wait(machine, flags):
    run_batch(machine, PARTS, *flags)
    machine.touch("mended")
    assert "the 2 of 3 jobs" in rerun(machine, 1).err
    assert words(machine, "total") == ["1", "2"]
    assert "0 finished, 3 skipped" in machine.batch(PARTS, "--resume").succeeds().err


def test_a_second_rerun_does_not_repeat_what_passed_in_the_first(machine):
    run_batch(machine, [f"test -e {name} && echo {name} >> out" for name in "abc"], "--detach")
    for name, number in (("a", 1), ("b", 5), ("c", 1)):  # 5 is the first rerun
        machine.touch(name)
        last = rerun(machine, number)
        machine.elbowroom("shutdown").succeeds()
    again = rerun(machine, 1)
    assert "nothing is run again" in again.err and again.out == last.out
    assert words(machine, "out") == ["a", "b", "c"]


def test_rerun_is_refused_for_a_batch_whose_later_lines_were_never_queued(machine):
    batch = machine.batch([held_until("go"), "wait", "touch last"])
    machine.has("go.began")
    machine.elbowroom("cancel", "1").succeeds()
    batch.end()
    machine.elbowroom("rerun", "1").is_refused("below a `wait`", "--resume")


@pytest.mark.parametrize("number", [1, 2])
def test_a_finished_line_whose_rerun_failed_is_resumed(machine, number):
    lines = ["echo > out; test ! -e broken && echo whole > out"]
    run_batch(machine, lines)
    machine.touch("broken")
    rerun(machine, number)
    (machine.work / "broken").unlink()
    run_batch(machine, lines, "--resume")
    assert words(machine, "out") == ["whole"]
