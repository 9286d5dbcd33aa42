"""The folder that `enable` keeps in the user's home, and the copy of the shim in it.

It is not in /tmp: after a cleaning, another user could make a folder that is on everyone's search path.
Nothing in it leads back to the package, so programs load it whatever has become of that.
"""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from elbowroom._platform import native

LIBRARIES = (native.SHIM, native.NVML_SHIM, native.FINDER, native.NVML_FINDER)
STARTER = "start-governor.sh"  # as in native/shim/ipc/starter.c
_PYTHON = "python"  # a link to the interpreter of the installation that the copy is from


def folder(environ: Mapping[str, str]) -> Path:
    return xdg_folder(environ, "XDG_DATA_HOME", ".local/share") / "elbowroom" / "enable"


def home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or os.path.expanduser("~")).absolute()


def xdg_folder(environ: Mapping[str, str], variable: str, default: str) -> Path:
    return Path(value) if os.path.isabs(value := environ.get(variable, "")) else home(environ) / default


def python_of(base: Path) -> str | None:
    """Return the interpreter that starts the governor, which may have gone."""
    try:
        return os.readlink(base / _PYTHON)
    except OSError:
        return None


def outdated_libraries(base: Path) -> dict[str, bytes]:
    """Return the contents of this installation's libraries of which the folder has no true copy."""
    contents = {name: (native.directory() / name).read_bytes() for name in LIBRARIES}
    return {name: data for name, data in contents.items() if not _holds(base / name, data)}


def install(base: Path, python: str, starter: str) -> None:
    """Copy this installation's libraries, and have its `python` start the governor with that command."""
    _copy_libraries(base)
    gone = (
        f"elbowroom: this program cannot wait for GPU memory, since Elbowroom has gone from {python}.\n"
        f"  Install it and run `elbowroom enable` again, or turn that off: rm -r {shlex.quote(str(base))}"
    )
    write(base / STARTER, os.fsencode(f"{starter} ||\n    printf '%s\\n' {shlex.quote(gone)}\n"))
    link(base / _PYTHON, python)


def refresh(environ: Mapping[str, str], python: str, starter: str) -> None:
    """Bring the copy up to date after an upgrade, or take it over from an installation that has gone."""
    if not environ.get("HOME") or not (installed := python_of(base := folder(environ))):
        return
    with contextlib.suppress(OSError):
        if not os.path.exists(installed):
            install(base, python, starter)
        elif os.path.dirname(installed) == os.path.dirname(python):
            _copy_libraries(base)


def _copy_libraries(base: Path) -> None:
    for name, data in outdated_libraries(base).items():
        write(base / name, data, 0o700)  # `test -x` then shows whether the loader can map it


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False


def write(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace a file, so that neither a reader nor a power cut finds a part of it."""
    if _holds(path, data):
        return
    draft = path.with_name(f".{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def link(path: Path, target: str | Path) -> None:
    """Make a symlink, or point it elsewhere with no moment in between."""
    if path.is_symlink() and os.readlink(path) == str(target):
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (draft := path.with_name(f".{os.urandom(8).hex()}")).symlink_to(target)
    draft.replace(path)
