"""The GPUs and the jobs, as tables."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from elbowroom._base.messages import count, printable, tally
from elbowroom._base.sizes import size
from elbowroom._protocol.schema import GpuEntry, JobEntry, StatusReply

_ENDED_JOBS = 10
QUEUED_JOBS = 30
_COLOURS = {
    "running": "green",
    "blocked": "yellow",
    "parked": "magenta",
    "queued": "cyan",
    "failed": "red",
    "lost": "red",
}
_MEMORY: dict[str, Callable[[JobEntry], int | None]] = {  # columns that are shown if any job has some
    "ON GPU": lambda job: job["gpu_bytes"],
    "SWAPPED": lambda job: job["swapped_bytes"],
    "OVERFLOW": lambda job: job["overflow_bytes"],
}


def _size(value: int | None) -> str:
    return "-" if value is None else size(value)


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading != headings[-1])
    return table


def render(reply: StatusReply, last_words: Callable[[int], list[str]]) -> str:
    status, batches, fault = reply["status"], reply.get("batches", ()), reply["fault"]
    on_screen = sys.stdout and sys.stdout.isatty()
    console = Console(
        file=None if on_screen else io.StringIO(),
        width=None if on_screen else 10_000,
        highlight=False,
        markup=False,
        emoji=False,
    )
    with console.capture() as capture:
        if status["devices"]:
            console.print(_devices(status["devices"]))
        if fault or not status["devices"]:
            console.print(f"The GPU cannot be used: {fault}." if fault else "This machine has no NVIDIA GPU.")
        console.print()
        _jobs(console, status["jobs"], reply.get("unlisted", 0), last_words)
        if batches:
            console.print()
        for batch in batches:
            console.print(printable(f"{batch['title']}: {tally(batch)}"))
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _devices(devices: list[GpuEntry]) -> Table:
    table = _table("GPU", "NAME", "FREE", "TOTAL", "NOT STARTED THROUGH ELBOWROOM")
    for device in devices:
        foreign = [
            f"pid {each['pid']} ({each['user'] or 'unknown user'}) {_size(each['bytes'])}"
            for each in device["foreign"]
        ]
        sizes = _size(device["free_bytes"]), _size(device["total_bytes"])
        table.add_row(str(device["index"]), device["name"], *sizes, ", ".join(foreign) or "-")
    return table


def _jobs(
    console: Console, jobs: list[JobEntry], unlisted: int, last_words: Callable[[int], list[str]]
) -> None:
    ended = [job["id"] for job in jobs if job["state"] not in ("queued", "running", "blocked", "parked")]
    queued = [job["id"] for job in jobs if job["state"] == "queued"]
    hidden = {*ended[:-_ENDED_JOBS], *queued[QUEUED_JOBS:]}
    shown = [heading for heading in _MEMORY if any(map(_MEMORY[heading], jobs))]
    table = _table("JOB", "STATE", "GPU", *shown, "PEAK", "EXIT", "COMMAND")
    for job in jobs:
        if job["id"] not in hidden:
            what = Text(
                printable(f"[{job['label']}] " * bool(job["label"]) + " ".join(job["command"].split()))
            )
            if job["urgent"]:
                what = Text.assemble(("(urgent) ", "bold"), what)
            words = last_words(job["id"]) if job["state"] == "failed" else []
            if why := job["reason"] or ". ".join(words):
                what.append(f"\n{printable(why)}", "dim")
            table.add_row(
                str(job["id"]),
                Text(job["state"], _COLOURS.get(job["state"], "")),
                ",".join(map(str, job["devices"])) or "-",
                *(_size(_MEMORY[heading](job) or None) for heading in shown),
                _size(job["peak_bytes"]),
                "-" if job["exit_code"] is None else str(job["exit_code"]),
                what,
            )
    console.print(table if jobs else "No jobs now." if unlisted else "No jobs yet.")
    if hidden or unlisted:
        console.print(f"--all lists {count(len(hidden) + unlisted, 'more job')}.")
