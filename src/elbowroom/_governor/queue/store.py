"""Jobs and footprints, in SQLite. docs/architecture.md describes the stored formats."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace

from elbowroom._base.errors import UserError
from elbowroom._core.estimates import REMEMBERED_RUNS
from elbowroom._governor.queue.store_format import MIGRATIONS, dump_spec, load_spec
from elbowroom._model import released_reasons
from elbowroom._model.reasons import Code, Reason, from_json, job_title, to_json
from elbowroom._model.spec import Footprint, Spec
from elbowroom._model.states import FAILED, JobKind, JobState
from elbowroom._protocol.schema import Result

ENDED_JOBS = 100  # how many `status` lists
_FIXED = ("id", "kind", "submitted_at")
_CHANGING = ("state", "peak_bytes", "exit_code", "started_at", "ended_at", "attempts")
_log = logging.getLogger(__name__)


@dataclass
class Record:
    spec: Spec
    owner: str  # the identity of the process that owns it; "" for a detached job that has not begun
    id: int = 0
    kind: JobKind = "job"
    state: JobState = "queued"
    reason: Reason | None = None
    gpus: dict[str, int] = field(default_factory=dict)
    peak_bytes: int | None = None
    exit_code: int | None = None
    submitted_at: float = field(default_factory=time.time)
    started_at: float | None = None  # of its latest attempt
    ended_at: float | None = None
    attempts: int = 0

    @property
    def title(self) -> Reason:
        title = job_title(self.id, self.spec.label, self.spec.name)
        return Reason(Code.BATCH, **title.fields) if self.kind == "batch" else title

    def result(self) -> Result:
        """Return how it ended. One that is no longer live, but has no end on record, counts as lost."""
        state = self.state if self.state in ("finished", "failed", "cancelled") else "lost"
        result = Result(state=state, reason=self.reason, exit_code=self.exit_code)
        return result | {"peak_bytes": self.peak_bytes, "attempts": self.attempts}

    @property
    def has_log(self) -> bool:
        spec = self.spec
        return self.kind == "job" and not spec.script and (spec.batch is not None or spec.ticket is not None)


def _reason(row: sqlite3.Row) -> Reason | None:
    """Return the row's reason. It keeps the words that it had when it was stored."""
    if row["reason_json"]:
        stored: Reason = json.loads(row["reason_json"], object_hook=from_json)
        return Reason(stored.code, **stored.fields | {"text": row["reason"]})
    return released_reasons.parse(row["reason"]) if row["reason"] else None


def _record(row: sqlite3.Row) -> Record:
    try:
        spec, plain = load_spec(row["spec"]), {name: row[name] for name in (*_FIXED, *_CHANGING)}
        return Record(spec, row["holder"], gpus=json.loads(row["cards"]), reason=_reason(row), **plain)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise sqlite3.DatabaseError(f"job {row['id']} cannot be read") from None


def _update(record: Record) -> tuple[str, tuple[object, ...]]:
    values = {name: getattr(record, name) for name in _CHANGING}
    values |= {"holder": record.owner, "cards": json.dumps(record.gpus), "spec": dump_spec(record.spec)}
    values["reason"] = record.reason and str(record.reason).encode(errors="replace").decode()
    values["reason_json"] = record.reason and json.dumps(record.reason, default=to_json)
    assignments = ", ".join(f"{name} = ?" for name in values)
    return f"UPDATE jobs SET {assignments} WHERE id = ?", (*values.values(), record.id)


