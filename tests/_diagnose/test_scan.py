"""The compiled loops and the plain ones find the same."""

import random

import pytest

from elbowroom._diagnose.log import scan
from elbowroom._diagnose.log.phrase_search import PhraseSearch
from elbowroom._diagnose.patterns import PATTERNS

PHRASES = [pattern.phrase for pattern in PATTERNS]


def candidates(log):
    text = scan.letters(log)
    return text, list(PhraseSearch(PHRASES, []).candidates(text, lambda _: True))


@pytest.mark.parametrize("seed", range(3))
def test_with_and_without_the_library(monkeypatch, seed):
    rng = random.Random(seed)
    phrases = [each.encode() for each in rng.choices(PHRASES, k=1500)]
    log = b"".join(rng.choice([each, each[:-2], each[2:].upper()]) + rng.randbytes(99) for each in phrases)
    assert scan._library()
    compiled = candidates(log)
    monkeypatch.setattr(scan, "_library", lambda: None)
    assert candidates(log) == compiled
    assert len(compiled[1]) > 300


def test_a_stem_that_is_there_is_never_ruled_out():
    rng, ruled_out = random.Random(0), 0
    for _ in range(5000):
        text, stem = (bytes(rng.choices(b"ab", k=rng.randrange(most))) for most in (70, 10))
        assert scan.may_hold(text, stem) or stem not in text, (text, stem)
        ruled_out += not scan.may_hold(text, stem)
    assert ruled_out > 100
