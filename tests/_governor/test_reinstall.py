"""Queued and running jobs survive pip's reinstalling the package, in a real environment of their own."""

import site
import sys
import sysconfig
from pathlib import Path

import pytest
from support.harness import AT_ONCE, CONTEXT_BYTES, MIB, acting, held_until, until
from test_packaging import run, wheel  # noqa: F401

GPU_STEP = acting("need:100")
GOVERNED_PEAK_BYTES = 100 * MIB + CONTEXT_BYTES  # only the shim sees so short a peak


class Installation:
    """A virtual environment with the wheel in it, which borrows only the dependencies from ours."""

    def __init__(self, root, built):
        self._root, self._wheel = root, built
        run(sys.executable, "-m", "venv", "--without-pip", root)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(root)}))
        borrowed = [each for each in sys.path if each.endswith("-packages")] or site.getsitepackages()
        (packages / "dependencies.pth").write_text("\n".join(borrowed))
        self.package, self.command = packages / "elbowroom", str(root / "bin/elbowroom")
        self.install()

    def _pip(self, *arguments):
        run(self._root / "bin/python", "-m", "pip", *arguments)

    def install(self):
        self._pip("install", "--force-reinstall", "--no-deps", "--no-index", "--no-compile", self._wheel)

    def remove(self):
        """Leaves it as it is in the middle of a reinstall: the package is there, and its files are not."""
        self._pip("uninstall", "--yes", "elbowroom")
        self.package.mkdir(exist_ok=True)
        (self.package / "__init__.py").touch()

    def replace_with_a_foreign_release(self):
        """One of which no file works with ours."""
        self.install()
        for path in self.package.rglob("*.*"):
            if path.is_file():
                path.write_text("raise ImportError('of another release')")


@pytest.fixture
def installed(machine, tmp_path, wheel, monkeypatch):  # noqa: F811
    installation = Installation(tmp_path / "venv", wheel)
    monkeypatch.setattr("support.harness.ELBOWROOM", installation.command)
    yield installation
    Path(machine.places.governor_log).unlink()  # supervisors that started meanwhile have left tracebacks


@pytest.mark.parametrize("change", [Installation.remove, Installation.replace_with_a_foreign_release])
def test_attached_jobs_go_on_governed_while_the_files_are_missing_or_foreign(machine, installed, change):
    running = machine.run(*AT_ONCE, "sh", "-c", f"{held_until('go')}; {GPU_STEP} &")
    machine.has("go.began")
    lines = [held_until("batch"), GPU_STEP, f"{GPU_STEP}; exit 3", "wait", f"{GPU_STEP}; true"]
    batch = machine.batch(lines, "--jobs", "1", "--vram", "1M")
    machine.has("batch.began")
    queued = machine.run("--after", "1", "--debug", "sh", "-c", GPU_STEP).says("is queued")
    change(installed)
    machine.touch("go", "batch")
    assert "3 finished, 1 failed" in batch.end().err, batch
    assert all("ld.so" not in job.succeeds().err for job in (running, queued))
    jobs = [job for job in machine.peek()["jobs"] if job["id"] != 3]
    assert sorted(job["exit_code"] for job in jobs) == [0, 0, 0, 0, 3]
    assert {job["peak_bytes"] for job in jobs} == {GOVERNED_PEAK_BYTES}


def test_detached_jobs_wait_until_the_files_are_back(machine, installed):
    machine.detach_batch([f"{held_until('go')}; {GPU_STEP}", GPU_STEP], "--jobs", "1")
    machine.has("go.began")
    installed.remove()
    machine.touch("go")
    machine.job(3, "queued", "its supervisor could not start")
    installed.install()
    assert machine.wait(1).status == 0
    assert [job["peak_bytes"] for job in machine.peek()["jobs"]] == [GOVERNED_PEAK_BYTES] * 2


def test_a_governor_that_dies_meanwhile_is_replaced_once_the_files_are_back(machine, installed):
    batch = machine.batch([held_until("go"), GPU_STEP], "--jobs", "1")
    machine.has("go.began")
    installed.remove()
    machine.kill_governor()
    batch.says("no job can start until there is a governor")
    installed.install()
    until(lambda: machine.states() == ["running", "queued"], machine.peek)
    machine.touch("go")
    assert "2 finished." in batch.succeeds().err
