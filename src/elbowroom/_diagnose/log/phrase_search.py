"""Finds any of a thousand phrases in one pass, at a cost that no text can raise by much.

A search for each would take minutes a gigabyte, and so would one regular expression for all. So the text is
cut into 8-byte words. A phrase of 15 letters or more covers a whole word wherever it falls, so for each
phrase and each of the eight alignments one such word is watched.

Aho-Corasick is too slow: with ahocorasick_rs 1.0.3 in place of this and native/scan, the prefilter takes 1.3
times as long on a training log, and 1.5 times on the slowest log of benchmarks/explain.py. That log already
takes nine tenths of the time that docs/explain.md aims at.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from elbowroom._diagnose.log.scan import Filter, letters, may_hold

_WORD_BYTES = 8
SHORTEST_INDEXED, _LONGEST_INDEXED = 2 * _WORD_BYTES - 1, 96
_SPAN_BYTES = 2048  # a miss (the word without its phrase) costs a search of this much
_FIRST_MISSES, _MISSES_PER_SPAN = 30_000.0, 0.125
_MISSES_TO_RESUME = 100


class _Watch(NamedTuple):
    phrase: bytes
    words: deque[float]  # at one alignment. The first is watched


class PhraseSearch:
    """Searches for phrases by one watched word each. After a miss, the phrase's next word is watched.

    That soon finds a word which the text lacks. A phrase with no such word is suspended when the allowance of
    misses is used up, and resumed as more text adds to the allowance.
    """

    def __init__(self, phrases: Iterable[str], short_phrases: Iterable[str]) -> None:
        """Any of `phrases` that is too short is ignored. Each of `short_phrases` gets its own search."""
        self._phrases = phrases
        self._short_phrases = [letters(phrase.encode()) for phrase in short_phrases]
        self._suspended: deque[_Watch] = deque()
        self._misses_left = _FIRST_MISSES

    @cached_property
    def _filter(self) -> Filter:
        return Filter()

    @cached_property
    def _watches(self) -> dict[float, list[_Watch]]:
        watches: dict[float, list[_Watch]] = {}
        for phrase in sorted({letters(phrase.encode())[:_LONGEST_INDEXED] for phrase in self._phrases}):
            for skip in range(_WORD_BYTES if len(phrase) >= SHORTEST_INDEXED else 0):
                words = deque(_words(phrase[skip:]))
                self._add(watches, _Watch(phrase, words))
        return watches

    def candidates(self, text: bytes, is_wanted: Callable[[bytes], bool]) -> Iterator[tuple[bytes, int, int]]:
        """Yield each phrase with a range of the text that may hold it. Unwanted phrases are dropped."""
        for phrase in self._short_phrases:
            if is_wanted(phrase) and may_hold(text, phrase):
                yield phrase, 0, len(text)
        watches, words = self._watches, _words(text)
        for start in range(0, len(text), _SPAN_BYTES):
            self._misses_left += _MISSES_PER_SPAN
            if self._suspended and self._misses_left > _MISSES_TO_RESUME:
                self._misses_left -= 1
                self._add(watches, self._suspended.popleft())
            span = words[start // _WORD_BYTES : (start + _SPAN_BYTES) // _WORD_BYTES]
            if not (seen := watches.keys() & self._filter.select(span)):
                continue
            for word in seen:
                self._filter.count(word, -1)
            first, end = max(start - _LONGEST_INDEXED, 0), start + _SPAN_BYTES + _LONGEST_INDEXED
            for watch in [watch for word in sorted(seen) for watch in watches.pop(word)]:
                if not is_wanted(watch.phrase):
                    continue
                self._misses_left -= 1
                if text.find(watch.phrase, first, end) >= 0:
                    yield watch.phrase, first, end
                elif self._misses_left < 0:
                    self._suspended.append(watch)
                    continue
                watch.words.rotate()
                self._add(watches, watch)

    def _add(self, watches: dict[float, list[_Watch]], watch: _Watch) -> None:
        if (word := watch.words[0]) not in watches:
            self._filter.count(word, 1)
        watches.setdefault(word, []).append(watch)


def _words(text: bytes) -> array[float]:
    """Return the text's 8-byte words as floats, which are made faster than integers. None is ever a NaN."""
    return array("d", text[: len(text) - len(text) % _WORD_BYTES])
