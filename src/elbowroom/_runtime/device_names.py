"""Parses the ways in which a program names a device. Pure."""

from __future__ import annotations

import numbers
import re
from typing import NamedTuple

_FORMS = '"cuda", "cuda:0", 0, "cpu", or a device of PyTorch, CuPy, JAX or Numba'


class DeviceName(NamedTuple):
    is_gpu: bool
    ordinal: int | None = None  # None is the thread's current one


def parse(device: object) -> DeviceName:
    text = _as_text(device)
    if not (match := re.fullmatch(r"(cuda|cpu)(?::([0-9]{1,9}))?", text)):
        raise ValueError(f"{device!r} is not a device that Elbowroom knows; give {_FORMS}")
    return DeviceName(True, int(match[2]) if match[2] else None) if match[1] == "cuda" else DeviceName(False)


def check_exists(ordinal: int, count: int, remark: str = "") -> None:
    if ordinal >= count:
        last = f" to cuda:{count - 1}" if count > 1 else ""
        raise ValueError(f"there is no cuda:{ordinal}; this process sees only cuda:0{last}{remark}")


def _as_text(device: object) -> str:
    if device is None or isinstance(device, str):
        return "cuda" if device is None else device
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return f"cuda:{device}"
    if isinstance(kind := getattr(device, "type", None), str):  # PyTorch
        return kind if (index := getattr(device, "index", None)) is None else f"{kind}:{index}"
    if isinstance(platform := getattr(device, "platform", None), str):  # JAX, whose `id` counts across hosts
        return f"cuda:{getattr(device, 'local_hardware_id', None)}" if platform == "gpu" else platform
    for name in ("id", "device_id"):  # CuPy and Numba; cuda.core
        if isinstance(ordinal := getattr(device, name, None), int):
            return f"cuda:{ordinal}"
    hint = "its .device" if hasattr(device, "device") else _FORMS
    raise TypeError(f"{type(device).__name__} is not a device; give {hint}")
