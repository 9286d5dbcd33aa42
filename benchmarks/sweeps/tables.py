"""A report as rows of text."""

from __future__ import annotations

from harness import GIB

from sweeps.results import LAUNCHERS, PLAIN_PEERS, UNDER_MPS, Report, Run
from sweeps.workloads import WORKLOADS

Rows = list[tuple[str, ...]]

LEAST_LONG_S = 20  # for each job of `long`
BEST_PEER = "the fastest peer that finished every job"
# A launcher of ours, its rival, and the least speed-up that the project aims for in each workload.
COMPARISONS: tuple[tuple[str, str, dict[str, float]], ...] = (
    ("cold", "serial", {"mixed": 3.5}),
    ("cold", "peaks", {"mixed": 2.0}),
    ("cold", BEST_PEER, dict.fromkeys(WORKLOADS, 1.0)),
    ("warm", BEST_PEER, {"mixed": 1.0, "saturating": 1 / 1.05, "colliding": 1.0}),
    ("mps", BEST_PEER, {"long": 2.0}),
    ("mps", "peaks", {"mixed": 2.0}),
    *(("mps", launcher, {}) for launcher in UNDER_MPS),
)


def show(value: float | None, spec: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, spec)


def jobs(run: Run) -> Rows:
    return [
        (run.launcher, "start s", "imported s", "end s", "usual GiB", "peak GiB", "final loss"),
        *(
            (
                outcome.name,
                *(show(time_s, ".1f") for time_s in (outcome.started_s, outcome.imported_s, outcome.ended_s)),
                *(show(size, ".1f", GIB) for size in (outcome.usual_bytes, outcome.peak_bytes)),
                show(outcome.loss, ".4f"),
            )
            for outcome in run.outcomes
        ),
    ]


def summary(report: Report) -> Rows:
    rows: Rows = [
        ("launcher", "finished", "as alone", "total s", "mean s to a result", "parks", "reruns", "GPU %", "")
    ]
    for run in report.runs:
        checked = len(report.beside_alone(run))
        rows.append(
            (
                LAUNCHERS[run.launcher],
                f"{len(run.finished)} of {len(run.outcomes)}",
                f"{checked - len(report.differences(run))} of {checked}" if checked else "-",
                show(run.total_s or None, ".1f"),
                show(run.mean_s, ".1f"),
                *(show(value, ".0f") for value in (run.parks, run.reruns, run.busy_percent)),
                "; ".join(filter(None, [run.problem, "from an earlier run" if run.earlier else None])),
            )
        )
    return rows


def ratios(report: Report) -> Rows:
    """Speed-ups in total time, among runs that finished every job: failing is quick."""
    complete = {run.launcher: run for run in report.runs if run.is_complete}
    ended = {run.launcher for run in report.runs if run.problem is None or run.is_outrun}
    missing = [launcher for launcher in PLAIN_PEERS if launcher not in ended]
    rows: Rows = [("Elbowroom", "against", "times as fast", "goal", "")]
    for ours, against, goals in COMPARISONS:
        if ours == "mps" and ours not in ended:
            continue
        if against == BEST_PEER:
            rival = report.fastest_peer
            label = f"{BEST_PEER} ({rival.launcher})" if rival else BEST_PEER
        else:
            rival, label = complete.get(against), LAUNCHERS[against]
        ratio = rival.total_s / complete[ours].total_s if rival and ours in complete else None
        goal = goals.get(report.workload)
        if ratio is None or goal is None:
            verdict = ""
        elif ratio < goal:
            verdict = "missed"
        else:
            verdict = _verdict(report, complete[ours], missing if against == BEST_PEER else [])
        rows.append((ours, label, show(ratio, ".2f"), show(goal, ".2f"), verdict))
    return rows


def _verdict(report: Report, run: Run, missing_peers: list[str]) -> str:
    """Judge a run that was fast enough by the other conditions of its goal."""
    if report.differences(run):
        return "missed: results differ"
    if report.workload == "colliding" and run.launcher == "cold" and not run.parks:
        return "missed: nothing was parked"
    if report.workload == "long" and report.shortest_job_s < LEAST_LONG_S:
        return f"open: a job took only {report.shortest_job_s:.1f} s"
    missing = missing_peers + ["the results alone"] * (len(report.beside_alone(run)) < len(run.outcomes))
    return f"open without {', '.join(missing)}" if missing else "met"


def differences(report: Report) -> list[str]:
    return [
        f"{run.launcher}: {outcome.name} gave {outcome.loss!r}, and {alone.loss!r} alone"
        for run in report.runs
        for outcome, alone in report.differences(run)
    ]
