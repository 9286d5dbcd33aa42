"""Fills the folder that `enable` keeps: the shim's copy, the scripts, and links to the drivers."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from elbowroom._base.errors import UserError
from elbowroom._cuda import probe
from elbowroom._enable import manifest, scripts, user_files
from elbowroom._enable.manifest import Manifest
from elbowroom._platform import activation, native
from elbowroom._protocol import starter

_MULTIARCH = f"/usr/lib/{os.uname().machine}-linux-gnu"
_USUAL_DRIVERS = (
    _MULTIARCH,
    "/usr/lib64",
    "/usr/lib",
    "/usr/lib64/nvidia",
    f"{_MULTIARCH}/nvidia",
    f"{_MULTIARCH}/tegra",
    "/usr/local/nvidia/lib64",
    "/run/opengl-driver/lib",
)
_FALLBACKS = 16  # as in native/shim/CMakeLists.txt
_PLACEHOLDERS = (  # each with the driver's file that it stands for, and the last fallback
    ("libelbowroom-driver.so", "libcuda.so.1", native.FINDER),
    ("libelbowroom-driver-nvml.so", native.NVML, native.NVML_FINDER),
)


def fill(environ: Mapping[str, str]) -> Manifest:
    """Create the folder or bring it up to date, and return its manifest."""
    base = activation.folder(environ)
    _check(base)
    known = manifest.read(base)
    user_files.make_parents(base)
    base.mkdir(mode=0o700, exist_ok=True)
    if driver := _own_driver(environ):
        known.drivers[os.uname().nodename] = driver
    known.save(base)
    activation.install(base, sys.executable, starter.command())
    drivers = list(dict.fromkeys([*_USUAL_DRIVERS, *known.drivers.values()]))
    # The shim tries these where its own link dangles, as in an environment that Slurm took to another node.
    for placeholder, name, finder in _PLACEHOLDERS:
        for number, each in enumerate(drivers[:_FALLBACKS]):
            activation.link(base / "fallbacks" / str(number) / placeholder, f"{each}/{name}")
        activation.link(base / "fallbacks/finders" / placeholder, base / finder)
    activation.write(base / scripts.SH, os.fsencode(scripts.for_sh(base, known.drivers, drivers)))
    activation.write(base / scripts.FISH, os.fsencode(scripts.for_fish(base)))
    activation.write(base / scripts.XSESSION, os.fsencode(scripts.for_xsession(base)))
    activation.write(base / scripts.SESSION, os.fsencode(scripts.for_session(base)), 0o700)
    return known


def _check(base: Path) -> None:
    elsewhere = "set XDG_DATA_HOME to another folder"
    if match := re.search(r"""[:;$"'\\`\n]""", str(base)):
        raise UserError(f"{base} cannot go on LD_LIBRARY_PATH, since it has {match[0]!r} in it; {elsewhere}")
    if os.statvfs(next(filter(os.path.exists, (base, *base.parents)))).f_flag & os.ST_NOEXEC:
        raise UserError(f"no library can be loaded from {base}, which is mounted noexec; {elsewhere}")


def _own_driver(environ: Mapping[str, str]) -> str | None:
    """Return the folder of the driver that a program loads if LD_LIBRARY_PATH has none."""
    plain = native.without_shim(environ)
    plain.pop("LD_LIBRARY_PATH", None)
    path = probe.probe(initialise=False, environ=plain).path
    return os.path.dirname(path) if path else None
