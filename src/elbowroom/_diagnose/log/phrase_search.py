"""Finds which of a thousand phrases a text holds, in one pass of an Aho-Corasick automaton."""

from __future__ import annotations

import functools
import string
from collections import Counter
from collections.abc import Callable, Iterable

from ahocorasick_rs import BytesAhoCorasick, Implementation

SHORTEST_PHRASE = 15  # letters; shorter ones turn up by chance
# Colour codes end in "m" and erasures in "K". With those letters dropped too, nothing is left of either.
_DROPPED = bytes(set(range(256)) - set(string.ascii_letters.encode())) + b"mMkK"
_LOWER = bytes(range(256)).lower()
_MOST_UNWANTED = 200_000  # matches, which cost about as much as building the automaton again


def letters(text: bytes) -> bytes:
    """Return only the text's letters, in lower case."""
    return text.translate(_LOWER, _DROPPED)


class PhraseSearch:
    def __init__(self, phrases: Iterable[str], short_phrases: Iterable[str]) -> None:
        """Any of `phrases` that is too short is ignored."""
        long = (each for phrase in phrases if len(each := letters(phrase.encode())) >= SHORTEST_PHRASE)
        self._phrases = sorted({*long, *(letters(phrase.encode()) for phrase in short_phrases)})
        self._unwanted = 0

    @functools.cached_property
    def _automaton(self) -> BytesAhoCorasick:
        return BytesAhoCorasick(self._phrases, implementation=Implementation.DFA)

    def find(self, text: bytes, is_wanted: Callable[[bytes], bool]) -> list[bytes]:
        """Return the wanted phrases among the letters. One that is not wanted must never be so again."""
        if self._unwanted > _MOST_UNWANTED:
            self._phrases, self._unwanted = list(filter(is_wanted, self._phrases)), 0
            del self._automaton
        matches = self._automaton.find_matches_as_indexes(text, overlapping=True)
        counts = Counter(self._phrases[index] for index, _, _ in matches)
        self._unwanted += sum(count for phrase, count in counts.items() if not is_wanted(phrase))
        return list(filter(is_wanted, counts))
