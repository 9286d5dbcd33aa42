"""Which lines have finished, for `batch --resume`.

It is a file of its own, and not in a governor's store, because a batch is often resumed on another host or
in another Slurm allocation. There is one for each working directory, and it is only ever appended to.
Its lines are `begun HASH` and `finished HASH`, in the order of events.
"""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from elbowroom._base.errors import UserError
from elbowroom._base.messages import say
from elbowroom._core.queue.resume import Need, Redo
from elbowroom._jobs.batch.line_inputs import inputs_of

if TYPE_CHECKING:
    from elbowroom._jobs.batch.source import Entry


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class Journal:
    def __init__(self, shared: str, directory: str, environ: Mapping[str, str], *, resume: bool) -> None:
        self._path = f"{shared}/finished/{_digest(directory)}.v1"
        self._directory, self._environ, self._resume = directory, environ, resume
        self._finished: dict[str, list[int]] = {}  # by key: where in the file its unused runs are recorded
        self._redo = Redo()
        self._begun: set[str] = set()

    def _key(self, text: str, command: str) -> str:
        """Return the hash by which a line is known. No value of a variable is stored but through that."""
        inputs = inputs_of(command, self._directory, self._environ)
        return _digest(f"{text}\0{inputs!a}" if inputs else text)

    def read(self) -> None:
        try:
            with open(self._path, errors="replace") as file:
                for rank, line in enumerate(file):
                    word, _, key = line.strip().partition(" ")
                    if word == "finished":
                        self._finished.setdefault(key, []).append(rank)
                    elif word == "begun":
                        self._finished.pop(key, None)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise UserError(
                f"cannot read {self._path}: {error.strerror}; mend that, or leave out --resume"
            ) from None

    def needs(self, entries: Sequence[Entry]) -> list[Need]:
        """Return what each of the batch's next lines needs. Equal lines share their latest runs, one each."""
        if not self._resume:
            return [Need.RUN] * len(entries)
        keys = [self._key(entry.line.text, entry.line.command) for entry in entries]
        ranks = {}
        for key, count in Counter(keys).items():
            runs = self._finished.get(key, [])
            ranks[key] = iter(runs[-count:])
            del runs[-count:]
        lines = ((entry.stage, next(ranks[key], None)) for entry, key in zip(entries, keys, strict=True))
        return list(self._redo.needs(lines))

    def to_run(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return those of the batch's next lines that are not skipped."""
        needs = self.needs(entries)
        return [entry for entry, need in zip(entries, needs, strict=True) if need is not Need.NOTHING]

    def begin(self, lines: Iterable[Sequence[str]], warn: Callable[[str], None] = say) -> None:
        """Record lines as begun, so that their earlier runs stop counting. With --resume, those still count.

        Each line is its text and its command.
        """
        if self._resume:
            return
        if new := {self._key(*line) for line in lines} - self._begun:
            self._begun |= new
            self._append("begun", new, warn)

    def on_success(self, text: str, command: str, warn: Callable[[str], None] = say) -> Callable[[], None]:
        """Return what records a line as finished. Call this as it starts: its scripts may change later."""
        key = self._key(text, command)
        return lambda: self._append("finished", [key], warn)

    def _append(self, word: str, keys: Iterable[str], warn: Callable[[str], None]) -> None:
        try:
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            with open(self._path, "ab", buffering=0) as file:
                # The newline comes first, so that a record which was cut short spoils no other.
                file.write("".join(f"\n{word} {key}" for key in keys).encode())
        except OSError as error:
            warn(f"cannot write {self._path}: {error.strerror}; --resume will be out of date")
