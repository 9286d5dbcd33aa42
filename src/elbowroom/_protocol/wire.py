"""The protocol's framing and limits: one JSON object a line, over a Unix socket.

A command sends `requests`. The governor sends one reply to each, and `notifications` at any time.
Only the governor validates messages, with msgspec. Commands never import that, so that they start quickly.
"""

import json
import os
import socket
import struct
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from elbowroom._model import reasons

VERSION = 4
MOST_JOBS = 50_000
MOST_COMMAND_CHARACTERS = 16 << 20  # of all live jobs
MOST_REQUEST_BYTES = 64 << 20
PAGE = 200  # records in one reply
TOO_LARGE = f"that is over the {MOST_REQUEST_BYTES >> 20} MiB that a governor takes at once; split it up"

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(kw_only_default=True)
    class _Fields: ...
else:
    _Fields = SimpleNamespace


class Message(_Fields):
    """A request or a notification. To mypy it is a dataclass; real ones would slow down `run`'s start."""

    kind: ClassVar[str]  # its name on the wire

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        cls.kind = kind or cls.__name__.lower()


def encode(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, separators=(",", ":"), default=reasons.to_json).encode() + b"\n"


class Decoder:
    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def pending_bytes(self) -> int:
        return len(self._partial)

    def feed(self, data: bytes) -> list[Any]:
        """Return the JSON value of each line that `data` completes."""
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line, object_hook=reasons.from_json) for line in lines]


def peer_pid(connection: socket.socket) -> int | None:
    """Return the pid at the other end, or None if that process is another user's."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(pid) if uid == os.geteuid() else None
