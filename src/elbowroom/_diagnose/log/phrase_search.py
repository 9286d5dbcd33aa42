"""Finds any of a thousand phrases in one pass, at a cost that no text can raise by much.

A search for each would take minutes a gigabyte, and so would one regular expression for all. But cut a text
into 8-byte words, and a phrase of 15 letters or more covers whole words wherever it falls. So for each phrase
and each of the eight alignments one of those words is watched, and the text's are looked up among them.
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
_STRETCH = 2048  # a false alarm costs a search of this much
_ALARMS_AT_FIRST, _ALARMS_PER_STRETCH = 30_000.0, 0.125
_ALARMS_TO_WAKE = 100


class _Watch(NamedTuple):
    phrase: bytes
    words: deque[float]  # at one alignment. The first is watched


class Lookout:
    """After a false alarm another of the phrase's words is watched, until that is one which this text lacks.

    Some have no such word. If they use up the allowance of false alarms, they are rested until it has grown.
    """

    def __init__(self, phrases: Iterable[str], stems: Iterable[str]) -> None:
        """Phrases that are too short are ignored. Stems may be short, and each costs a search of its own."""
        self._phrases = phrases
        self._stems = [letters(stem.encode()) for stem in stems]
        self._resting: deque[_Watch] = deque()
        self._allowance = _ALARMS_AT_FIRST

    @cached_property
    def _filter(self) -> Filter:
        return Filter()

    @cached_property
    def _watches(self) -> dict[float, list[_Watch]]:
        watches: dict[float, list[_Watch]] = {}
        for phrase in sorted({letters(phrase.encode())[:_LONGEST_INDEXED] for phrase in self._phrases}):
            for skip in range(_WORD_BYTES if len(phrase) >= SHORTEST_INDEXED else 0):
                words = deque(_words(phrase[skip:]))
                self._post(watches, _Watch(phrase, words))
        return watches

    def sightings(self, text: bytes, is_wanted: Callable[[bytes], bool]) -> Iterator[tuple[bytes, int, int]]:
        """Each phrase, and a stretch that may hold it. One that is not wanted is never sought again."""
        for stem in self._stems:
            if is_wanted(stem) and may_hold(text, stem):
                yield stem, 0, len(text)
        watches, words = self._watches, _words(text)
        for start in range(0, len(text), _STRETCH):
            self._allowance += _ALARMS_PER_STRETCH
            if self._resting and self._allowance > _ALARMS_TO_WAKE:
                self._allowance -= 1
                self._post(watches, self._resting.popleft())
            stretch = words[start // _WORD_BYTES : (start + _STRETCH) // _WORD_BYTES]
            if not (seen := watches.keys() & self._filter.select(stretch)):
                continue
            for word in seen:
                self._filter.count(word, -1)
            first, end = max(start - _LONGEST_INDEXED, 0), start + _STRETCH + _LONGEST_INDEXED
            for watch in [watch for word in sorted(seen) for watch in watches.pop(word)]:
                if not is_wanted(watch.phrase):
                    continue
                self._allowance -= 1
                if text.find(watch.phrase, first, end) >= 0:
                    yield watch.phrase, first, end
                elif self._allowance < 0:
                    self._resting.append(watch)
                    continue
                watch.words.rotate()
                self._post(watches, watch)

    def _post(self, watches: dict[float, list[_Watch]], watch: _Watch) -> None:
        if (word := watch.words[0]) not in watches:
            self._filter.count(word, 1)
        watches.setdefault(word, []).append(watch)


def _words(text: bytes) -> array[float]:
    """As floats, which Python makes faster than large integers. Eight letters are never a NaN."""
    return array("d", text[: len(text) - len(text) % _WORD_BYTES])
