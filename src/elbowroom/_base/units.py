"""Parses sizes, durations and lists of GPUs."""

import math
import re
from typing import NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._base.suggestions import shown

MAX_GPUS = 16

_MAX_CHARACTERS = 200
MOST_OVERFLOW_PERCENT = 6400  # of the GPU, as LARGEST_GUESS in native/shim/overflow/fallback.c
_MAX_BYTES = 1 << 50
_MAX_GPU_BYTES = 1 << 44  # as in native/simulator/common/gpus.c
# Timers overflow on far larger values, and nobody means them.
_MAX_SECONDS = 3650 * 86400
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_BYTES = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms"),
        (1.0, "s sec secs second seconds"),
        (60.0, "m min mins minute minutes"),
        (3600.0, "h hr hrs hour hours"),
        (86400.0, "d day days"),
    )
    for name in names.split()
}


class Size(NamedTuple):
    """An amount of memory: either bytes, or a fraction of a GPU's or the host's total."""

    bytes: int = 0
    fraction: float = 0.0


def is_bare_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text) is not None


def parse_size(text: str, most_percent: int = 100) -> Size:
    """Read `20G`, `0.5 GiB`, `512m` or `50%`. Every unit is binary, as in nvidia-smi."""
    plain = _quantity(text, "size", "20G, 512M or 50%")
    if is_bare_number(plain) and float(plain) > 0:
        raise UserError(f"{shown(text)} is ambiguous without a unit; write {plain}M or {plain}G")
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])i?b?|%)?", plain)
    if not match:
        raise UserError(f"{shown(text)} is not a size; write it like 20G, 512M or 50%")
    number, unit = float(match[1]), match[2]
    size = Size(bytes=round(number * _BYTES[unit])) if unit else Size(fraction=number / 100)
    if size == Size():
        raise UserError(f"{shown(text)} is no memory at all; give a size above zero, like 512M")
    if size.fraction > most_percent / 100:
        raise UserError(f"{shown(text)} is too much; give at most {most_percent}%")
    if size.bytes > _MAX_BYTES:
        raise UserError(f"{shown(text)} is more memory than any machine has; check the unit")
    return size


def size_argument(name: str, value: object, least_bytes: int = 1, most_percent: int = 100) -> Size:
    """Read a size that a program has passed: a number of bytes, or a text for `parse_size`."""
    import numbers

    if isinstance(value, str):
        try:
            return parse_size(value, most_percent)
        except UserError as why:
            raise ValueError(f"{name}: {why}") from None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f'{name} must be a number of bytes, or a size such as "2G", not {value!r}')
    if not least_bytes <= float(value) < float("inf") or 0 < float(value) < 1:
        raise ValueError(
            f'{name}={value!r} is not a usable number of bytes; give a size such as "2G" or "50%"'
        )
    return Size(bytes=int(float(value)))


def parse_duration(text: str, *, of_days: bool = False) -> float:
    """Read `90s`, `10m`, `1h30m` or `never` as seconds. With `of_days`, errors advise days instead."""
    examples, limit = (
        ("12h or 7d", "3650d") if of_days else ("90s, 10m, 1h30m or never", "never for no limit")
    )
    plain = _quantity(text, "duration", examples)
    if plain == "never":
        return math.inf
    if is_bare_number(plain):
        if float(plain) == 0:
            return 0.0
        choices = f"{plain}h or {plain}d" if of_days else f"{plain}s, {plain}m or {plain}h"
        raise UserError(f"{shown(text)} is ambiguous without a unit; write {choices}")
    part = rf"({_NUMBER}) ?([a-z]+) ?"
    parts = [(float(number), _SECONDS.get(unit, 0.0)) for number, unit in re.findall(part, plain)]
    units = [unit for _, unit in parts]
    # Units must descend: `1m30m` is a typo for something else.
    if not re.fullmatch(f"(?:{part})+", plain) or 0 in units or units != sorted(set(units), reverse=True):
        raise UserError(f"{shown(text)} is not a duration; write it like {examples}")
    seconds = sum(number * unit for number, unit in parts)
    if seconds > _MAX_SECONDS:
        raise UserError(f"{shown(text)} is over ten years; write {limit}")
    return seconds


def parse_gpus(text: str) -> tuple[int, ...]:
    """Read `2x8G,4G` as the bytes of each simulated GPU."""
    gpus: list[int] = []
    for group in text.lower().split(","):
        match = re.fullmatch(r"\s*(?:([0-9]{1,9})\s*x)?([^x%]+[kmgtib])\s*", group)
        if not match:
            raise UserError(f"{shown(text)} is not a list of GPUs; write it like 8G, 2x8G or 8G,4G")
        count = int(match[1] or 1)
        if not 1 <= count <= MAX_GPUS - len(gpus):
            raise UserError(f"{shown(text)} asks for too many GPUs or none; give 1 to {MAX_GPUS}")
        gpus += [parse_size(match[2]).bytes] * count
        if gpus[-1] > _MAX_GPU_BYTES:
            raise UserError(f"{shown(text)} has a GPU larger than can be simulated; give at most 16T")
    return tuple(gpus)


def parse_devices(text: str) -> tuple[int, ...]:
    """Read `0,2` as GPU numbers, in the order given."""
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,4}", word) for word in words):
        raise UserError(f"{shown(text)} is not a list of GPUs; give their numbers in nvidia-smi, like 0,2")
    devices = tuple(map(int, words))
    if len(set(devices)) < len(devices):
        raise UserError(f"{shown(text)} names a GPU twice; list each once")
    return devices


def _quantity(text: str, kind: str, examples: str) -> str:
    """Normalise case and spacing, and refuse the mistakes that sizes and durations have in common."""
    if len(text) > _MAX_CHARACTERS:
        raise UserError(f"{shown(text)} is too long to be a {kind}; write it like {examples}")
    plain = " ".join(text.lower().split())
    if re.match(r"-[0-9.]", plain):
        raise UserError(f"{shown(text)} is negative; write a {kind} like {examples}")
    if re.search("[0-9],[0-9]", plain):
        raise UserError(f"{shown(text)} has an ambiguous comma; use a point for decimals, and no separators")
    return plain
