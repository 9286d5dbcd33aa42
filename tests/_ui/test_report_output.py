"""Which files `report` may write over."""

import os
import stat

import pytest

RELEASED_HEAD = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Elbowroom: 3 jobs, Fri 01 Jan 2027, 22:00</title>
"""


@pytest.fixture
def work(machine):
    machine.run("true").succeeds()
    return machine.work


def is_a_report(text):
    return text.count("<title>Elbowroom: 1 job") == 1 and text.rstrip().endswith("</html>")


def test_another_file_is_left_alone_by_any_name(machine, work):
    files = {
        "jobs.txt": "python train.py\n",
        "elbowroom-report.html": RELEASED_HEAD.replace("Elbowroom: ", "My page on Elbowroom: "),
        "notes.md": f"A report begins:\n{RELEASED_HEAD}",
    }
    for name, text in files.items():
        (work / name).write_text(text)
    (work / "link.html").symlink_to("jobs.txt")
    machine.elbowroom("report").is_refused("elbowroom-report.html", "is not a report", "--output")
    for name in ("jobs.txt", "notes.md", "link.html"):
        machine.elbowroom("report", "--output", name).is_refused(name, "is not a report")
    assert {name: (work / name).read_text() for name in files} == files


def test_a_report_or_an_empty_file_is_replaced_and_keeps_its_mode_and_links(machine, work):
    (work / "link.html").symlink_to(page := work / "page.html")
    for text in (RELEASED_HEAD + "x" * 100_000, "", None):
        if text is not None:
            page.write_text(text)
            page.chmod(0o640)
        machine.elbowroom("report", "--output", "link.html").succeeds()
        assert is_a_report(page.read_text()) and stat.S_IMODE(page.stat().st_mode) == 0o640


def test_a_new_report_is_for_its_owner_alone(machine, work):
    machine.shell("umask 022; elbowroom report").succeeds()
    assert stat.S_IMODE((work / "elbowroom-report.html").stat().st_mode) == 0o600


def test_pipes_and_stdout_are_written_to_and_never_emptied(machine, work):
    os.mkfifo(work / "fifo")
    assert is_a_report(machine.shell("cat fifo & elbowroom report --output fifo; wait").succeeds().out)
    assert is_a_report(machine.shell("elbowroom report --output /dev/stdout | cat").succeeds().out)
    text = machine.shell("echo earlier; elbowroom report --output /dev/stdout").succeeds().out
    assert text.startswith("earlier\n") and is_a_report(text)