class Store:
    def __init__(self, path: str, make_folders: Callable[[], None] = lambda: None) -> None:
        self._path, self._make_folders = path, make_folders
        self.notice: str | None = None
        self._unsaved: dict[int, Record] = {}  # while the disk is full, or more changes are to come
        self._open_groups = 0
        self._once_saved: list[Callable[[], None]] = []
        self.write_error = ""  # why the last write failed
        try:
            try:
                self._open()
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.OperationalError):  # locked, full or forbidden, but not damaged
                    raise
                self._set_aside(error)
                self._open()
        except (sqlite3.Error, OSError) as error:
            raise self._refusal(error) from None

    def _open(self) -> None:
        self._database = database = sqlite3.connect(self._path, timeout=5)
        database.row_factory = sqlite3.Row
        database.text_factory = lambda data: data.decode(errors="replace")
        # With an exclusive lock, the log needs no shared memory, which NFS lacks.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > max(MIGRATIONS):
            raise UserError(f"{self._path} is from a later Elbowroom; upgrade, or set another ELBOWROOM_HOME")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA secure_delete = ON")  # a removed job's command may hold a secret
        for number, script in MIGRATIONS.items():
            if number > version:
                database.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
        if (finding := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(finding.splitlines()[-1])
        # That checks the structure alone. A garbled record must not stop every governor from starting.
        self.unfinished()
        self.ended_jobs()

    def _set_aside(self, error: Exception) -> None:
        self._database.close()
        aside = f"{self._path}.damaged-{time.time():.0f}"
        for suffix in ("", "-wal"):
            if os.path.exists(self._path + suffix):
                os.rename(self._path + suffix, aside + suffix)
        self.notice = (
            f"the record of jobs was damaged ({error}); it is kept as {aside}, and begun anew."
            " Running jobs go on, but detached ones that had not started must be submitted again."
        )

    def _renew_if_deleted(self) -> None:
        """Make a new file with the live jobs and the ids, as SQLite would write on to the deleted one."""
        if os.path.exists(self._path):
            return
        self._make_folders()
        deleted = self._database
        live = deleted.execute("SELECT * FROM jobs WHERE ended_at IS NULL").fetchall()
        sequences = deleted.execute("SELECT * FROM sqlite_sequence").fetchall()
        try:
            self._open()
            with self._database as database:
                database.executemany("INSERT INTO sqlite_sequence VALUES (?, ?)", sequences)
                for row in live:
                    database.execute(f"INSERT INTO jobs VALUES ({', '.join('?' * len(row))})", row)
        except sqlite3.Error:
            self._database = deleted
            with contextlib.suppress(OSError):
                os.unlink(self._path)  # so that the next write tries again
            raise
        deleted.close()

    def _refusal(self, error: Exception) -> UserError:
        return UserError(
            f"cannot write {self._path}: {error}; make room there, or set another ELBOWROOM_HOME"
        )

    def close(self) -> None:
        self._flush()
        self._database.close()

    def highest_id(self) -> int:
        return int(self._database.execute("SELECT max(seq) FROM sqlite_sequence").fetchone()[0] or 0)

    def skip_ids(self, taken: Iterable[int]) -> None:
        """Give out only higher ids from now on. A new store must not reuse those of old logs or jobs."""
        if (highest := max(taken, default=0)) > self.highest_id():
            self.write(
                ("DELETE FROM sqlite_sequence", ()),
                ("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", (highest,)),
            )

    @contextlib.contextmanager
    def _transaction(self, *, durable: bool) -> Iterator[sqlite3.Connection]:
        """Open a transaction. A durable one waits until it, and all before it, are on the disk."""
        self._renew_if_deleted()
        self._database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        with self._database as database:
            yield database

    def add(self, records: Sequence[Record]) -> None:
        """Insert the records, and give each its id. Those after a batch become its jobs."""
        batch = None
        try:
            with self._transaction(durable=any(record.spec.ticket for record in records)) as database:
                for record in records:
                    record.spec = spec = replace(record.spec, batch=batch) if batch else record.spec
                    values = record.kind, dump_spec(spec), record.owner, record.state, record.submitted_at
                    cursor = database.execute(
                        "INSERT INTO jobs (kind, spec, holder, state, submitted_at, batch, ticket, cards)"
                        " VALUES (?, ?, ?, ?, ?, ?, ?, '{}')",
                        (*values, spec.batch, spec.ticket),
                    )
                    record.id = cursor.lastrowid or 0
                    batch = record.id if record.kind == "batch" else batch
        except sqlite3.Error as error:
            raise self._refusal(error) from None

    def save(self, record: Record, *, durable: bool = False) -> bool:
        """Return whether the record was written. If not, each later `save` tries again."""
        self._unsaved[record.id] = record
        return (durable or not self._open_groups) and self._flush(durable=durable)

    @contextlib.contextmanager
    def grouped(self, *, durable: bool = False) -> Iterator[None]:
        """Write all that is saved inside the block in one transaction, at its end."""
        self._open_groups += 1
        try:
            yield
        finally:
            self._open_groups -= 1
            if not self._open_groups:
                self._flush(durable=durable)

    def once_saved(self, action: Callable[[], None]) -> None:
        self._once_saved.append(action)
        if not self._unsaved:
            self._flush()

    def _flush(self, *, durable: bool = False) -> bool:
        if self._unsaved and not self.write(*map(_update, self._unsaved.values()), durable=durable):
            return False
        self._unsaved.clear()
        while self._once_saved:
            self._once_saved.pop()()
        return True

    def learn(self, key: str, footprint: Footprint) -> None:
        newest = "SELECT rowid FROM footprints WHERE key = ? ORDER BY rowid DESC LIMIT ?"
        self.write(
            ("INSERT INTO footprints VALUES (?, ?, ?, ?, ?, ?, ?)", (key, *astuple(footprint))),
            (
                f"DELETE FROM footprints WHERE key = ? AND rowid NOT IN ({newest})",
                (key, key, REMEMBERED_RUNS),
            ),
        )

    def trim_footprints(self, most: int) -> None:
        self.write(("DELETE FROM footprints WHERE rowid <= (SELECT max(rowid) FROM footprints) - ?", (most,)))

    def write(self, *statements: tuple[str, tuple[object, ...]], durable: bool = False) -> bool:
        """Run the statements, and return whether that worked. A full disk must not stop the governor."""
        try:
            with self._transaction(durable=durable) as database:
                for statement in statements:
                    database.execute(*statement)
        except (sqlite3.Error, UserError) as error:
            if (write_error := str(self._refusal(error))) != self.write_error:
                _log.error("%s", write_error)
            self.write_error = write_error
            return False
        return True

    def history(self, spec: Spec) -> dict[str, tuple[Footprint, ...]]:
        return {key: self.footprints(key) for key in (spec.exact_key, spec.family_key)}

    def footprints(self, key: str) -> tuple[Footprint, ...]:
        rows = self.query("SELECT * FROM footprints WHERE key = ? ORDER BY rowid", key)
        return tuple(Footprint(vram, ram, bool(done), *rest) for _, vram, ram, done, *rest in rows)

    def get(self, number: int) -> Record | None:
        return next(iter(self._select("id = ?", number)), None)

    def members(self, batch: int, above: int = 0, most: int = -1) -> list[Record]:
        return self._select("batch = ? AND id > ? ORDER BY id LIMIT ?", batch, above, most)

    def reruns(self, above: int) -> list[Record]:
        """Return the jobs with a higher id that `rerun` queued, oldest first."""
        return self._select("""id > ? AND spec GLOB '*"rerun_of": [1-9]*' ORDER BY id""", above)

    def states(self, batch: int) -> dict[int, JobState]:
        """Return the state of each job of a batch."""
        found = dict(
            sorted(map(tuple, self._database.execute("SELECT id, state FROM jobs WHERE batch = ?", (batch,))))
        )
        return found | {number: each.state for number, each in self._unsaved.items() if number in found}

    def count_failed(self, batch: int) -> int:
        rows = self.query("SELECT id FROM jobs WHERE batch = ? AND state IN (?, ?)", batch, *FAILED)
        unsaved = (each for each in self._unsaved.values() if each.spec.batch == batch)
        return len({row[0] for row in rows}.union(each.id for each in unsaved if each.state in FAILED))

    def unfinished_programs(self, script: Record) -> list[Record]:
        """Return the programs of a script's latest attempt that have failed or been cancelled."""
        condition = "batch IS ? AND state IN (?, ?, 'cancelled') AND submitted_at >= ? AND spec GLOB ?"
        is_its_own = f'*"script": {script.id}[,}}]*'
        found = self._select(condition, script.spec.batch, *FAILED, script.started_at, is_its_own)
        return sorted(found, key=lambda each: each.id)

    def with_ticket(self, ticket: str) -> Record | None:
        return next(iter(self._select("ticket = ? ORDER BY id LIMIT 1", ticket)), None)

    def tickets(self) -> set[str]:
        return {
            row[0] for row in self._database.execute("SELECT DISTINCT ticket FROM jobs WHERE ticket > ''")
        }

    def latest_submitted(self) -> Record | None:
        """Return the latest job, or the latest batch if that is later, and so has no jobs."""
        return next(iter(self._select("+kind != 'guest' ORDER BY id DESC LIMIT 1")), None)

    def latest(self, most: int, below: int | None, batch: int | None) -> list[Record]:
        condition = (
            "id < ?1 AND (?2 IS NULL OR +batch = ?2) AND id > coalesce(?2, 0) ORDER BY id DESC LIMIT ?3"
        )
        return self._select(condition, below or 1 << 62, batch, most)[::-1]

    def nested(self, most: int, below: int | None, above: int) -> list[Record]:
        """Return the latest jobs that were started inside another, oldest first."""
        is_nested = """(spec GLOB '*"parent": [1-9]*' OR spec GLOB '*"script": [1-9]*')"""
        condition = f"id < ? AND id > ? AND {is_nested} ORDER BY id DESC LIMIT ?"
        return self._select(condition, below or 1 << 62, above, most)[::-1]

    def unfinished(self) -> list[Record]:
        return self._select("ended_at IS NULL ORDER BY id")

    def ended_jobs(self) -> list[Record]:
        newest = "ended_at IS NOT NULL AND kind = 'job' ORDER BY ended_at DESC LIMIT ?"
        unsaved = [record for record in self._unsaved.values() if record.ended_at and record.kind == "job"]
        return self._select(newest, ENDED_JOBS) + unsaved

    def count_ended_standalone(self) -> int:
        query = "SELECT count(*) FROM jobs WHERE kind = 'guest' AND ended_at IS NOT NULL"
        return int(self._database.execute(query).fetchone()[0])

    def ended_batches(self, most: int) -> list[Record]:
        return self._select("kind = 'batch' AND ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?", most)

    def outcomes(self, since: float) -> dict[JobState, int]:
        query = "SELECT state, count(*) FROM jobs WHERE ended_at >= ? AND kind = 'job' GROUP BY state"
        return dict(self._database.execute(query, (since,)))

    def failures(self, since: float) -> list[Record]:
        failed = "ended_at >= ? AND kind = 'job' AND state IN ('failed', 'lost')"
        return self._select(f"{failed} ORDER BY ended_at DESC LIMIT ?", since, ENDED_JOBS)

    def remove(self, numbers: Iterable[int]) -> bool:
        return self.write(*(("DELETE FROM jobs WHERE id = ?", (number,)) for number in numbers))

    def query(self, statement: str, *values: object) -> list[sqlite3.Row]:
        return self._database.execute(statement, values).fetchall()

    def _select(self, condition: str, *values: object) -> list[Record]:
        rows = self._database.execute(f"SELECT * FROM jobs WHERE {condition}", values)
        return [self._unsaved.get(row["id"]) or _record(row) for row in rows]
