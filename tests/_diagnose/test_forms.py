"""Logs as people have them: the answer does not depend on the form, the size or the damage."""

import bz2
import gzip
import json
import lzma
import random
import textwrap
import tracemalloc

import pytest
from _diagnose import logs
from _diagnose.logs import ILLEGAL, KERNEL_ASSERT, TRACEBACK, steps

from elbowroom import explain
from elbowroom._diagnose.causes import Cause
from elbowroom._diagnose.log import phrase_search, prefilter
from elbowroom._diagnose.patterns import PATTERNS

LOG = steps(3) + TRACEBACK + logs.CASES["oom-fragmentation"][0]


def wrapped(text, width):
    return "".join(
        f"{line[at : at + width]}\n" for line in text.splitlines() for at in range(0, len(line), width)
    )


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def coloured(text):
    return " ".join(f"\x1b[1;31m{word}\x1b[0m\x1b[K" for word in text.split(" "))


def notebook(text, **layout):
    output = {"output_type": "error", "traceback": coloured(text).splitlines()}
    cells = [
        {"cell_type": "markdown", "source": "CUDA error: device-side assert triggered"},
        {"cell_type": "code", "source": ['x = "]"\n', f"y = {ILLEGAL!r}"], "outputs": [output]},
    ]
    return json.dumps({"cells": cells, "nbformat": 4}, **layout)


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "colour": coloured,
    "progress bar": lambda text: "".join(f"{n}%|###| 2it/s\r" for n in range(99)) + text,
    "rank": lambda text: prefixed(text, "[rank3]: "),
    "srun": lambda text: prefixed(text, "12: "),
    "vllm": lambda text: prefixed(text, "(Worker pid=7) ERROR 01-02 03:04:05 [core.py:1] "),
    "kubernetes": lambda text: prefixed(text, "2025-01-02T03:04:05.6Z stderr F "),
    "docker": lambda text: "\n".join(json.dumps({"log": line}) for line in text.splitlines(keepends=True)),
    "word wrap": lambda text: "\n".join(textwrap.fill(line, 70) for line in text.splitlines()),
    "wrapped, then prefixed": lambda text: prefixed(wrapped(text, 50), "[rank1]: "),
    "one line": lambda text: text.replace("\n", " "),
    "notebook": lambda text: notebook(text, indent=1),
    "notebook on one line": notebook,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-16 appended": lambda text: b"started\n" + text.encode("utf-16-le"),
    "truncated while in use": lambda text: b"\0" * 9000 + text.encode(),
    "broken bytes": lambda text: b"\xff\xc3(\x80\n" + text.encode() + b"\0" * 99 + b"\xe2\x82",
    "lone surrogate": lambda text: "\udc80\n" + text,
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip in parts": lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
    "gzip cut short": lambda text: gzip.compress(text.encode())[:-8],
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
} | {f"wrapped at {width}": lambda text, width=width: wrapped(text, width) for width in range(40, 100, 3)}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_changes_nothing(form):
    expected, diagnosis = explain(LOG), explain(form(LOG))
    assert (diagnosis.cause, diagnosis.location) == (expected.cause, expected.location)
    assert diagnosis.summary.startswith(expected.summary)


def test_a_progress_bar_is_one_line_as_grep_counts():
    assert explain("a\n1%\r2%\r3%\n" + ILLEGAL).evidence[0].line == 3


def test_control_characters_never_come_through():
    nasty = "\x1b]0;title\x07\x1b[2J\x9b1m\x08\u202e\x1bc\x7f"
    diagnosis = explain(f'  File "a{nasty}.py", line 1, in f\n{nasty}{ILLEGAL.strip()}{nasty}\n')
    assert diagnosis.location
    assert str(diagnosis).replace("\n", "").isprintable()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_an_error_is_found_anywhere_in_a_large_log(seed):
    """Near the edge of a block, at any alignment, coloured and wrapped."""
    rng = random.Random(seed)
    filler = "." * 199 + "\n"
    before = filler * (2 * prefilter.BLOCK_BYTES // len(filler) - rng.randrange(25)) + "a" * seed + "\n"
    error = wrapped("the launch timed out and was terminated", 9) if seed % 2 else coloured(LOG)
    diagnosis = explain(before + error + filler * (3 * prefilter.BLOCK_BYTES // len(filler)))
    assert diagnosis.cause == ("watchdog-timeout" if seed % 2 else "oom-fragmentation")
    assert diagnosis.evidence[0].line == before.count("\n") + (1 if seed % 2 else LOG.count("\n"))


@pytest.mark.slow
def test_a_flood_hides_nothing_and_fills_no_memory():
    flood = logs.RESCUE * 40_000
    log = gzip.compress((flood + KERNEL_ASSERT + flood).encode(), 1)
    tracemalloc.start()
    diagnosis = explain(log)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (diagnosis.cause, diagnosis.evidence[0].line) == ("device-assert", 40_001)
    assert peak_bytes < 20 << 20


def test_a_phrase_that_is_no_longer_wanted_ceases_to_be_matched_and_others_are_still_found(monkeypatch):
    monkeypatch.setattr(phrase_search, "_MOST_UNWANTED", 100)
    noisy, other = b"thedevicehasfailed", b"thedevicehasfailedtostart"
    search, asked = phrase_search.PhraseSearch([noisy.decode(), other.decode(), "too short"], []), []

    def is_wanted(phrase):
        asked.append(phrase)
        return phrase != noisy

    assert search.find(b"hedevicehasfailed" * 1000 + b"tooshort", is_wanted) == asked == []
    assert [search.find(noisy * 101, is_wanted) for _ in range(2)] == [[], []]
    asked.clear()
    assert search.find(noisy * 101 + other, is_wanted) == [other]
    assert noisy not in asked
    assert [search.find(other * 101, lambda _: False) for _ in range(3)] == [[], [], []]


def mutated(rng):
    fragments = [log for _, log in logs.ALL] + [TRACEBACK, LOG, notebook(LOG)]
    data = bytearray()
    for _ in range(rng.randrange(1, 6)):
        data += rng.choice([rng.choice(fragments), rng.choice(PATTERNS).phrase]).encode() + rng.choice(
            [b"\n", b""]
        )
    for _ in range(rng.randrange(8)):
        at = rng.randrange(len(data) + 1)
        junk = rng.choice(
            [b"9" * 40, b"\r", b"\n", b"\x1b[", b"\\", b'"', b"0", b",", b" " * 3000, rng.randbytes(4)]
        )
        data[at : at + rng.randrange(12)] = junk
    return bytes(data)


@pytest.mark.parametrize("seed", range(8))
def test_any_bytes_get_a_well_formed_answer(seed):
    rng = random.Random(seed)
    for _ in range(60):
        data = mutated(rng)
        diagnosis = explain(data)
        assert Cause(diagnosis.cause) and diagnosis.fixes, data
        assert str(diagnosis).replace("\n", "").isprintable(), data
        assert all(1 <= evidence.line <= len(data.splitlines()) + 1 for evidence in diagnosis.evidence), data


@pytest.mark.parametrize(
    "unit",
    [" ", "1", "1,", "a.", "\\", "[", "(", "-", "\x1b[", "\x1b]", 'File "', " at ", "no gpu ", "error "],
)
@pytest.mark.slow
def test_no_repetition_makes_a_pattern_blow_up(unit):
    """One that did would run into the test's timeout."""
    for opening in ("", "CUDA out of memory. Tried to allocate ", '{"cells": [{"source": ["'):
        assert explain(f"{ILLEGAL}{opening}{unit * 20_000}").cause == "illegal-access"
        assert explain(opening + unit * 20_000).fixes
