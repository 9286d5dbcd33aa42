"""The governor's end of a command's connection. The command may be stopped, so nothing here blocks."""

from __future__ import annotations

import select
import socket

from elbowroom._platform import processes
from elbowroom._protocol import wire
from elbowroom._protocol.notifications import Notification

_MOST_UNSENT_BYTES = 256 << 20  # more than any reply


class Connection:
    def __init__(self, connection: socket.socket, pid: int) -> None:
        connection.setblocking(False)
        self.socket, self.pid = connection, pid
        self.identity = processes.identity(pid) or ""
        self.gone = False
        self.unsent = bytearray()
        self.watches: set[int] = set()
        self._decoder = wire.Decoder()

    def receive(self) -> list[object]:
        try:
            data = self.socket.recv(1 << 20)
            self.gone |= not data
            messages = self._decoder.feed(data)
        except BlockingIOError:
            return []
        except (OSError, ValueError, RecursionError):
            self.gone = True
            return []
        if self._decoder.pending_bytes > wire.MOST_REQUEST_BYTES:
            self.send("reply", {"refused": wire.TOO_LARGE})
            self.flush()
            self.gone = True
        return messages

    def has_hung_up(self) -> bool:
        """Return whether the command has closed its end, even if messages from it are still unread."""
        poller = select.poll()
        poller.register(self.socket, select.POLLHUP)
        return bool(poller.poll(0))

    def notify(self, notification: Notification) -> None:
        self.send(notification.kind, vars(notification))

    def send(self, kind: str, fields: dict[str, object]) -> None:
        self.unsent += wire.encode({"kind": kind, **fields})
        self.gone |= len(self.unsent) > _MOST_UNSENT_BYTES  # it will connect again when it wakes

    def flush(self) -> None:
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # it has gone, but its last requests are still to be read
