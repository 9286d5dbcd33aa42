"""How long ago jobs ended, by a count of uptime that no setting of the wall clock can move."""

from __future__ import annotations

import os
import sqlite3
import time
from typing import NamedTuple

from elbowroom._governor.queue.store import Store
from elbowroom._platform import processes

_IS_DUE = "({0}.aged_from + coalesce({0}.keep_seconds, ?2) <= ?1 OR {0}.aged_from < ?3)"
_EXPIRED = f"""
    SELECT id, ticket FROM jobs AS job WHERE ended_at IS NOT NULL AND {_IS_DUE.format("job")} AND NOT EXISTS (
        SELECT 1 FROM jobs AS batch WHERE id = job.batch AND NOT coalesce({_IS_DUE.format("batch")}, 0)
    ) ORDER BY aged_from LIMIT ?4
"""


class Uptime(NamedTuple):
    boot: str
    seconds: float

    @classmethod
    def now(cls) -> Uptime:
        boot = (processes.identity(os.getpid()) or "").rpartition(":")[2]
        return cls(boot, time.clock_gettime(time.CLOCK_BOOTTIME))


class Ages:
    """Time counts from the first reading in each boot to the last, so an age is never too high."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def _count(self, now: Uptime) -> float:
        for boot, boot_seconds, count_seconds in self._store.query("SELECT * FROM uptime"):
            return float(count_seconds + (max(0, now.seconds - boot_seconds) if boot == now.boot else 0))
        return 0.0

    def _write(self, now: Uptime, *statements: tuple[str, tuple[object, ...]]) -> bool:
        reading = ("INSERT INTO uptime VALUES (?, ?, ?)", (*now, self._count(now)))
        return self._store.write(("DELETE FROM uptime", ()), reading, *statements)

    def note_endings(self, now: Uptime, most: int) -> list[float | None]:
        """Start the age of jobs that have ended since the last call. Return each one's own time to keep."""
        unaged = (
            "SELECT id FROM jobs WHERE ended_at IS NOT NULL AND aged_from IS NULL ORDER BY ended_at LIMIT ?"
        )
        keeps = {number: self._own_keep_seconds(number) for (number,) in self._store.query(unaged, most)}
        update, count = "UPDATE jobs SET aged_from = ?, keep_seconds = ? WHERE id = ?", self._count(now)
        updates = [(update, (count, seconds, number)) for number, seconds in keeps.items()]
        return list(keeps.values()) if updates and self._write(now, *updates) else []

    def _own_keep_seconds(self, number: int) -> float | None:
        """Return the submitter's ELBOWROOM_KEEP. A batch has that of its first job."""
        try:
            record = next(iter(self._store.members(number, 0, 1)), None) or self._store.get(number)
        except sqlite3.DatabaseError:  # a garbled record must not stop the governor
            return None
        return record.spec.keep_seconds if record else None

    def expired(
        self, now: Uptime, keep_seconds: float, most_kept: int, most: int
    ) -> list[tuple[int, str | None]]:
        """Return the ids and tickets of the jobs to remove. A batch's jobs stay for as long as it does."""
        self._write(now)
        oldest_kept = self._store.query(
            "SELECT aged_from FROM jobs WHERE ended_at IS NOT NULL ORDER BY aged_from DESC LIMIT 1 OFFSET ?",
            most_kept - 1,
        )
        surplus_before = oldest_kept[0][0] if oldest_kept else None
        rows = self._store.query(_EXPIRED, self._count(now), keep_seconds, surplus_before, most)
        return [(number, ticket) for number, ticket in rows]
