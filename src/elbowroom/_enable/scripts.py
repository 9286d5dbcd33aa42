"""The scripts that shells source, and the variables that they set."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from elbowroom._base.errors import UserError
from elbowroom._platform import native

SH, FISH, XSESSION, SESSION = "activate.sh", "activate.fish", "xsession.sh", "session.sh"
WHOLLY_OURS = "# Written by `elbowroom enable`, and removed by `elbowroom disable`.\n"
_UNIT = "elbowroom-enable.service"
LINKS = f"{native.LINKS_PREFIX}links"  # the name of each folder that goes on LD_LIBRARY_PATH
_DEFAULTS = "_ELBOWROOM_DEFAULTS"  # lists the variables that were set because the user had not
VARIABLES = ("LD_LIBRARY_PATH", *(name for name, _, _ in native.GROW_ON_DEMAND), _DEFAULTS)
# Sources "$0", and prints a line of NAME=VALUE for each variable that is set, or else of NAME.
_REPORT = '. "$0"; printf "%s\\n" ' + " ".join(f'"{name}${{{name}+=${name}}}"' for name in VARIABLES)

Changes = dict[str, str | None]  # None unsets a variable


def for_sh(base: Path, hosts: Mapping[str, str], drivers: list[str]) -> str:
    """Return the script. `hosts` has the folder of each known host's driver, and `drivers` those to try."""
    defaults = (
        f'if [ -z "{"".join(f"${{{each}+x}}" for each in (name, *overrides))}" ];'
        f" then _elbowroom_default {name} {value}; fi"
        for name, value, overrides in native.GROW_ON_DEMAND
    )
    known = (
        f'if [ "$_er_host" = {shlex.quote(host)} ]; then _elbowroom_find {shlex.quote(driver)}; fi'
        for host, driver in hosts.items()
    )
    parts = {
        "BASE": shlex.quote(str(base)),
        "LINKS": LINKS,
        "HOSTS": "\n    ".join(known),
        "DRIVERS": shlex.join(drivers),
        "DEFAULTS": "\n        ".join(defaults),
    }
    return _filled(SH, parts)


def _filled(name: str, parts: Mapping[str, str]) -> str:
    return re.sub(r"@([A-Z]+)@", lambda match: parts[match[1]], Path(__file__).with_name(name).read_text())


def for_fish(base: Path) -> str:
    return f"""# Written by `elbowroom enable`. It takes over what {SH} sets.
for _er_line in (/bin/sh -c {fish_quote(_REPORT)} {fish_quote(str(base / SH))} 2>/dev/null)
    set -l pair (string split -m 1 = -- $_er_line)
    if set -q pair[2]
        set -gx $pair[1] $pair[2]
    else if set -qgx $pair[1]
        set -eg $pair[1]
    end
end
set -e _er_line
true
"""


def for_xsession(base: Path) -> str:
    return _filled(XSESSION, {"BASE": shlex.quote(str(base))})


def for_session(base: Path) -> str:
    """Return the program that runs its arguments with the variables set."""
    script = shlex.quote(str(base / SH))
    return f'#!/bin/sh\nif [ -r {script} ]; then . {script}; fi\nexec "$@"\n'


def for_systemd(base: Path) -> dict[str, str]:
    """Return a user unit that runs before all ordinary ones, and the file that pulls it in, by their names.

    A file in environment.d could not look for the driver of each machine that has this home.
    """
    script = str(base / SH).replace("%", "%%")
    header = f"{WHOLLY_OURS}[Unit]\n"
    unit = f"""Description=Put Elbowroom's shim on the library path
DefaultDependencies=no
Before=basic.target
ConditionPathExists={script}

[Service]
Type=oneshot
RemainAfterExit=yes
TimeoutStartSec=5
ExecStart=-/bin/sh -c '. "$$0"; exec systemctl --user import-environment {" ".join(VARIABLES)}' "{script}"
"""
    return {_UNIT: header + unit, "basic.target.d/90-elbowroom.conf": f"{header}Wants={_UNIT}\n"}


def fish_quote(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def assignments(changes: Mapping[str, str | None], *, is_fish: bool) -> str:
    """Return the commands that make the changes in a shell."""
    if is_fish:
        return "\n".join(
            f"set -e {name};" if value is None else f"set -gx {name} {fish_quote(value)};"
            for name, value in changes.items()
        )
    return "\n".join(
        f"unset {name};" if value is None else f"export {name}={shlex.quote(value)};"
        for name, value in changes.items()
    )


def activating(base: Path, environ: Mapping[str, str]) -> Changes:
    """Return what the script changes in that environment."""
    given = {name: value for name, value in environ.items() if name and name != "LD_PRELOAD"}
    done = subprocess.run(
        ["/bin/sh", "-c", _REPORT, base / SH], env=given, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        raise UserError(
            f"{base / SH} fails: {os.fsdecode(done.stderr).strip()}; run `elbowroom enable` again"
        )
    pairs = (line.partition("=") for line in os.fsdecode(done.stdout).splitlines())
    after = {name: value if is_set else None for name, is_set, value in pairs if name in VARIABLES}
    return {name: value for name, value in after.items() if value != environ.get(name)}


def deactivating(environ: Mapping[str, str]) -> Changes:
    """Return the changes that undo the script's."""
    listed = environ.get(_DEFAULTS, "").split(",")
    changes: Changes = {
        name: None
        for name, value, _ in native.GROW_ON_DEMAND
        if name in listed and environ.get(name) == value
    }
    if _DEFAULTS in environ:
        changes[_DEFAULTS] = None
    if links_in(environ):
        entries = environ["LD_LIBRARY_PATH"].split(":")
        changes["LD_LIBRARY_PATH"] = ":".join(each for each in entries if not _is_ours(each)) or None
    return changes


def links_in(environ: Mapping[str, str | None]) -> str | None:
    """Return our folder on that environment's search path."""
    return next(filter(_is_ours, (environ.get("LD_LIBRARY_PATH") or "").split(":")), None)


def _is_ours(entry: str) -> bool:
    return entry.endswith(f"/{LINKS}")
