"""Draws the saved results of sweep.py as one self-contained SVG, with a panel for each."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from sweeps.results import LAUNCHERS, OURS, Report, Run

WIDTH = 820
MARGIN = 16
BARS_LEFT = 270
BARS_WIDTH = 330
ROW = 26
HEADING = 36
FOOTER = 46

# The chart brings its own background, since a page's theme need not be the one that the browser prefers.
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.strong { font-weight: 600 } .paper { fill: #ffffff } .quiet { fill: #59636e } .alarm { fill: #c4232f }
.peer { fill: #818b98 } .ours { fill: #0969da } .mean { fill: #ffffff; stroke: #1f2328 }
.partial { fill: none; stroke: #c4232f; stroke-dasharray: 4 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .paper { fill: #0d1117 } .quiet { fill: #9198a1 } .alarm { fill: #ff7b72 }
  .peer { fill: #656c76 } .ours { fill: #4493f8 } .partial { stroke: #ff7b72 }
}
"""


def text(x: float, y: float, words: str, kind: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y}" class="{kind}" text-anchor="{anchor}">{escape(words)}</text>'


def caveat(report: Report, run: Run) -> str:
    if not run.is_complete:
        return f"{'stopped; ' if run.problem else ''}{len(run.finished)} of {len(run.outcomes)} finished"
    changed = len(report.differences(run))
    return f"{changed} of {len(run.outcomes)} results differ" if changed else ""


def row(report: Report, run: Run, top: int, scale: float) -> Iterator[str]:
    weight = "strong" if run.launcher in OURS else ""
    kind = "partial" if not run.is_complete else "ours" if run.launcher in OURS else "peer"
    width = run.total_s * scale
    yield text(BARS_LEFT - 10, top + 14, LAUNCHERS[run.launcher], weight, "end")
    yield f'<rect x="{BARS_LEFT}" y="{top}" width="{width:.1f}" height="18" rx="2" class="{kind}"/>'
    if run.is_complete and run.mean_s is not None:
        yield f'<circle cx="{BARS_LEFT + run.mean_s * scale:.1f}" cy="{top + 9}" r="3.5" class="mean"/>'
    remark = caveat(report, run)
    label = f"{run.total_s:.0f} s" + (f", {remark}" if remark else "")
    yield text(BARS_LEFT + width + 8, top + 14, label, "alarm" if remark else weight)


def draw(reports: Sequence[Report]) -> str:
    """Raises ValueError if there is nothing to draw."""
    panels = [(report, [run for run in report.runs if run.total_s]) for report in reports]
    if not all(runs for _, runs in panels):
        raise ValueError("a result has no launcher that ran")
    scale = BARS_WIDTH / max(run.total_s for _, runs in panels for run in runs)
    shapes, top = [], 0
    for report, runs in panels:
        shapes.append(text(MARGIN, top + 26, f"{report.workload}: {len(report.jobs)} jobs", "strong"))
        where = f"{report.gpu}, cut to {report.capacity_gib} GiB"
        shapes.append(text(WIDTH - MARGIN, top + 26, where, "quiet", "end"))
        top += HEADING
        for run in runs:
            shapes += row(report, run, top, scale)
            top += ROW
    key = "Bars: total time; shorter is better. Dots: mean time to a result. Elbowroom is told no sizes."
    height = top + FOOTER
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">',
            "<title>The time that each launcher takes to run a sweep of trainings</title>",
            f"<style>{STYLE}</style>",
            f'<rect width="{WIDTH}" height="{height}" rx="6" class="paper"/>',
            *shapes,
            text(MARGIN, top + 26, key, "quiet"),
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="SVG")
    options = parser.parse_args()
    try:
        options.output.write_text(draw([Report.load(path) for path in options.results]))
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw that: {error}")


if __name__ == "__main__":
    main()
