"""The tables are whole, and agree with NVIDIA's bindings and with the rest of the package."""

import re
from pathlib import Path

import pytest

from elbowroom import explain
from elbowroom._diagnose import causes
from elbowroom._diagnose.log import phrase_search
from elbowroom._diagnose.log.transcript import compact_regex
from elbowroom._diagnose.patterns import EXTRA_PHRASES, PATTERNS, cuda
from elbowroom._diagnose.patterns.model import Meaning, Weight
from elbowroom._runtime.oom import Verdict, classify

bindings = pytest.importorskip("cuda.bindings.driver"), pytest.importorskip("cuda.bindings.runtime")
CODES = [code for code in (*bindings[0].CUresult, *bindings[1].cudaError_t) if code]
ROWS = {number: names for number, names, _ in cuda._rows()}


def test_every_cuda_code_is_known_by_its_name():
    # A later release of the bindings may add codes.
    for code in (code for code in CODES if code in ROWS):
        diagnosis = explain(f"call returned {code.name}")
        assert diagnosis.evidence, code.name
        assert diagnosis.cause == cuda._meaning(code, "").cause.value, code.name
    assert len({int(code) for code in CODES} - set(ROWS)) < 10


def test_retry_on_oom_agrees_on_what_is_fatal_and_what_is_memory():
    for code in CODES:
        meaning, verdict = cuda._meaning(code, ""), classify(RuntimeError(code.name))
        if meaning.cause in causes.STICKY and meaning.weight is Weight.STATED:
            assert verdict is Verdict.FATAL, code.name
        assert (meaning.cause in causes.GPU_MEMORY) == (verdict is Verdict.NO_MEMORY), code.name


def test_every_xid_is_named():
    for xid in range(1, 174):
        assert f"Xid {xid}" in explain(f"NVRM: Xid (PCI:0000:01:00): {xid}, pid=1").summary


def test_a_pattern_with_no_conditions_gives_its_own_cause():
    for pattern in PATTERNS:
        if isinstance(pattern.meaning, Meaning) and not any(pattern[2:]):
            assert explain(pattern.phrase).cause == pattern.meaning.cause.value, pattern.phrase


def test_every_condition_compiles_and_a_table_gets_its_number():
    for pattern in PATTERNS:
        groups = [compact_regex(pattern).groups for pattern in (pattern.before, pattern.after, pattern.near)]
        assert re.compile(pattern.line).groups == 0
        assert groups == [0, 0 if isinstance(pattern.meaning, Meaning) else 1, 0], pattern.phrase


def test_extra_phrases_are_long_enough_for_the_index():
    assert (
        min(len(phrase_search.letters(phrase.encode())) for phrase in EXTRA_PHRASES)
        >= phrase_search.SHORTEST_INDEXED
    )


def test_every_cause_is_worded_and_documented():
    page = (Path(__file__).parents[2] / "docs/explain.md").read_text()
    assert set(causes.HEADLINES) == set(causes.FIXES) == set(causes.Cause)
    assert [cause.value for cause in causes.Cause if f"`{cause.value}`" not in page] == []
