"""`elbowroom explain` as a user runs it."""

import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest
from _diagnose.logs import OOM, TRACEBACK

from elbowroom import explain

LOG = TRACEBACK + OOM


def run(*arguments, program=("-m", "elbowroom"), variables=None, **options):
    options = (
        {"stdout": subprocess.PIPE} | ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options
    )
    environment = os.environ | {"COLUMNS": "100"} | (variables or {})
    command = [sys.executable, *program, *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, env=environment, **options)


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ELBOWROOM_HOME", str(tmp_path / "home"))


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "job.log").write_text(LOG)
    return path


def test_a_file_gives_one_screen(log):
    done = run("explain", log)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", f"{explain(LOG)}\n")
    assert "Where: /home/ann/project/model.py:417" in done.stdout
    assert len(done.stdout.splitlines()) <= 24


@pytest.mark.parametrize("arguments", [["-"], []])
def test_json_from_a_pipe(arguments):
    answer = json.loads(run("explain", "--json", *arguments, input=LOG).stdout)
    assert answer == asdict(explain(LOG))
    assert list(answer) == ["cause", "summary", "evidence", "fixes", "location"]
    assert answer["evidence"] == [{"line": 8, "text": OOM.strip()}]
    assert answer["location"] == {"file": "/home/ann/project/model.py", "line": 417}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.slow
def test_a_slow_pipeline_is_waited_for_but_not_a_pipe_that_nobody_writes_to(log):
    line = f"(sleep 4; cat {log}) | {sys.executable} -m elbowroom explain"
    with subprocess.Popen(["bash", "-c", line], stdout=subprocess.PIPE, text=True) as pipeline:
        reader, writer = os.pipe()
        assert "no job has failed" in run("explain", stdin=reader).stderr
        os.close(reader)
        os.close(writer)
        assert pipeline.stdout.read().startswith("Cause: oom-capacity")


@pytest.mark.parametrize(
    ("arguments", "content", "words"),
    [
        ([], None, "there is no log to explain"),
        (["job.log"], None, "No such file"),
        (["."], None, "directory"),
        (["job.log"], b"\x28\xb5\x2f\xfd....", "zstd -dc"),
        (["job.log"], b"\x1f\x8b\x08 no archive at all", "damaged archive"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, arguments, content, words):
    if content:
        (tmp_path / "job.log").write_bytes(content)
    done = run("explain", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (125, "", 1)
    assert words in done.stderr


def test_a_terminal_that_is_only_ascii(log):
    log.write_bytes("KeyError: 'größe'".encode())
    assert "gr\\xf6\\xdfe" in run("explain", log, variables={"PYTHONIOENCODING": "ascii"}).stdout


def test_a_reader_that_has_gone_is_no_error(log):
    reading, writing = os.pipe()
    os.close(reading)
    done = run("explain", log, stdout=writing, variables={"PYTHONUNBUFFERED": "1"})
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


def test_it_needs_neither_linux_nor_the_native_parts(log):
    program = """
import sys, click, shutil
sys.platform = "darwin"
for name in ("psutil", "pynvml", "cuda", "fcntl", "elbowroom._platform", "elbowroom._governor"):
    sys.modules[name] = None
from elbowroom._cli import main
main()
"""
    assert run("explain", log, program=("-c", program)).stdout.startswith("Cause: oom-capacity")
    assert "explain" in run("--help", program=("-c", program)).stdout


def test_run_loads_none_of_it():
    program = "import sys, elbowroom._cli.verbs.run, elbowroom._cli.verbs.explain; print(*sys.modules)"
    modules = run(program=("-c", program)).stdout.split()
    assert "elbowroom._cli.verbs.run" in modules
    assert [name for name in modules if "diagnos" in name] == []
