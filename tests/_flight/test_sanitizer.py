"""`run --sanitize`, with a script in the tool's place. tests/gpu/test_diagnosis.py has the real one."""

import sys
import textwrap

import pytest
from _flight.cases import explained, gist, run
from support.harness import AT_ONCE

from elbowroom._diagnose.job import sanitizer
from elbowroom._jobs import program

TOOL = f"""#!{sys.executable}
import os, subprocess, sys
arguments = sys.argv[1:]
flags = {{}}
if arguments == ["--help"]:
    sys.exit(print(os.environ.get("USAGE", "--strip-paths")))
while arguments[0].startswith("--"):
    flags[arguments[0]], arguments = arguments[1], arguments[2:]
assert flags["--track-stream-ordered-races"] == "all"
assert ("--strip-paths" in flags) == ("USAGE" not in os.environ)
status = subprocess.call(arguments)
report = open("report").read()
open(flags["--log-file"].replace("%%", "%"), "w").write(report)
sys.exit(status or int(flags["--error-exitcode"]) * ("Invalid" in report))
"""


def report(*records, errors):
    text = "\n".join(["COMPUTE-SANITIZER", *records, f"ERROR SUMMARY: {errors} errors"])
    return textwrap.indent(text, "========= ", lambda _: True) + "\n"


def access(
    verdict, nearest="and is inside the nearest allocation at 0x7f10 of size 1,024 bytes", at="fill+0x70"
):
    return f"""Invalid __global__ write of size 4 bytes
    at {at}
    by thread (255,0,0) in block (0,0,0)
    Access to 0x7f20 is {verdict}
    {nearest}
    Saved host backtrace up to driver entry point at kernel launch time
        Host Frame: cuLaunchKernel [0x3ca] in /usr/lib/libcuda.so.1
        Host Frame: __call__ in /opt/env/lib/python3.12/site-packages/kit/launch.py:9
        Host Frame: step in /srv/run/train.py:41
        Host Frame: <module> in /srv/run/train.py:60
"""


PAST_THE_END = access(
    "out of bounds", "and is 1 bytes after the nearest allocation at 0x7f10 of size 1,024 bytes"
)


@pytest.fixture
def tool(machine):
    (machine.work / "cuda/bin").mkdir(parents=True)
    (path := machine.work / "cuda/bin/compute-sanitizer").write_text(TOOL)
    path.chmod(0o755)
    machine.environ["CUDA_HOME"] = str(machine.work / "cuda")
    return (machine.work / "report").write_text


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (PAST_THE_END, "the first is an access out of bounds"),
        (
            access("out of bounds", "and is 2,097,152 bytes before the nearest allocation at 0x1"),
            "or a wild index",
        ),
        (access("out of bounds", ""), "use after free, or a wild index"),
        (access("potentially made after memory is free'd"), "the first is use after free"),
        (access("potentially made before memory is allocated"), "wrong stream order"),
        ("Address 0x7f20 is potentially accessed after it is free'd", "the first is use after free"),
        ("Address 0x7f20 is potentially accessed before it is allocated", "wrong stream order"),
        (access("misaligned"), "a misaligned access"),
        ("Malloc/Free Error encountered : Double free", "a memory error"),
    ],
)
def test_each_kind_of_error_is_told_apart(record, words):
    assert words in sanitizer.diagnose(report(record, errors=1)).worded().summary


@pytest.mark.parametrize(
    "at",
    ["scale(float *, int)+0x70 in k.cu:12", "0x70 in k.cu:12:scale(float*)", "void scale<float>(T1 *)+0x70"],
)
def test_the_kernel_is_named(at):
    heading = sanitizer.diagnose(report(access("misaligned", at=at), errors=1)).evidence[0].text
    assert "scale" in heading and ("k.cu:12" in heading) == ("k.cu" in at) and "0x70" not in heading


def test_a_job_ends_with_the_summary_and_keeps_its_stdout(machine, tool):
    tool(report(*[PAST_THE_END] * 20, errors=256))
    body = "say(os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING']); cuda.cuCtxSynchronize()"
    job = run(machine, body, "cuCtxSynchronize:1:719", flags=["--sanitize"]).end()
    assert (job.status, job.out) == (1, "1\n")
    assert "found 256 errors" in job.err and "write of size 4 bytes in fill, at least 20 times" in job.err
    assert "--sanitize" not in job.err and "--debug" not in job.err
    assert gist(explained(machine)) == ("illegal-access", "Certain", "train.py:41")


def test_cupys_pool_is_switched_off(machine, tool):
    tool(report(errors=0))
    (machine.work / "pooled.py").write_text(
        "from fakes import *\ncupy(0); sys.modules['cupy'].cuda.set_allocator = say\nenter()"
    )
    run(machine, "", flags=["--sanitize"]).succeeds()
    assert machine.run(*AT_ONCE, "--sanitize", "python", "pooled.py").succeeds().out == "None\n"
    assert machine.run(*AT_ONCE, "python", "pooled.py").succeeds().out == ""


def test_an_older_tool_is_given_no_flag_that_it_lacks(machine, tool):
    tool(report(errors=0))
    machine.run("--sanitize", "true", env={"USAGE": "--tool"}).succeeds()


def test_a_report_with_no_memory_error_gets_one_line(machine, tool):
    tool(report(errors=0))
    assert machine.run("--sanitize", "true").succeeds().err.endswith("compute-sanitizer found no errors.\n")
    tool(report("Error: Device not supported", errors=1))
    job = machine.run("--sanitize", "false").end()
    assert "compute-sanitizer says: Error: Device not supported" in job.err and "failed:" not in job.err


def test_it_is_refused_without_the_tool(machine):
    if program.which("compute-sanitizer", machine.environ) or program.which(
        "/usr/local/cuda/bin/compute-sanitizer", {}
    ):
        pytest.skip("needs a machine without compute-sanitizer")
    machine.run("--sanitize", "touch", "ran").is_refused("--sanitize needs compute-sanitizer")
    assert machine.states() == []
