"""The environment of a job on a node: the submitter's, except for variables that describe a machine."""

from __future__ import annotations

from collections.abc import Mapping

from elbowroom._platform import native

# Prefixes of NAME=VALUE.
_OF_A_MACHINE = (
    "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER NVIDIA_ ELBOWROOM_ _ELBOWROOM_ RAY_ SLURM_ "
    "HOME= USER= LOGNAME= HOSTNAME= TMPDIR= DISPLAY= SSH_ XDG_ DBUS_ LD_PRELOAD="
)
_SET_BY_RAY = "RAY_ SPT_NOENV= OMP_NUM_THREADS= PYTHONBREAKPOINT= PYTHONDONTWRITEBYTECODE= PYTHONUNBUFFERED="
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")


def _without(environ: Mapping[str, str], prefixes: str) -> dict[str, str]:
    beginnings = tuple(prefixes.split())
    return {name: value for name, value in environ.items() if not f"{name}=".startswith(beginnings)}


def to_send(environ: Mapping[str, str]) -> dict[str, str]:
    return _without(native.without_shim(environ), _OF_A_MACHINE)


def combined(of_the_node: Mapping[str, str], sent: Mapping[str, str]) -> dict[str, str]:
    environ = _without(of_the_node, _SET_BY_RAY) | dict(sent)
    for name in _SEARCH_PATHS:
        if sent.get(name) and of_the_node.get(name):
            environ[name] = ":".join(dict.fromkeys(f"{sent[name]}:{of_the_node[name]}".split(":")))
    return environ
