"""Runs the blocks of docs/tutorial.md in order, as a reader would."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def test_every_step_ends_as_the_page_says(machine):
    [program] = blocks("python")
    (machine.work / "train.py").write_text(program)
    _setup, *steps = blocks("sh")  # the fixture has a simulated GPU already
    *_, last = [machine.shell(f"set -e\n{step}").succeeds() for step in steps]
    assert last.out.count("trained in 60% of the GPU") == 2
    jobs = machine.status()["jobs"]
    assert len(jobs) == 11  # the last two had no prefix, and are listed only while they live
    assert [job["command"] for job in jobs if job["state"] != "finished"] == ["python train.py 110 1"]
    assert (machine.work / "elbowroom-report.html").exists()
