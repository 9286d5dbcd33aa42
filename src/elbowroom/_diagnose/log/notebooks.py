"""Extracts a notebook's outputs as a log. Its cells' sources are left out, since they may quote any error."""

from __future__ import annotations

import re
from collections.abc import Iterator

_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:cells|nbformat|nbformat_minor|metadata|worksheets)"\s*:')
_SOURCE = re.compile(rb'"source"\s{0,9}:\s{0,9}(?=["\[])')
_STRING = rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
_ONE_STRING = re.compile(_STRING)
_STRINGS = re.compile(rb"[\s,]*(?:%b[\s,]*){0,1000}" % _STRING)
# A notebook may be saved as one line. This parts its strings without changing any line's number.
_BETWEEN_STRINGS = re.compile(rb'", ?"|": ?\["')
_LINE_SEPARATOR = '"\u2028"'.encode()
_LONGEST_LINE = 1 << 20


def is_notebook(head: bytes) -> bool:
    return _START.match(head) is not None


def outputs(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the same lines, with the sources blank. The JSON is not parsed: it may be huge or cut short."""
    in_list = False
    for text in _whole_lines(chunks):
        kept, at = [], 0
        while at < len(text):
            if in_list:
                match = _STRINGS.match(text, at)
                end = match.end() if match else at
                in_list = end == len(text) or (end > at and text.startswith(b'"', end))
            elif source := _SOURCE.search(text, at):
                kept.append(text[at : source.end()])
                at = source.end()
                string = _ONE_STRING.match(text, at)
                end, in_list = (string.end(), False) if string else (at + 1, True)
            else:
                kept.append(text[at:])
                break
            kept.append(b"\n" * text.count(b"\n", at, end))
            at = end
        yield _BETWEEN_STRINGS.sub(_LINE_SEPARATOR, b"".join(kept).replace(rb"\u001b", b"\x1b"))


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        rest += chunk
        end = len(rest) if len(rest) > _LONGEST_LINE else rest.rfind(b"\n") + 1
        yield rest[:end]
        rest = rest[end:]
    yield rest
