"""The documented verbs, options, JSON and exit statuses. A release may add to them, and take nothing away."""

import json
import re
import signal

from support.harness import AT_ONCE, until

NULL = type(None)
# An option that ends in = takes a value.
JOB_OPTIONS = (
    "--detach --vram= --ram= --num-gpus= --devices= --alone --share --service --label= --priority= --after="
    " --timeout= --max-wait= --idle-after= --restartable --allow-duplicate --debug --sanitize"
    " --no-park --urgent --overflow= --retries="  # since 0.1.0
)
OPTIONS = {
    "": "--version",
    "run": JOB_OPTIONS,
    "batch": f"{JOB_OPTIONS} --jobs= --max-gpus= --resume --ray= --halt-after= --grid= --mps",
    "status": "--json --all --csv",
    "top": "",
    "report": "--output=",
    "logs": "-f --follow",
    "wait": "",
    "cancel": "",
    "rerun": "--allow-duplicate",
    "park": "",
    "unpark": "",
    "explain": "--job= --json",
    "doctor": "--test --json",
    "shutdown": "--force",
    "demo": "",
    "enable": "--print",  # since 0.1.0, as are the next
    "disable": "",
    "memory": "--json",
}
# A set holds the types or values that are allowed. A list has at least one item, and each is of that shape.
STATUS = {
    "governor_pid": {int},
    "devices": [
        {
            "index": {int},
            "uuid": {str},
            "name": {str},
            "total_bytes": {int},
            "free_bytes": {int},
            "foreign": [{"pid": {int}, "user": {str, NULL}, "bytes": {int}}],
        }
    ],
    "jobs": [
        {
            "id": {int},
            "label": {str, NULL},
            "command": {str},
            "state": {"queued", "running", "blocked", "parked", "finished", "failed", "cancelled", "lost"},
            "reason": {str, NULL},
            "devices": {list},
            "peak_bytes": {int, NULL},
            "exit_code": {int, NULL},
            **{key: {int, NULL} for key in ("gpu_bytes", "swapped_bytes", "overflow_bytes")},  # since 0.1.0
            "urgent": {bool},  # since 0.1.0
            "gives_way_to": {list},  # since 0.1.0
        }
    ],
}
DIAGNOSIS = {
    "cause": {str},
    "summary": {str},
    "evidence": [{"line": {int}, "text": {str}}],
    "fixes": [{str}],
    "location": {"file": {str}, "line": {int}},
}
DOCTOR = {
    "simulated": {bool},
    "findings": [
        {
            "check": {str},
            "status": {"ok", "skipped", "warning", "problem"},
            "gpu": {int, NULL},
            "summary": {str},
            "fix": {str, NULL},
        }
    ],
}
TRACEBACK = """\
Traceback (most recent call last):
  File "/srv/train.py", line 8, in <module>
RuntimeError: CUDA error: device-side assert triggered"""


def check_shape(value, shape, path="$"):
    if isinstance(shape, dict):
        assert value.keys() == shape.keys(), path
        for key in shape:
            check_shape(value[key], shape[key], f"{path}.{key}")
    elif isinstance(shape, list):
        assert isinstance(value, list) and value, path
        for item in value:
            check_shape(item, shape[0], f"{path}[]")
    else:
        assert type(value) in shape or value in shape, path


def options_in(help_text):
    rows = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( \S+)?", help_text, re.MULTILINE)
    return {name + "=" * bool(value) for names, value in rows for name in names.split(", ")}


def test_the_verbs_and_their_options(machine):
    commands = {verb: machine.elbowroom(*verb.split(), "--help") for verb in OPTIONS}
    found = {verb: options_in(command.succeeds().out) for verb, command in commands.items()}
    assert found == {verb: {"-h", "--help", *options.split()} for verb, options in OPTIONS.items()}
    verbs = re.findall(r"^  (\w+)  ", commands[""].out.partition("Commands:")[2], re.MULTILINE)
    assert {"", *verbs} == OPTIONS.keys()


def test_python_m_is_the_same_program(machine):
    assert re.fullmatch(r"elbowroom \d\S+\n", machine.shell("python -m elbowroom --version").succeeds().out)


def test_the_json_of_status(machine):
    machine.run("--label", "ended", "false").end()
    machine.holder(5000)
    machine.foreigner("need:100", "-").prints("took")
    machine.detach("--vram", "7G", "true")
    status = until(lambda: (found := machine.status())["devices"][0]["foreign"] and found)
    check_shape(status, STATUS)
    assert [(job["state"], job["label"], job["devices"], job["exit_code"]) for job in status["jobs"]] == [
        ("failed", "ended", [0], 1),
        ("running", None, [0], None),
        ("queued", None, [], None),
    ]


def test_the_json_of_explain(machine):
    found = json.loads(machine.elbowroom("explain", "--json", "-").tell(TRACEBACK).succeeds().out)
    check_shape(found, DIAGNOSIS)
    assert (found["cause"], found["location"]) == ("device-assert", {"file": "/srv/train.py", "line": 8})
    assert found["summary"].startswith("Certain")

    machine.run("sh", "-c", "kill -9 $$").end()
    found = json.loads(machine.elbowroom("explain", "--json", "--job", "1").succeeds().out)
    check_shape(found, DIAGNOSIS | {"evidence": [{"line": {NULL}, "text": {str}}], "location": {NULL}})


def test_the_json_of_doctor(machine):
    doctor = machine.elbowroom("doctor", "--json").end()
    check_shape(found := json.loads(doctor.out), DOCTOR)
    assert doctor.status == any(each["status"] == "problem" for each in found["findings"])


def test_exit_statuses(machine):
    machine.touch("not-executable")
    expected = {
        "run -- true": 0,
        "run -- sh -c 'exit 7'": 7,
        "run --timeout 0.1s -- sleep 60": 124,
        "run --vram 20 -- true": 125,
        "run --vram 9G -- true": 125,
        "run --no-such-option -- true": 125,
        "run -- ./not-executable": 126,
        "run -- ./missing": 127,
        "run -- sh -c 'kill -TERM $$'": 128 + signal.SIGTERM,
        "batch - <<< 'echo'": 0,
        "batch - <<< 'sh -c \"exit 8\"'": 1,
        "batch missing.txt": 125,
        "wait $(elbowroom run --detach -- echo detached)": 0,
        "wait $(elbowroom run --detach -- sh -c 'exit 9')": 1,
        "wait 999": 125,
        "explain - <<< 'nothing of note'": 0,
        "explain missing.log": 125,
        "explain --job $(elbowroom run --detach -- echo succeeds)": 125,
        "no-such-verb": 125,
    }
    commands = {line: machine.shell(f"elbowroom {line} || exit") for line in expected}
    assert {line: command.end().status for line, command in commands.items()} == expected


def test_exit_statuses_beside_a_live_job(machine):
    line = "touch began; sleep 60"
    batch = machine.batch([line], "--alone")
    machine.has("began")
    assert machine.run("--", "bash", "-c", "exit", env={"ELBOWROOM_MAX_WAIT": "0.1s"}).end().status == 125
    assert machine.batch([line]).end().status == 125  # a duplicate
    assert machine.elbowroom("shutdown").end().status == 125
    batch.process.send_signal(signal.SIGINT)
    assert batch.end().status == 128 + signal.SIGINT
    machine.run(*AT_ONCE, "true").succeeds()
    machine.elbowroom("shutdown").succeeds()
