"""The file that handles spill to."""

import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from _executor.helpers import KIB, PATIENCE, block, until


def test_a_folder_that_cannot_be_written_loses_nothing(make, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path / "absent"))
    ex = make(memory=64 * KIB)
    kept = ex.put(block(1))
    with pytest.raises(OSError, match=r"cannot spill data to .*absent.*set TMPDIR"):
        ex.put(block(2))
    folder.mkdir()
    assert (ex.put(block(2)).get() == 2).all() and (kept.get() == 1).all()


def test_the_spill_file_is_private_and_cannot_outlive_the_process(tmp_path):
    text = """
import elbowroom, numpy
ex = elbowroom.Executor(device="cpu", memory="1M")
handles = [ex.put(numpy.ones(1 << 17)) for _ in range(3)]
print(ex.stats()["disk_bytes"], flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", text], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
    ) as program:
        assert int(program.stdout.readline()) == 2 << 20
        [file] = [
            each for each in Path(f"/proc/{program.pid}/fd").iterdir() if str(tmp_path) in os.readlink(each)
        ]
        assert (stat.S_IMODE(file.stat().st_mode), file.stat().st_nlink) == (0o600, 0)
        program.kill()
    assert not list(tmp_path.iterdir())


def test_the_spill_file_brings_no_warning_at_exit():
    text = """
import elbowroom, numpy
with elbowroom.Executor(device="cpu", memory="1M") as ex:
    handles = [ex.put(numpy.ones(1 << 17)) for _ in range(3)]
numpy.cache = handles  # so that they outlive our modules
print(ex.stats()["disk_bytes"])
"""
    done = subprocess.run([sys.executable, "-X", "dev", "-c", text], capture_output=True, text=True)
    assert (int(done.stdout), done.stderr) == (2 << 20, "")


def test_the_disk_comes_back_though_nothing_else_happens(make):
    ex = make(memory=64 * KIB)
    handles = [ex.put(block()) for _ in range(3)]
    descriptor = ex._frontend.engine.spill.disk._descriptor
    assert os.fstat(descriptor).st_size == 128 * KIB
    time.sleep(0.2)  # for the monitor to fall asleep
    del handles
    until(lambda: os.fstat(descriptor).st_size == 0)


@pytest.mark.parametrize("is_freed", [False, True], ids=["dropped", "freed"])
def test_the_disk_comes_back_after_shutdown(make, is_freed):
    with make(memory=64 * KIB) as ex:
        handles = [ex.put(block()) for _ in range(3)]
    descriptor = ex._frontend.engine.spill.disk._descriptor
    assert os.fstat(descriptor).st_size == 128 * KIB
    if is_freed:
        for handle in handles:
            handle.free()
    else:
        handles.clear()
    assert os.fstat(descriptor).st_size == 0


def test_a_forked_child_can_neither_touch_nor_keep_the_spill_file(tmp_path):
    text = """
import elbowroom, numpy, os, pathlib
ex = elbowroom.Executor(device="cpu", memory="1M")
handles = [ex.put(numpy.full(1 << 16, float(number))) for number in range(8)]
first, access = handles[0], handles[0].read
if not os.fork():
    for handle in handles[1:]:
        handle.free()
    ex._frontend.engine.evict_all()
    for attempt in (
        lambda: ex.put(numpy.zeros(1 << 17)), lambda: ex.submit(len, access), lambda: ex.capacity(int),
        lambda: first.to("cpu"), first.get, first.snapshot, ex.stats,
    ):
        try:
            attempt()
        except RuntimeError as error:
            print("refused" * ("after a fork" in str(error)))
    ex.shutdown()
    print(sum(os.environ["TMPDIR"] in os.path.realpath(each) for each in pathlib.Path("/dev/fd").iterdir()))
    raise SystemExit
print(os.wait()[1], [int(handle.get().mean()) for handle in handles])
"""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", text],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.stdout, done.stderr) == ("refused\n" * 7 + f"0\n0 {[*range(8)]}\n", "")
