"""Renders a report as one HTML page that needs no script, font or network."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from elbowroom._base import messages
from elbowroom._base.sizes import size
from elbowroom._diagnose.diagnosis import Diagnosis
from elbowroom._ui import naming
from elbowroom._ui.report import charts, memory, saving, stack
from elbowroom._ui.report.gather import ReportData
from elbowroom._ui.report.runs import Run

MOST_LANES = 500
MOST_EVENTS = 40
MOST_FAILURES = 20
_STATES = ("finished", "failed", "lost", "cancelled", "running", "blocked", "parked", "queued")
_COLOURS = 8


class Event(NamedTuple):
    """All the waits of one job, all its parks, all its overflows, or all its rescues at one place."""

    at: float
    job: int
    kind: str
    times: int
    seconds: float | None
    detail: str


class Failure(NamedTuple):
    runs: list[Run]
    diagnosis: Diagnosis | None


def render(data: ReportData) -> str:
    runs, axis = data.runs, charts.Axis(data.start, data.end)
    by_number = {run.job["id"]: run for run in runs}
    outermost = [run for run in runs if run.job["parent"] not in by_number]  # they count the nested ones
    gpus = sorted({sample.gpu for run in outermost for sample in run.samples})
    notable = sorted(
        runs, key=lambda run: (not run.has_failed, not (run.waits or run.rescues or run.overflows))
    )
    lanes = sorted(notable[:MOST_LANES], key=lambda run: run.job["id"])
    events = [event for run in runs for event in _events(run)]
    longest = sorted(events, key=lambda event: (event.kind == "blocked", -(event.seconds or 0)))[:MOST_EVENTS]
    states: Counter[str] = Counter(run.job["state"] for run in runs)
    return _template().render(
        data=data,
        axis=axis,
        jobs={number: run.job for number, run in by_number.items()},
        captions=naming.captions([run.job for run in runs]),
        colours={number: place % _COLOURS for place, number in enumerate(by_number)},
        states={state: states[state] for state in _STATES if states[state]},
        saving=saving.estimate(runs),
        charts=[charts.chart(outermost, data.others, gpu, axis) for gpu in gpus],
        lanes=[(run, charts.lane(run, axis)) for run in lanes],
        listed={run.job["id"] for run in lanes},
        events=events,
        listed_events=sorted(longest),
        failures=_failures(data),
        unrecorded=sum(not run.is_recorded for run in runs),
    )


def _events(run: Run) -> list[Event]:
    number, events = run.job["id"], []
    for kind in ("blocked", "parked"):
        if spans := [span for span in run.spans if span.state == kind]:
            reason = max(spans, key=lambda span: span.seconds).reason or ""
            if kind == "parked" and run.most_swapped_bytes:
                reason = f"up to {size(run.most_swapped_bytes)} swapped; {reason}".removesuffix("; ")
            events.append(Event(spans[0].start, number, kind, len(spans), run.seconds(kind), reason))
    if spans := run.overflows:
        seconds = sum(span.seconds for span in spans)
        detail = (
            f"up to {size(run.most_overflow_bytes)} was mapped from host RAM, for lack of room on the GPU"
        )
        events.append(Event(spans[0].start, number, "overflowed", len(spans), seconds, detail))
    for library, place in dict.fromkeys((each.library, each.place) for each in run.rescues):
        alike = [each for each in run.rescues if (each.library, each.place) == (library, place)]
        where, reclaimed = f" at {place}" * bool(place), size(max(each.bytes for each in alike))
        detail = f"{library} ran out of memory{where}, and went on after {reclaimed} had made way"
        events.append(Event(alike[0].at, number, "rescued", sum(each.times for each in alike), None, detail))
    return events


def _failures(data: ReportData) -> Sequence[Failure]:
    """Group the failed jobs by how they failed, since a sweep tends to fail in one way many times."""
    alike: dict[object, Failure] = {}
    for run in data.runs:
        if run.has_failed:
            found = data.diagnoses.get(run.job["id"])
            how = (found.cause, found.location or found.summary) if found else run.job["reason"]
            key = how, run.job["state"], run.job["exit_code"]
            alike.setdefault(key, Failure([], found)).runs.append(run)
    return list(alike.values())


def _as_text(value: object) -> object:
    """Escape the characters that would reorder a line or are not valid UTF-8. Jinja escapes markup."""
    return messages.printable(value) if type(value) is str else value


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=size,
        duration=messages.duration,
        span=naming.span,
        one_line=naming.one_line,
        fitted=naming.fitted,
        number="{:,}".format,
        clock=lambda at, form="%H:%M:%S": time.strftime(form, time.localtime(at)),
    )
    environment.globals.update(
        COLUMNS=stack.COLUMNS,
        FOREIGN=stack.FOREIGN,
        draw_memory=memory.draw,
        rescues_in=charts.rescues_in,
        MOST_FAILURES=MOST_FAILURES,
    )
    return environment.get_template("page.html")
