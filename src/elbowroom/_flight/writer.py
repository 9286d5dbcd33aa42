"""Appends to timelines, and keeps each under a size limit. On a full disk, entries are dropped."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Sequence

from elbowroom._flight import timeline
from elbowroom._flight.downsample import downsample
from elbowroom._flight.timeline import Began, Entry

MOST_BYTES = 256 << 10
SYNC_SECONDS = 3.0


class Writer:
    def __init__(self) -> None:
        self._unsynced: set[str] = set()
        self._has_unsynced = threading.Event()
        threading.Thread(target=self._keep_syncing, name="flight-sync", daemon=True).start()

    def begin(self, folder: str, began: Began) -> None:
        """Start a job's timeline. One that is adopted or run again continues the timeline that it has."""
        if earlier := timeline.read(folder).began:
            if earlier.submitted_at == began.submitted_at:
                return
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        self.append(folder, [began])

    def append(self, folder: str, entries: Sequence[Entry]) -> None:
        path = f"{folder}/{timeline.FILE}"
        with contextlib.suppress(OSError):
            with open(path, "ab", buffering=0) as file:
                file.write(timeline.encode(entries))
                is_full = file.tell() > MOST_BYTES
            self._unsynced.add(folder)
            self._has_unsynced.set()
            if is_full:
                _replace(path, timeline.encode(downsample(timeline.read(folder).entries, MOST_BYTES // 2)))

    def finish(self, folder: str) -> None:
        """Stop syncing the record of a job that has ended."""
        self._unsynced.discard(folder)

    def _keep_syncing(self) -> None:
        """Sync changed records every few seconds. It runs on a thread, since a busy disk can take seconds."""
        while self._has_unsynced.wait():
            time.sleep(SYNC_SECONDS)
            self._has_unsynced.clear()
            for folder in self._unsynced.copy():
                self._unsynced.discard(folder)
                with contextlib.suppress(OSError):  # the job's own notes too
                    for name in (*os.listdir(folder), ".", ".."):
                        _sync(f"{folder}/{name}")


def _replace(path: str, data: bytes) -> None:
    with open(f"{path}.new", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # or a reboot could leave neither the old nor the new
    os.replace(f"{path}.new", path)


def _sync(path: str) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
