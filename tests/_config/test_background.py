"""Lines that end with their work in the background."""

import subprocess

import pytest

from elbowroom._config.shell.background import awaited, is_wait

WORK = "sh -c 'sleep 0.1; echo >> out; exit $0'"


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize(
    ("line", "runs"),
    [
        ("nohup WORK STATUS > log 2>&1 &", 1),
        ("cd . && WORK STATUS& # a & b", 1),
        ("(WORK STATUS &)", 1),
        ("((3 & 1)) && case a in a) :;& b) WORK STATUS;; esac &", 1),
        ("{ WORK STATUS & }", 1),
        ("WORK STATUS & echo $! > pid", 1),
        ("WORK STATUS & disown", 1),
        ("set -eu; WORK STATUS & pid=$!; sleep 0.3", 1),
        ("WORK STATUS & WORK 0 &", 2),
        ("for n in 0 STATUS 0; do WORK $n & done", 3),
    ],
)
@pytest.mark.slow
def test_the_line_lasts_and_fails_as_its_work_does(tmp_path, line, runs, status):
    script = awaited(line.replace("WORK", WORK).replace("STATUS", str(status)))
    assert subprocess.run(["bash", "-c", script], cwd=tmp_path, check=False).returncode == status
    assert (tmp_path / "out").read_text() == "\n" * runs


@pytest.mark.parametrize(
    "line",
    [
        "a && b",
        "a 2>&1 &> log",
        "a '&'",
        "a \\&",
        "a $(b &)",
        "a # &",
        "a & b & wait",
        "server & sleep 1; client",
    ],
)
def test_other_lines_are_left_as_they_are(line):
    assert awaited(line) == line


def test_only_a_wait_on_its_own_means_the_lines_above():
    assert all(map(is_wait, ["wait", "wait;", "wait $a $b", "wait # for them"]))
    assert not any(map(is_wait, ["a & wait", "wait-for-it host", "wait; a", ""]))
