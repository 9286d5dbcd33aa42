"""Picks the passages of a log that are worth reading closely, in bounded memory and linear time.

The start and the end are always kept. From the middle, it keeps what surrounds the first few appearances of
each known phrase. Phrases are sought among the letters alone, so wrapping and colour cannot hide them.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from elbowroom._diagnose.log.phrase_search import PhraseSearch, letters

PIECE_BYTES = 2048
BLOCK_BYTES = 128 * PIECE_BYTES
APPEARANCES = 12
_PIECES_BEFORE, _PIECES_AFTER = 6, 2  # a traceback comes before its error
_BUDGET = 4 << 20  # bytes. Beyond it only a new phrase is kept, with little around it; at twice that, none
_LINE_COST = 100


class Passage(NamedTuple):
    first_line: int
    text: bytes


class Excerpt(NamedTuple):
    passages: list[Passage]
    is_whole: bool


class Prefilter:
    def __init__(self, search: PhraseSearch) -> None:
        self._phrases = search
        self._cost = 0
        self._kept: dict[int, Passage] = {}  # by the piece's index in the log
        self._appearances: Counter[bytes] = Counter()

    def select(self, chunks: Iterable[bytes]) -> Excerpt:
        overlap = (_PIECES_BEFORE + _PIECES_AFTER) * PIECE_BYTES
        window = previous = _Window(b"", 0, 1)
        for block in _blocks(chunks):
            previous, window = window, window.advanced(block, overlap)
            if previous.text:
                self._search(window)
            else:
                self._keep(window, 0, sys.maxsize)
        self._keep(previous, 0, sys.maxsize)
        self._keep(window, 0, sys.maxsize)
        passages = list(self._passages())
        return Excerpt(passages, is_whole=len(passages) <= 1)

    def _search(self, window: _Window) -> None:
        text = letters(window.text)
        ends: list[int] = []
        for phrase in self._phrases.find(text, self._is_wanted):
            at = 0
            while self._is_wanted(phrase) and (at := text.find(phrase, at)) >= 0:
                ends = ends or list(accumulate(len(letters(piece)) for piece in window.pieces()))
                piece = bisect_right(ends, at)
                at = ends[piece]
                # The edges are in the windows on either side too, where they have their surroundings.
                if _PIECES_BEFORE <= piece < len(ends) - _PIECES_AFTER:
                    self._appearances[phrase] += 1
                    before, after = (_PIECES_BEFORE, _PIECES_AFTER) if self._cost < _BUDGET else (0, 1)
                    self._cost += self._keep(window, piece - before, piece + after + 1)

    def _is_wanted(self, phrase: bytes) -> bool:
        most = APPEARANCES if self._cost < _BUDGET else 1 if self._cost < 2 * _BUDGET else 0
        return self._appearances[phrase] < most

    def _keep(self, window: _Window, start: int, stop: int) -> int:
        """Keep a range of the window's pieces, and return what they add to the cost of the analysis."""
        line, cost = window.first_line + window.text.count(b"\n", 0, start * PIECE_BYTES), 0
        for index, piece in enumerate(window.pieces(start, stop), window.first_piece + start):
            lines = piece.count(b"\n")
            cost += 0 if index in self._kept else len(piece) + (lines + piece.count(b"\r")) * _LINE_COST
            self._kept[index] = Passage(line, piece)
            line += lines
        return cost

    def _passages(self) -> Iterator[Passage]:
        last = max(self._kept, default=0)
        for index in sorted(self._kept):
            if index - 1 not in self._kept:
                end = index
                while end in self._kept:
                    end += 1
                text = b"".join(self._kept[each].text for each in range(index, end))
                line = self._kept[index].first_line
                # Half of a harmless message can look like a failure.
                if index and (cut := text.find(b"\n", 0, PIECE_BYTES // 2) + 1):
                    text, line = text[cut:], line + 1
                if end <= last and (cut := text.rfind(b"\n", -PIECE_BYTES // 2) + 1):
                    text = text[:cut]
                yield Passage(line, text)


class _Window(NamedTuple):
    text: bytes
    first_piece: int
    first_line: int

    def advanced(self, block: bytes, overlap: int) -> _Window:
        gone = max(len(self.text) - overlap, 0)
        line = self.first_line + self.text.count(b"\n", 0, gone)
        return _Window(self.text[gone:] + block, self.first_piece + gone // PIECE_BYTES, line)

    def pieces(self, start: int = 0, stop: int = sys.maxsize) -> Iterator[bytes]:
        offsets = range(0, len(self.text), PIECE_BYTES)[start:stop]
        return (self.text[at : at + PIECE_BYTES] for at in offsets)


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    waiting = bytearray()
    for chunk in chunks:
        waiting += chunk
        while len(waiting) >= BLOCK_BYTES:
            yield bytes(waiting[:BLOCK_BYTES])
            del waiting[:BLOCK_BYTES]
    if waiting:
        yield bytes(waiting)
