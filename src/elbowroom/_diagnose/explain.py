"""Diagnoses a log: runs the stages of its analysis on a file, a text or an exception."""

from __future__ import annotations

import io
import os
import traceback
from collections.abc import Iterable
from dataclasses import replace

from elbowroom._base.secrets import Secrets
from elbowroom._diagnose.diagnosis import Conclusion, Diagnosis
from elbowroom._diagnose.log import findings, first_cause, notebooks, render, streams, unmatched_lines
from elbowroom._diagnose.log.phrase_search import PhraseSearch
from elbowroom._diagnose.log.prefilter import Prefilter
from elbowroom._diagnose.log.tracebacks import Tracebacks
from elbowroom._diagnose.log.transcript import Transcript
from elbowroom._diagnose.patterns import EXTRA_PHRASES, PATTERNS, SHORT_PHRASES


def explain(text_or_exception: str | bytes | BaseException, /) -> Diagnosis:
    """Say why a program failed, from its log or from an exception.

    The result has `cause`, `summary`, `evidence`, `fixes` and `location`, as `elbowroom explain --json` has,
    and prints as that command's text. It keeps no reference to the exception, so none to its tensors.
    """
    log = text_or_exception
    if isinstance(log, BaseException):
        heading = "" if log.__traceback__ else "Traceback (most recent call last):\n"
        log = heading + "".join(traceback.format_exception(log))
    if isinstance(log, str):
        return conclude_text(log).worded()
    if isinstance(log, bytes):
        return conclude_file(io.BytesIO(log), Secrets.of(os.environ)).worded()
    raise TypeError(
        f"explain() takes a log's text or bytes, or an exception, not {type(log).__name__};"
        " for a file, pass its contents"
    )


def conclude_text(log: str) -> Conclusion:
    step = streams.CHUNK_BYTES
    chunks = (log[at : at + step].encode(errors="replace") for at in range(0, len(log), step))
    return _conclude(chunks, Secrets.of(os.environ))


def conclude_file(file: io.BufferedIOBase, secrets: Secrets) -> Conclusion:
    source = streams.Source(file)
    found = _conclude(source, secrets)
    if source.damaged:
        return replace(found, details=[*found.details, "The archive is damaged, and was read in part."])
    return found


def explain_file(file: io.BufferedIOBase, secrets: Secrets) -> Diagnosis:
    return conclude_file(file, secrets).worded()


def _conclude(chunks: Iterable[bytes], secrets: Secrets) -> Conclusion:
    head, chunks = streams.peek(chunks)
    if notebooks.is_notebook(head):
        chunks = notebooks.outputs(chunks)
    search = PhraseSearch([*(pattern.phrase for pattern in PATTERNS), *EXTRA_PHRASES], SHORT_PHRASES)
    transcript = Transcript(Prefilter(search).select(chunks))
    tracebacks = Tracebacks(transcript)
    known = findings.find(transcript, tracebacks)
    found = [*known, *unmatched_lines.find(transcript, tracebacks, known)]
    found = sorted(
        (findings.discounted_if_a_persons(transcript, each) for each in found), key=lambda each: each.start
    )
    return render.describe(transcript, tracebacks, first_cause.choose(transcript, found), secrets)
