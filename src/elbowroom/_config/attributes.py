"""The `[vram=18G gpus=2]` block that may lead a line of a job file. Every block of gpusched's is valid."""

import re
from typing import NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._base.suggestions import field_name, shown, suggestion
from elbowroom._base.units import is_bare_number
from elbowroom._config.options import SWITCH, TABLE, Options, check, with_values

_NAMES = (*TABLE, "gpus", "cancel")
# No CUDA context is this small, so the writer probably meant GiB.
_SUSPICIOUS_MIB = 200
_BLOCK = r"""\[((?:[^]"']|"[^"]*"|'[^']*')*)\]\s*"""
_ATTRIBUTE = r"""(?x)
    ([^\s=,]+)
    (?: \s*=\s* (?: "([^"]*)" | '([^']*)' | (
        [0-9.]+ \s+ (?i:[kmgt]i?b?|[shd%]) (?![^\s,])  # a number, a space and a unit
        | (?<==) \S+                                   # anything, straight after the sign
        | [^\s=]* (?!\S)                               # after a space, anything but the next attribute
    )))?
    [\s,]*
"""


class Block(NamedTuple):
    command: str
    values: dict[str, str | bool | int]
    notes: tuple[str, ...] = ()
    cancelled: bool = False


def split_block(text: str) -> Block:
    """Separate a line's attributes from its command, and check them."""
    if not _starts_with_block(text):
        return Block(text, {})
    match = re.match(_BLOCK, text)
    if not match:
        raise UserError(f"the options in {shown(text)} never end; close them with ]")
    written, command = _attributes(match[1]), text[match.end() :]
    if "cancel" in written:
        if written["cancel"] is not None:
            raise UserError(f"cancel takes no value, but has {shown(written['cancel'])}; write [cancel]")
        return Block("", {}, ("marked [cancel], so it is not run",), cancelled=True)
    if not command or command.startswith("#"):
        raise UserError(f"no command follows {shown(match[0].strip())}; put it on the same line")
    if _starts_with_block(command):
        raise UserError(f"{shown(text)} has two blocks of options; put them all in one pair of brackets")

    values: dict[str, str | bool | int] = {}
    notes = []
    for name, value in written.items():
        if value is None:
            if name not in TABLE or TABLE[name].syntax is not SWITCH:
                raise UserError(f"{name} has no value; write {name}=VALUE")
            values[name] = True
        elif TABLE[name].bare_unit and is_bare_number(value):
            values[name] = value + TABLE[name].bare_unit
            if name == "vram" and float(value) < _SUSPICIOUS_MIB:
                notes.append(f"vram={value} is read as {value} MiB; write vram={value}G for GiB")
        else:
            values[name] = value
    check(with_values(Options(), values))
    return Block(command, values, tuple(notes))


def _starts_with_block(text: str) -> bool:
    if not text.startswith("[") or text.startswith("[["):
        return False
    if not text[1:2].isspace():
        return True
    # After a space it may be the shell's `[` command, whose result is only of use before an operator.
    if re.match(r"[^]]*\s\]\s*[&|;]", text):
        return False
    first = re.match(r"\[\s+(?:\]|([A-Za-z][\w-]*)(=?))", text)
    return first is not None and (not first[1] or bool(first[2]) or field_name(first[1]) in _NAMES)


def _attributes(block: str) -> dict[str, str | None]:
    """Return each attribute's value by field name, or None if it has none. The last of a name wins."""
    written: dict[str, str | None] = {}
    block = block.strip()
    pattern = re.compile(_ATTRIBUTE)
    at = 0
    while at < len(block):
        match = pattern.match(block, at)
        if not match:
            raise UserError(f"cannot read the options in {shown(block)}; write them like [vram=18G gpus=2]")
        key, double_quoted, single_quoted, plain = match.groups()
        name = field_name(key)
        if name not in _NAMES:
            raise UserError(f"{shown(key)} is not an option; {suggestion(name, _NAMES)}")
        quoted = single_quoted if double_quoted is None else double_quoted
        written["num_gpus" if name == "gpus" else name] = quoted if plain is None else plain.rstrip(",")
        at = match.end()
    return written
