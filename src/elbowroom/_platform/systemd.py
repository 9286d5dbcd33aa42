"""The systemd unit that this process is in, and its move to a scope of its own."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from elbowroom._platform import cgroup

_SCOPE_PREFIX = "elbowroom-governor-"
_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", ".flatpak-info", ".singularity.d")
_SECONDS = 2.0


def group(root: Path = Path("/")) -> str:
    """Return the cgroup by which systemd tracks us."""
    groups = dict(line.split(":", 2)[1:] for line in _read(root / "proc/self/cgroup").splitlines())
    return max(groups.get("name=systemd", ""), groups.get("", ""), key=len)  # an unused hierarchy has "/"


def is_container(environ: Mapping[str, str], root: Path = Path("/")) -> bool:
    return "KUBERNETES_SERVICE_HOST" in environ or any(
        os.path.exists(root / name) for name in _CONTAINER_FILES
    )


def should_leave_unit(environ: Mapping[str, str], root: Path = Path("/")) -> bool:
    """Return whether we are in a unit of our user's own manager, and would only gain by leaving it.

    A login session or a system service may outlive that manager, and its limits are not the user's to lift.
    """
    if not (match := re.search(rf"/user@{os.geteuid()}\.service/(?:.*/)?([^/]+)$", group(root))):
        return False
    if "SLURM_JOB_ID" in environ or is_container(environ, root) or _read(root / "proc/1/comm") != "systemd\n":
        return False  # with another process 1, our pid would mean something else to the manager
    is_limited_by_hand = match[1].endswith(".scope") and cgroup.has_own_limit(root / "proc/self")
    return not (is_limited_by_hand or match[1].startswith(_SCOPE_PREFIX))


def leave_unit(environ: Mapping[str, str], root: Path = Path("/")) -> str | None:
    """Move this process to a scope of its own, which outlives the unit. Return the reason if that fails."""
    scope = f"{_SCOPE_PREFIX}{os.urandom(4).hex()}.scope"
    properties = [
        ("PIDs", "au", "1", str(os.getpid())),
        ("Description", "s", "Elbowroom's governor and its detached jobs"),
        ("CollectMode", "s", "inactive-or-failed"),
        ("Delegate", "b", "true"),  # or the OOM kill of one job would stop them all
    ]
    call = ["StartTransientUnit", "ssa(sv)a(sa(sv))", scope, "fail", str(len(properties))]
    runtime = environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    deadline = time.monotonic() + _SECONDS
    try:
        done = subprocess.run(
            [
                "busctl",
                "--user",
                "call",
                *_MANAGER,
                *call,
                *(word for each in properties for word in each),
                "0",
            ],
            env={"PATH": f"{environ.get('PATH', '')}:{os.defpath}".lstrip(":"), "XDG_RUNTIME_DIR": runtime},
            capture_output=True,
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if done.returncode:
        return os.fsdecode(done.stderr).strip()
    while not group(root).endswith(scope):  # or what we start next would be left behind
        if time.monotonic() > deadline:
            return f"systemd has not started {scope}"
        time.sleep(0.002)
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
