"""Which systemd units a governor leaves, with folders laid out as the kernel has them."""

import os

import pytest

from elbowroom._platform import systemd

MANAGER = f"/user.slice/user-{os.geteuid()}.slice/user@{os.geteuid()}.service"
SERVICE, SCOPE = f"{MANAGER}/app.slice/jupyter.service", f"{MANAGER}/app.slice/run-u7.scope"


def lay_out(root, group, files):
    mount = f"1 0 0:1 / {root}/fs rw - cgroup2 none rw"
    usual = {"proc/self/cgroup": f"0::{group}", "proc/self/mountinfo": mount, "proc/1/comm": "systemd"}
    for name, text in (usual | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("group", "files", "environ", "leaves"),
    [
        (SERVICE, {}, {}, True),
        (SERVICE, {f"fs{SERVICE}/memory.max": 1 << 30}, {}, True),
        (SCOPE, {f"fs{SCOPE}/memory.max": "max", f"fs{MANAGER}/memory.max": 1 << 30}, {}, True),
        (SCOPE, {f"fs{SCOPE}/memory.max": 1 << 30}, {}, False),
        (SCOPE, {f"fs{SCOPE}/cpu.max": "50000 100000"}, {}, False),
        (SERVICE, {}, {"SLURM_JOB_ID": "7"}, False),
        (SERVICE, {"run/.containerenv": ""}, {}, False),
        (SERVICE, {"proc/1/comm": "bwrap"}, {}, False),
        (f"{MANAGER}/app.slice/elbowroom-governor-0a1b2c3d.scope", {}, {}, False),
        (f"/user.slice/user@{os.geteuid() + 1}.service/app.slice/a.service", {}, {}, False),
        ("/user.slice/user-1000.slice/session-3.scope", {}, {}, False),
        ("/system.slice/jupyterhub.service", {}, {}, False),
        ("/", {}, {}, False),
    ],
)
def test_it_leaves_only_its_users_own_units(tmp_path, group, files, environ, leaves):
    lay_out(tmp_path, group, files)
    assert systemd.should_leave_unit(environ, tmp_path) == leaves


@pytest.mark.parametrize(
    ("script", "failure"),
    [
        ('(sleep 0.1; echo "0::/$8" > {0}/proc/self/cgroup) >&- 2>&- &', None),
        ("echo 'Failed to connect to bus' >&2; exit 1", "Failed to connect to bus"),
    ],
)
def test_it_waits_for_the_move_or_says_why_there_is_none(tmp_path, script, failure):
    lay_out(tmp_path, SERVICE, {"bin/busctl": f"#!/bin/sh\n{script.format(tmp_path)}"})
    (tmp_path / "bin/busctl").chmod(0o755)
    assert systemd.leave_unit({"PATH": str(tmp_path / "bin")}, tmp_path) == failure
    assert (systemd.group(tmp_path) == SERVICE) == bool(failure)
