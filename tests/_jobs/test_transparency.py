"""Under `run`, a program has the same arguments, descriptors, environment and exit status as without."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import ACTOR, AT_ONCE, ELBOWROOM, until


def environment_of(command):
    return dict(entry.split("=", 1) for entry in command.succeeds().out.split("\0")[:-1])


def test_arguments_arrive_untouched(machine):
    odd = ["", " ", "--", "--help", "--vram", "-h", "a\nb", "*", "$HOME", "~", "'\"\\", "é", "\udcff\udcfe"]
    odd.append("x" * 100_000)
    for separator in (["--"], []):
        assert machine.run(*separator, "printf", r"%s\0", *odd).succeeds().out.split("\0")[:-1] == odd
    assert machine.states() == ["finished", "finished"]
    assert r"\udcff" in machine.elbowroom("status").succeeds().out


def test_stdin_and_stdout_carry_any_bytes(machine):
    data = bytes(range(256)) * 1000
    (machine.work / "data").write_bytes(data)
    assert os.fsencode(machine.shell("cat data | elbowroom run -- cat").succeeds().out) == data


def test_stdin_that_the_job_leaves_is_there_for_the_next_command(machine):
    command = machine.shell("elbowroom run -- sh -c 'read a; echo job $a'; cat").tell("one", "two")
    assert command.succeeds().out == "job one\ntwo\n"


@pytest.mark.parametrize("redirections", ["", "7>seven 9</dev/null", "<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_the_job_has_exactly_the_descriptors_that_it_was_given(machine, redirections):
    (machine.work / "list.py").write_text(
        "import os, sys\n"
        "found = [n for n in range(64) if os.path.exists(f'/proc/self/fd/{n}')]\n"
        "print(found, file=open(sys.argv[1], 'w'))\n"
    )
    machine.shell(f"python -S list.py alone {redirections}").succeeds()
    machine.shell(f"elbowroom run -- python -S list.py governed {redirections}").succeeds()
    assert (machine.work / "governed").read_text() == (machine.work / "alone").read_text()
    assert machine.states() == ["finished"]


def test_a_pipe_that_the_job_closes_is_closed(machine):
    """Neither `run` nor the governor that it starts may keep a copy."""
    reader, writer = os.pipe()
    job = machine.run("bash", "-c", f"exec >&- {writer}>&-; read", pass_fds=[writer], stdout=subprocess.PIPE)
    os.close(writer)
    with open(reader, "rb") as extra, job.process.stdout as stdout:
        assert (stdout.read(), extra.read(), job.status) == (b"", b"", None)
    job.tell("").succeeds()


def test_a_closed_pipe_ends_the_job_with_sigpipe(machine):
    command = machine.shell('elbowroom run -- yes | head -1; echo "${PIPESTATUS[0]}"').succeeds()
    assert command.out == f"y\n{128 + signal.SIGPIPE}\n"
    assert command.err == "elbowroom: job 1 (yes) starts on simulated GPU 0.\n"


def test_a_stderr_that_cannot_be_written_changes_nothing(machine):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as broken, open("/dev/full", "wb") as full:
        for stderr in (broken, full):
            assert machine.run("sh", "-c", "exit 7", stderr=stderr).end().status == 7


def test_directory_umask_limits_and_niceness_are_inherited(machine):
    line = "umask 027; ulimit -Sn 200; nice -n 3 {} sh -c 'pwd; umask; ulimit -a; nice'"
    assert (
        machine.shell(line.format("elbowroom run --")).succeeds().out
        == machine.shell(line.format("")).end().out
    )


def test_exit_statuses(machine):
    cases = {
        "exit 0": 0,
        "exit 3": 3,
        "exit 125": 125,
        "exit 255": 255,
        "kill -9 $$": 137,
        "kill -ALRM $$": 142,
    }
    assert {line: machine.run("sh", "-c", line).end().status for line in cases} == cases
    jobs = machine.status()["jobs"]
    assert [job["exit_code"] for job in jobs] == list(cases.values())
    assert [job["state"] for job in jobs] == ["finished"] + ["failed"] * 5
    assert jobs[4]["reason"] == "killed by SIGKILL"


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"#!no/such/python\n", 127, "no/such/python"),
        (b"\x7fELF\0\0\0", 126, "Exec format error"),
        (b"echo no first line >&2; exit 4\n", 4, "no first line"),
    ],
)
def test_programs_that_the_kernel_will_not_execute(machine, content, status, words):
    (machine.work / "program").write_bytes(content)
    (machine.work / "program").chmod(0o755)
    job = machine.run("./program").end()
    assert job.status == status and words in job.err
    assert machine.job(1, "failed")["exit_code"] == status


def test_python_dash_m_is_the_same_program(machine):
    assert machine.spawn(sys.executable, "-m", "elbowroom", "run", "sh", "-c", "exit 9").end().status == 9


def test_the_environment_gains_only_what_the_job_needs(machine):
    given = {"EMPTY": "", "LINES_OF": "a\nb=c", "RAW": "\udcff", "odd.name": "1", "LANG": "C"}
    alone = environment_of(machine.spawn("env", "-0", env=given))
    governed = environment_of(machine.run("env", "-0", env=given))
    added = {name: value for name, value in governed.items() if name not in alone}
    assert governed == alone | added
    assert {name for name in added if not name.startswith("_ELBOWROOM_")} == {
        *("LD_LIBRARY_PATH", "LD_PRELOAD", "ASAN_OPTIONS"),
        *("XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH"),
    }
    assert (added["XLA_PYTHON_CLIENT_PREALLOCATE"], added["TF_FORCE_GPU_ALLOW_GROWTH"]) == ("false", "true")


def test_a_variable_with_no_name_is_no_obstacle(machine):
    assert machine.spawn("env", "=odd", ELBOWROOM, "run", "echo", "ran").succeeds().out == "ran\n"


def test_the_users_own_memory_settings_stand(machine):
    own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    assert own.items() <= environment_of(machine.run("env", "-0", env=own)).items()
    fraction = environment_of(machine.run("env", "-0", env={"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}))
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in fraction


def test_the_users_paths_preloads_and_sitecustomize_still_work(machine):
    (machine.work / "site").mkdir()
    (machine.work / "site/sitecustomize.py").write_text("import builtins; builtins.customised = True\n")
    given = {"PYTHONPATH": "site", "LD_LIBRARY_PATH": "/opt/a:/opt/b", "LD_PRELOAD": "libresolv.so.2"}
    code = (
        "import json, os; maps = open('/proc/self/maps').read()\n"
        "print(json.dumps([customised, 'libresolv' in maps, dict(os.environ)]))"
    )
    customised, preloaded, environ = json.loads(machine.run("python", "-c", code, env=given).succeeds().out)
    assert customised and preloaded
    assert environ["PYTHONPATH"] == "site"
    assert environ["LD_LIBRARY_PATH"].endswith(":/opt/a:/opt/b")
    assert environ["LD_PRELOAD"].startswith("libresolv.so.2:")


def test_a_job_that_replaces_its_library_path_is_still_governed(machine):
    holder = machine.holder(6000)
    job = machine.run(*AT_ONCE, "env", "LD_LIBRARY_PATH=/opt/own", *ACTOR, "need:6000").says("is waiting for")
    holder.succeeds()
    assert "took 6000" in job.succeeds().out


@pytest.mark.parametrize("version", ["3.8", "3.13"])
def test_a_job_in_another_python_names_its_line_and_gives_up_its_cache(machine, version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    if not (python := next(pyenv.glob(f"versions/{version}.*/bin/python"), None)):
        pytest.skip(f"needs Python {version} from pyenv")
    holder = machine.holder(6000)
    job = machine.run(*AT_ONCE, python, "-I", ACTOR[-1], "cache:6000", "-").says(" at actor.py:")
    holder.succeeds()
    job.prints("took 6000")
    machine.actor("need:6000").succeeds()
    until(lambda: "emptied its cache" in job.out)
    job.succeeds()
