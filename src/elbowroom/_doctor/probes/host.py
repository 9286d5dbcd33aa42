"""The machine around the GPU: its kernel module, /dev/shm, the login session, and the toolkit."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from elbowroom._platform import systemd
from elbowroom._platform.host import is_wsl

_COMMAND_SECONDS = 10
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_RULES = ("KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")


def probe(root: Path = Path("/")) -> Iterator[dict[str, object]]:
    module = re.search(r"NVRM version:.*?\s(\d+\.\d+[.\d]*)\s", _read(root / "proc/driver/nvidia/version"))
    yield {
        "is_wsl": is_wsl(),
        "is_container": systemd.is_container(os.environ, root),
        "has_nouveau": any(root.glob("sys/bus/pci/drivers/nouveau/*:*")),
        "kernel_driver": module[1] if module else None,
        "shm_bytes": _capacity(root / "dev/shm"),
        "cgroup": systemd.group(root),
        "openers": list(_openers(root / "proc")),
    }
    if release := re.search(r"release (\d+)\.(\d+)", _output("nvcc", "--version")):
        yield {"toolkit": (int(release[1]), int(release[2]))}
    user = psutil.Process().username()
    yield {"user": user, "lingers": os.path.exists(root / "var/lib/systemd/linger" / user)}
    if (root / "run/systemd/system").exists():
        # logind is asked, since the default is compiled in and differs between distributions.
        rules = [
            shlex.split(line) for line in _output("busctl", "get-property", *_LOGIND, *_RULES).splitlines()
        ]
        if len(rules) == len(_RULES):  # as in `b true` and `as 1 "root"`
            yield {
                "logind": {"kills": rules[0][1:] == ["true"], "only": rules[1][2:], "exempt": rules[2][2:]}
            }


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, timeout=_COMMAND_SECONDS).stdout.decode("latin-1")
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _capacity(folder: Path) -> tuple[int, int] | None:
    if not os.access(folder, os.W_OK):
        return None
    usage = os.statvfs(folder)
    return usage.f_blocks * usage.f_frsize, usage.f_bavail * usage.f_frsize


def _openers(proc: Path) -> Iterator[tuple[int, str]]:
    """Yield the processes that have a GPU open, except the other probes. Only root sees other users'."""
    for folder in proc.glob("[0-9]*"):
        with contextlib.suppress(OSError, psutil.Error):
            if any(re.fullmatch(r"/dev/nvidia\d+", target) for target in _open_files(folder)):
                pid = int(folder.name)
                if os.getppid() not in (each.pid for each in psutil.Process(pid).parents()):
                    yield pid, _read(folder / "comm").strip()


def _open_files(process: Path) -> Iterator[str]:
    for link in (process / "fd").iterdir():
        with contextlib.suppress(OSError):  # closed meanwhile
            yield os.readlink(link)
