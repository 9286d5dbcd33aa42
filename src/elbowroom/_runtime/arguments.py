"""Reads and replaces one named argument of a call, however it was passed. Pure."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

_Kind = inspect.Parameter


class Arguments(NamedTuple):
    positional: tuple[Any, ...]
    named: dict[str, Any]

    def items(self) -> list[tuple[int | str, Any]]:
        """Return each argument with its position or keyword."""
        return [*enumerate(self.positional), *self.named.items()]


def name_of(function: object) -> str:
    name: str = getattr(function, "__qualname__", type(function).__name__)
    return name.rpartition("<locals>.")[2]


class SizeParameter:
    def __init__(self, function: Callable[..., object], name: str) -> None:
        self.name, self._owner = name, name_of(function)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # compiled, with no signature: a keyword is all that can be recognised
            parameters = [_Kind("named", _Kind.VAR_KEYWORD)]
        single = {
            each.name: each
            for each in parameters
            if each.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
        }
        if name not in single and not any(each.kind is _Kind.VAR_KEYWORD for each in parameters):
            raise TypeError(
                f"{self._owner}() has no parameter {name!r} to shrink; it has {', '.join(single) or 'none'}"
            )
        self._parameter = single.get(name) or _Kind(name, _Kind.KEYWORD_ONLY)
        self._index = None if self._parameter.kind is _Kind.KEYWORD_ONLY else list(single).index(name)
        self._defaults = tuple(each.default for each in parameters)

    def read(self, arguments: Arguments) -> int:
        if self._index is not None and self._index < len(arguments.positional):
            value = arguments.positional[self._index]
        elif self._parameter.kind is _Kind.POSITIONAL_ONLY:
            value = self._parameter.default
        else:
            value = arguments.named.get(self.name, self._parameter.default)
        if value is _Kind.empty:
            raise TypeError(f"{self._owner}() was called without {self.name!r}, which retry_on_oom shrinks")
        rule = f"retry_on_oom shrinks {self._owner}()'s {self.name!r}, so it must be"
        try:
            size = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"{rule} an integer, not {type(value).__name__}") from None
        if size < 1:
            raise ValueError(f"{rule} at least 1, not {size}")
        return size

    def replace(self, arguments: Arguments, size: int) -> Arguments:
        given, index = arguments.positional, self._index
        if index is not None and (index < len(given) or self._parameter.kind is _Kind.POSITIONAL_ONLY):
            before = given[:index] + self._defaults[len(given) : index]
            return Arguments((*before, size, *given[index + 1 :]), arguments.named)
        return Arguments(given, arguments.named | {self.name: size})
