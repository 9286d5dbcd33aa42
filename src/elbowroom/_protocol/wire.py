"""The governor's protocol: one JSON object a line, over a Unix socket.

To the governor:
  submit    jobs, as `intake` takes them; all are accepted, or none
  check     the refusals that `submit` would bring
  survivors the jobs in a directory that have outlived their batch
  batch     asks for a batch's id
  keep      the jobs and the batch that this process answers for; the first message to a new governor
  begin     a detached job's supervisor asks for leave to run it
  background a job's command has ended, and its other processes have not; asks how they use the GPU
  ended     a job's outcome
  withdraw  jobs that their command will not start
  again     a job has been ended at our wish, and is to be queued again
  park, unpark, whereabouts: of one job. summon: unpark for all
  cancel, watch, logs, origin, rerun: for the queue's verbs
  status, overview, records: what is shown
  cluster   see `cluster`
  shutdown, handover

From it, besides one `reply` to each of those:
  start     a job may run, on these GPUs. It is sent again after each `keep`
  state     a job's state or reason has changed
  tell      something that a job's user should hear
  again     end this job, to run it again
  cancel    end this job or batch, for good
  over      a job has ended, or will never start
  closing   end your jobs, and start no other governor
"""

import json
import os
import socket
import struct
from typing import Any

VERSION = 3
MOST_JOBS = 50_000
MOST_COMMAND_CHARACTERS = 16 << 20  # of all live jobs
MOST_REQUEST_BYTES = 64 << 20
PAGE = 200  # records in one reply
TOO_LARGE = f"that is over the {MOST_REQUEST_BYTES >> 20} MiB that a governor takes at once; split it up"
Message = dict[str, Any]


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Decoder:
    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def pending_bytes(self) -> int:
        return len(self._partial)

    def feed(self, data: bytes) -> list[Message]:
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]


def peer_pid(connection: socket.socket) -> int | None:
    """None if the peer is another user's."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(pid) if uid == os.geteuid() else None
