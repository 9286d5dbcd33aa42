"""`status ID`, `--all` and `--csv`, mostly after a grid."""

import csv
import io
import json
import random
import re
from collections import defaultdict

import pytest
from support.harness import AT_ONCE, MIB, acting, until

from elbowroom._flight.exit_record import ExitRecord
from elbowroom._ui import results

HOSTILE = ["=1+1", "-0.5", " @SUM(A1)", "two\nlines", "\x1b[2J[red]", 'a "b", c']


def status(machine, *words):
    return machine.elbowroom("status", *words).succeeds().out


def rows(machine, *words):
    return json.loads(status(machine, *words, "--json"))["jobs"]


@pytest.mark.parametrize("detach", [(), ("--detach",)], ids=["attached", "detached"])
def test_the_morning_after_a_grid(machine, detach):
    script = "echo loss {lr}/{state}; [ {lr}{state} != 0.12 ] || [ -e mended ] || { cat error; exit 3; }"
    error = "OSError: [Errno 28] No space left on device"
    (machine.work / "error").write_text(f"{error}\n")
    words = ("batch", *AT_ONCE, *detach, "--retries=1", "--grid", "lr=0.1,0.01", "state=1..2", "--", script)
    machine.elbowroom(*words).end()
    machine.wait(1)
    whole = json.loads(status(machine, "1", "--json"))
    assert (whole["batch"]["id"], whole["batch"]["state"]) == (1, "failed")
    assert [(row["id"], row["attempts"], row["exit_code"], row["last_line"]) for row in whole["jobs"]] == [
        (2, 1, 0, "loss 0.1/1"),
        (3, 2, 3, error),
        (4, 1, 0, "loss 0.01/1"),
        (5, 1, 0, "loss 0.01/2"),
    ]
    failed = whole["jobs"][1]
    assert failed.items() >= machine.job(3).items()
    assert (failed["grid"], failed["log"]) == ({"lr": "0.1", "state": "2"}, machine.places.log(3))
    assert [row["cause"] for row in whole["jobs"]] == [None, "not-gpu", None, None]

    table = status(machine, "1")
    assert re.match(r"batch 1 \(grid\) failed after .*: 3 finished, 1 failed\n", table)
    assert re.search(
        rf"\n3 +failed .* 2 +3 +0.1 +2 +OSError.*\n +cause: not-gpu\n +log: {failed['log']}\n4 ", table
    )
    found = list(csv.DictReader(io.StringIO(status(machine, "1", "--csv"))))[1]
    assert [found[key] for key in ("id", "lr", "grid:state", "state")] == ["3", "0.1", "2", "failed"]
    assert found.keys() - {"lr", "grid:state"} == failed.keys() - {"grid"}

    machine.touch("mended")
    machine.elbowroom(words[0], "--resume", *words[1:]).succeeds()
    machine.wait(6).succeeds()
    assert [(row["id"], row["grid"]) for row in rows(machine, "--all")[4:]] == [(7, failed["grid"])]


def test_users_text_stays_text(machine):
    axis = "x=" + ",".join(value.replace(",", "\\,") for value in HOSTILE)
    command = ("sh", "-c", 'printf "%s\\n" "$1"', "_", "{x}", "--password", "{p}")
    machine.elbowroom("batch", *AT_ONCE, f"--grid={axis}", "p=zqj", "--", *command).succeeds()
    assert [row["grid"]["x"] for row in rows(machine, "1")] == HOSTILE
    table, text = status(machine, "1"), status(machine, "--csv")
    assert "zqj" not in table + text and "\x1b" not in table + text
    assert r"two\nlines" in table and r"\x1b[2J[red]" in table
    found = list(csv.DictReader(io.StringIO(text)))
    expected = ["'=1+1", "-0.5", "' @SUM(A1)", "two\nlines", r"\x1b[2J[red]", 'a "b", c']
    assert [row["x"] for row in found] == expected
    assert [row["last_line"] for row in found[:3]] == ["'=1+1", "-0.5", "'@SUM(A1)"]


def test_a_job_shows_its_waits_its_peak_and_the_jobs_inside_it(machine):
    holder = machine.holder(6000)
    inner = f"elbowroom run --num-gpus 0 true; {acting('need:6000')}; echo $MY_TOKEN"
    number = machine.detach(*AT_ONCE, "bash", "-c", inner, env={"MY_TOKEN": "s3cr3t-v4lue-42"})
    machine.job(number, "blocked")
    until(lambda: rows(machine, str(number))[0]["blocked_seconds"] > 0.3)
    holder.succeeds()
    machine.wait(number).succeeds()
    outer, nested = rows(machine, str(number))
    parts = [outer[f"{state}_seconds"] for state in ("queued", "running", "blocked", "parked")]
    assert sum(parts) == pytest.approx(outer["ended_at"] - outer["submitted_at"], abs=0.01)
    assert outer["blocked_seconds"] > 0.3 and outer["peak_bytes"] >= 6000 * MIB
    assert (outer["last_line"], nested["parent"], nested["log"]) == ("$MY_TOKEN", number, None)
    machine.elbowroom("status", "99").is_refused("there is no job 99")
    machine.elbowroom("status", "--json", "--csv").is_refused("give one")


@pytest.mark.parametrize(
    ("log", "last"),
    [
        ("one\n\x1b[32mtwo\x1b[0m\n\n", "two"),
        ("10%\r50%elbowroom: job 2 (a) timed out.\n", "50%"),
        ("one\nelbowroom: job 2 (a) is waiting.\n  job 1 holds 1 GiB.\n", "one"),
        ("elbowroom: job 2 (a) is waiting.\n  job 1 holds 1 GiB.\n  acc: 0.9\n", "  acc: 0.9"),
    ],
)
def test_our_own_messages_are_not_a_jobs_output(tmp_path, log, last):
    (path := tmp_path / "log").write_text(log)
    assert results._output(str(path), ExitRecord()).rstrip().splitlines()[-1] == last


def test_the_last_line_is_the_one_that_splitting_the_whole_log_gives():
    chance = random.Random(1)
    for _ in range(2000):
        text = "".join(chance.choices("ab \t\n\n\r\x0c\u2028", k=chance.randrange(12)))
        assert results._last_line(text) == [None, *filter(str.strip, text.splitlines())][-1]


def test_a_table_does_not_copy_its_rows_for_each_row():
    class Rows(list):
        slices = 0

        def __getitem__(self, key):
            self.slices += isinstance(key, slice)
            return super().__getitem__(key)

    row = defaultdict(lambda: None, id=1, state="finished", grid={}, command="a")
    assert len(results.as_table(many := Rows([row] * 100)).splitlines()) == 101
    assert many.slices < 10
