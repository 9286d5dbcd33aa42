"""Which commands are a second launch of the same job."""

import subprocess

import pytest
from support.harness import ELBOWROOM, held_until, until

UNREDIRECTED = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
COPY = f"elbowroom run --vram 1M -- sh -c '{held_until('go')}; cat'"


@pytest.mark.parametrize("state", ["running", "queued"])
def test_a_second_launch_from_another_terminal_is_refused(machine, state):
    if state == "queued":
        machine.holder(100, "--alone")
    number = 1 + (state == "queued")
    machine.terminal("env", "TMUX_PANE=%1", "SSH_TTY=/dev/pts/1", ELBOWROOM, "run", "cat")
    machine.job(number, state)
    elsewhere = ("TMUX_PANE=%2", "SSH_TTY=/dev/pts/7", "SHLVL=3", "TERM=screen", "OLDPWD=/")
    second = machine.terminal("env", *elsewhere, ELBOWROOM, "run", "cat")
    second.expect(rf"job {number} \(cat\) is already {state}.*--allow-duplicate")
    machine.batch(["cat"]).is_refused("jobs.txt:1", f"job {number} (cat)")


def test_of_duplicates_launched_together_one_runs(machine):
    launches = [machine.run("sh", "-c", held_until("go"), **UNREDIRECTED) for _ in range(4)]
    until(lambda: sum(each.status is not None for each in launches) == 3)
    machine.touch("go")
    assert sorted(each.end().status for each in launches) == [0, 125, 125, 125]


@pytest.mark.parametrize(
    ("form", "results"),
    [
        ("COPY < inN >> out", {"out": "12"}),
        ("cat inN | COPY >> out", {"out": "12"}),
        ("COPY < in1 > outN", {"out1": "1", "out2": "1"}),
        ("COPY < in1 | cat >> out", {"out": "11"}),
    ],
)
def test_commands_with_other_redirections_are_other_jobs(machine, form, results):
    for number in "12":
        (machine.work / f"in{number}").write_text(number)
    shells = [machine.shell(form.replace("N", number).replace("COPY", COPY)) for number in "12"]
    until(lambda: machine.states() == ["running"] * 2, shells.__repr__)
    machine.touch("go")
    for shell in shells:
        shell.succeeds()
    assert {name: "".join(sorted((machine.work / name).read_text())) for name in results} == results


def test_the_same_redirections_make_a_duplicate(machine):
    machine.touch("in")
    machine.shell(f"{COPY} < in >> out")
    machine.has("go.began")
    machine.shell(f"{COPY} < ./in >> out").is_refused("job 1 (", "is already running")


def test_a_file_is_not_dropped_from_a_detached_jobs_stdin(machine):
    (machine.work / "in").write_text("1\n2\n")
    machine.shell("elbowroom run --detach cat < in").is_refused("stdin", "bash -c 'COMMAND < FILE'")
    loop = machine.shell("while read n; do elbowroom run --detach echo $n; done < in").succeeds()
    assert loop.out == "1\n2\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("elbowroom run --detach cat <<EOF\ntext\nEOF", "stdin"),
        ("elbowroom run --detach cat <<< text", "stdin"),
        ("printf text | elbowroom run --detach cat", "stdin"),
        ("elbowroom run --detach cat <(echo text)", "/dev/fd/"),
    ],
)
def test_no_other_input_is_dropped_from_a_detached_job(machine, line, message):
    machine.shell(line).is_refused(message, "bash -c")


def test_a_pipe_whose_writer_has_yet_to_write_is_input_too(machine):
    writer = "until [ -e refused ]; do sleep 0.1; done"
    command = machine.shell(f"({writer}) | elbowroom run --detach cat").says(
        "cannot read this command's stdin"
    )
    machine.touch("refused")
    assert command.end().status == 125


def test_an_idle_pipe_is_no_input(machine):
    machine.elbowroom("run", "--detach", "bash", "-c", "cat /dev/fd/7 7< /dev/null").succeeds()
    machine.shell("seq 2 | while read n; do elbowroom run --detach echo $n < /dev/null; done").succeeds()
