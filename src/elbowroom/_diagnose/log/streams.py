"""A log's bytes as UTF-8, a bounded piece at a time, however it was packed or encoded."""

from __future__ import annotations

import codecs
import importlib
import io
import itertools
import json
import re
import select
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK_BYTES = 1 << 19
_HEAD_BYTES = 4096
_PACKINGS = {"gzip": rb"\x1f\x8b\x08", "bz2": rb"BZh[1-9]1AY&SY", "lzma": rb"\xfd7zXZ\0"}
_OTHER_PACKINGS = {b"\x28\xb5\x2f\xfd": "zstd -dc", b"PK\x03\x04": "unzip -p", b"\x04\x22\x4d\x18": "lz4 -dc"}
# Not UTF-32 without a byte order mark: a log that was truncated while in use starts with NULs too.
_TRANSCODED = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")


class Unreadable(ValueError):
    """Its text says why, and what to do."""


class Source:
    """Iterate over it once. Afterwards, `damaged` says whether an archive ended early."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self.damaged = False

    def __iter__(self) -> Iterator[bytes]:
        head, chunks = peek(self._chunks())
        for magic, command in _OTHER_PACKINGS.items():
            if head.startswith(magic):
                raise Unreadable(f"it is packed in a way that is not read; pipe it through `{command}`")
        for module, magic in _PACKINGS.items():
            if re.match(magic, head):
                head, chunks = peek(self._unpacked(module, chunks))
                break
        if (encoding := json.detect_encoding(head)) not in _TRANSCODED:
            return chunks
        return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))

    def _chunks(self) -> Iterator[bytes]:
        while (chunk := self._file.read(CHUNK_BYTES)) != b"":
            if chunk:
                yield chunk
            else:  # another program has left our stdin non-blocking
                select.select([self._file], [], [])

    def _unpacked(self, name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            module = importlib.import_module(name)
        except ImportError:
            raise Unreadable(f"this Python has no {name} module; unpack the log first") from None
        anything = False
        try:
            with module.open(io.BufferedReader(_Joined(chunks))) as file:
                while chunk := file.read1(CHUNK_BYTES):
                    anything = True
                    yield chunk
        except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", EOFError)):
            # A job that was killed leaves its archive unfinished, and that log is the one to explain.
            if not anything:
                raise Unreadable("it is a damaged archive; get another copy") from None
            self.damaged = True


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        if count := self._current.readinto(buffer):
            return count
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.readinto(buffer)


def peek(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The start of a stream, and the whole stream still."""
    rest, head = iter(chunks), b""
    while len(head) < _HEAD_BYTES and (chunk := next(rest, None)) is not None:
        head += chunk
    return head[:_HEAD_BYTES], itertools.chain([head] if head else [], rest)
