"""What a job may ask for, wherever it was written: a flag, a variable, a settings file or a job file."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._base.suggestions import shown, suggestion
from elbowroom._base.units import Size, parse_devices, parse_duration, parse_size

MAX_LABEL_CHARACTERS = 200


class Options(NamedTuple):
    vram: Size | None = None
    ram: Size | None = None
    num_gpus: int | None = None
    devices: tuple[int, ...] | None = None
    alone: bool = False
    share: bool = False
    service: bool = False
    label: str | None = None
    timeout: float = math.inf
    max_wait: float = math.inf
    allow_duplicate: bool = False
    idle_after: float = 300.0
    restartable: bool = False
    priority: int = 0
    after: tuple[int, ...] = ()
    debug: bool = False
    sanitize: bool = False


SWITCHES = frozenset(name for name, default in Options._field_defaults.items() if default is False)
_ONLY_WITH_GPUS = ("vram", "devices", "alone")


def with_values(options: Options, values: Mapping[str, str | bool | int], source: str) -> Options:
    """Parse raw values, keyed by field name, over `options`. Errors start with `source`."""
    prefix = f"{source}: " if source else ""
    return overlay(options, values, lambda name: prefix + name.replace("_", "-"))


def overlay(options: Options, values: Mapping[str, str | bool | int], place: Callable[[str], str]) -> Options:
    """As `with_values`, for a source that has its own way to name each field's `place`."""
    parsed: dict[str, Any] = {}
    for name, value in values.items():
        if name not in _PARSERS:
            raise UserError(f"{place(name)}: no such option; {suggestion(name, _PARSERS)}")
        try:
            parsed[name] = _PARSERS[name](str(value))
        except UserError as refusal:
            raise UserError(f"{place(name)}: {refusal}") from None
    if parsed.get("num_gpus") == 0:
        # A weaker source's defaults for GPU jobs must not make a job without GPUs contradict itself.
        parsed = {name: Options._field_defaults[name] for name in _ONLY_WITH_GPUS} | parsed
    return options._replace(**parsed)


def check(options: Options) -> None:
    """Refuse options that contradict each other, or that no job could meet."""
    if options.num_gpus == 0:
        for name in _ONLY_WITH_GPUS:
            if getattr(options, name):
                raise UserError(f"--{name} needs a GPU, but --num-gpus is 0; drop one of the two")
    if options.devices and options.num_gpus and options.num_gpus > len(options.devices):
        raise UserError(
            f"--num-gpus {options.num_gpus} is more than the {len(options.devices)} that "
            f"--devices {','.join(map(str, options.devices))} lists; list more, or ask for fewer"
        )
    if options.timeout == 0:
        raise UserError("--timeout 0 would stop the job as it starts; give a longer time, or never")


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,4}", text.strip()):
        raise UserError(f"{shown(text)} is not a number of GPUs; give a whole number, like 0, 1 or 2")
    return int(text)


def _parse_priority(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", text.strip()):
        raise UserError(f"{shown(text)} is not a priority; give a whole number, like 10 or -1")
    return int(text)


def parse_id(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,17}", text.strip()):
        raise UserError(f"{shown(text)} is not a job's id; give its number, as in `elbowroom status`")
    return int(text)


def _parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word in ("0", "false", "no", "off"):
        return False
    raise UserError(f"{shown(text)} is neither on nor off; write true or false")


def _parse_label(text: str) -> str | None:
    if len(text) > MAX_LABEL_CHARACTERS:
        raise UserError(f"{shown(text)} has {len(text)} characters; use at most {MAX_LABEL_CHARACTERS}")
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise UserError(f"{shown(text)} has a control character; use one line of plain text")
    if re.search(r"[\ud800-\udfff]", text):
        raise UserError(f"{shown(text)} has bytes that are not UTF-8; write it in UTF-8 or ASCII")
    return text.strip() or None


_PARSERS: dict[str, Callable[[str], object]] = {
    "vram": parse_size,
    "ram": parse_size,
    "num_gpus": _parse_count,
    "devices": parse_devices,
    "alone": _parse_switch,
    "share": _parse_switch,
    "service": _parse_switch,
    "label": _parse_label,
    "timeout": parse_duration,
    "max_wait": parse_duration,
    "allow_duplicate": _parse_switch,
    "idle_after": parse_duration,
    "restartable": _parse_switch,
    "priority": _parse_priority,
    "after": lambda text: tuple(map(parse_id, text.split(","))),
    "debug": _parse_switch,
    "sanitize": _parse_switch,
}
