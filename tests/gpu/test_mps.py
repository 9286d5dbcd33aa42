"""A batch under NVIDIA's MPS outlives a cancel, a park and two faults. It has the GPU to itself."""

import shlex
import shutil
import sys
from importlib.util import find_spec

import pytest
from gpu.gpu_harness import PROGRAMS
from harness import ELBOWROOM, GIB, START_TIMEOUT_S, poll

from elbowroom._platform import mps

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (find_spec("torch") and find_spec("cupy")), reason="needs torch and cupy"),
    pytest.mark.skipif(not shutil.which(mps.CONTROL), reason=f"needs {mps.CONTROL}"),
]
TRAIN = (sys.executable, str(PROGRAMS / "under_mps.py"))
SOUND, FAULTS = ("first", "second"), ("device_assert", "illegal_access")


def failing(case):
    """A line that fails once a file with the case's name is there."""
    program = shlex.join([sys.executable, str(PROGRAMS / "failing.py"), case])
    return f"[label={case}] (until [ -e {case} ]; do sleep 0.05; done; echo) | {program}"


@pytest.mark.parametrize(
    ("faults", "flags"), [(FAULTS[:1], ()), (FAULTS, ("--vram", "3G"))], ids=["assert", "fatal"]
)
def test_the_others_finish_with_right_results(stage, show, faults, flags):
    """After an assert alone, the results are those of the attempts under MPS."""
    folder = stage.folder

    def reach(condition):
        assert poll(condition, START_TIMEOUT_S), batch.stderr

    def are_ready(*names):
        return all((folder / f"{name}.ready").exists() for name in names)

    def verb(name, label):
        stage.call([*ELBOWROOM, name, stage.jobs()[label]["id"]])

    lines = [f"[label={name}] {shlex.join([*TRAIN, name])}" for name in (*SOUND, "cancelled")]
    (folder / "jobs.txt").write_text("\n".join([*lines, *map(failing, faults)]))
    before = stage.gpu.bytes_by_pid().keys()
    reference = stage.start("reference", [*TRAIN, "reference"])
    batch = stage.start("batch", [*ELBOWROOM, "batch", "--mps", *flags, "--share", "jobs.txt"])
    reach(lambda: are_ready(*SOUND, "cancelled", "reference"))
    assert GIB < stage.jobs()["first"]["gpu_bytes"] < 2.5 * GIB

    verb("cancel", "cancelled")
    verb("park", "first")
    assert stage.jobs()["first"]["swapped_bytes"] >= GIB
    verb("unpark", "first")
    for case in faults:
        assert "run again" not in batch.stderr  # only the last of them reaches the others
        reach(lambda case=case: stage.jobs()[case]["gpu_bytes"])
        (folder / case).touch()
        reach(lambda case=case: stage.jobs()[case]["state"] == "failed")
    (folder / "done").touch()
    assert (batch.finish(START_TIMEOUT_S), reference.finish()) == (1, 0), batch.stderr
    show(batch.stderr)

    assert "running without MPS" not in batch.stderr and "did not reach" not in batch.stderr
    assert {label: job["state"] for label, job in stage.jobs().items()} == {
        **dict.fromkeys(SOUND, "finished"),
        **dict.fromkeys(faults, "failed"),
        "cancelled": "cancelled",
    }
    reruns = batch.stderr.count("is run again"), batch.stderr.count("the culprit")
    assert reruns == ((3, 1) if faults == FAULTS else (0, 0))
    assert {(folder / name).read_text() for name in SOUND} == {(folder / "reference").read_text()}
    reach(lambda: stage.gpu.bytes_by_pid().keys() <= before)  # the server has gone
