"""The sweep benchmark's arithmetic and presentation, on invented figures."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import chart
import pytest
from sweeps import launchers, tables
from sweeps.results import Outcome, Report, Run
from sweeps.workloads import WORKLOADS, Training

MIB = 1 << 20
JOBS = (Training("a", 1, 1, 1), Training("b", 1, 1, 1))


def run(launcher: str, total_s: float, losses: tuple[float | None, ...] = (1.0, 2.0)) -> Run:
    outcomes = [
        Outcome(job.name) if loss is None else Outcome(job.name, 0, 1, total_s / n, MIB, 3 * MIB + 1, loss)
        for n, (job, loss) in enumerate(zip(JOBS, losses, strict=True), 1)
    ]
    return Run(launcher, total_s, outcomes)


def report(*runs: Run, workload: str = "mixed", gpu: str = "A <GPU>") -> Report:
    result = Report(workload, [job.arguments for job in JOBS], gpu, 24, "cached")
    for each in runs:
        result.add(each)
    return result


def full() -> Report:
    peers = run("serial", 200), run("together", 10, (1.0, None)), run("peaks", 90), run("usual", 48)
    return report(*peers, run("cold", 50), run("warm", 40, (1.0, 2.0000001)))


def test_summary_counts_finished_jobs_and_unchanged_results() -> None:
    rows = {row[0]: row[1:5] for row in tables.summary(full())}
    assert rows["Everything at once"] == ("1 of 2", "1 of 1", "10.0", "10.0")
    assert rows["Elbowroom, warm"] == ("2 of 2", "1 of 2", "40.0", "30.0")
    assert tables.differences(full()) == ["warm: b-b1 gave 2.0000001, and 2.0 alone"]
    assert tables.summary(report(run("cold", 50)))[1][2] == "-"


def test_ratios_leave_out_launchers_that_lost_jobs() -> None:
    assert [row[2:] for row in tables.ratios(full())[1:]] == [
        ("4.00", "3.50", "met"),
        ("1.80", "2.00", "missed"),
        ("0.96", "1.00", "missed"),
        ("1.20", "1.00", "missed: results differ"),
    ]


@pytest.mark.parametrize(
    ("total_s", "verdict"), [(104, "open without together, peaks, usual"), (106, "missed")]
)
def test_the_best_peer_is_not_beaten_until_every_peer_has_run(total_s: float, verdict: str) -> None:
    rows = tables.ratios(report(run("serial", 100), run("warm", total_s), workload="saturating"))
    assert rows[-1][-1] == verdict


def test_a_saved_result_lends_its_sizes_to_any_gpu_and_its_times_and_losses_to_the_same(
    tmp_path: Path,
) -> None:
    full().save(tmp_path / "mixed.json")
    saved = Report.load(tmp_path / "mixed.json")
    assert saved == full()
    same, other = report(), report(gpu="Another")
    for later in (same, other):
        later.inherit(saved, ["cold", "warm"])
        assert [each.peak_bytes for each in later.alone] == [each.peak_bytes for each in saved.alone]
    assert same.alone == saved.alone
    assert same.beside_alone(saved.runs[0]) and not other.beside_alone(saved.runs[0])
    assert [each.launcher for each in same.runs if each.earlier] == ["serial", "together", "peaks", "usual"]
    assert not other.runs


@pytest.mark.parametrize(
    ("launcher", "start"), [("peaks", "[vram=4] "), ("usual", "[vram=1] "), ("cold", "")]
)
def test_only_gpusched_is_told_sizes(launcher: str, start: str, tmp_path: Path) -> None:
    launchers.prepare(launcher, JOBS, full().alone, tmp_path, 0)
    assert (tmp_path / "jobs.txt").read_text().splitlines() == [start + job.command(tmp_path) for job in JOBS]


def test_the_reference_gives_sizes_and_losses_but_is_no_contestant() -> None:
    result = report(run("reference", 20), run("peaks", 90), run("cold", 45, (1.0, 3.0)), workload="small")
    assert [each.launcher for each in result.runs] == ["peaks", "cold"]
    assert tables.differences(result) == ["cold: b-b1 gave 3.0, and 2.0 alone"]
    assert tables.ratios(result)[3][2:] == ("2.00", "1.00", "missed: results differ")


@pytest.mark.parametrize(
    ("workload", "total_s", "parks", "verdict"),
    [
        ("colliding", 50, 1, "met"),
        ("colliding", 50, 0, "missed: nothing was parked"),
        ("long", 42, 0, "met"),
        ("long", 40, 0, "open: a job took only 19.0 s"),
    ],
)
def test_a_goal_has_conditions_besides_speed(workload: str, total_s: float, parks: int, verdict: str) -> None:
    cut = [replace(run(peer, 90), problem="stopped", is_outrun=True) for peer in ("peaks", "usual", "serial")]
    result = report(run("together", 90), *cut, replace(run("cold", total_s), parks=parks), workload=workload)
    assert tables.ratios(result)[3][-1] == verdict


def test_no_goal_is_met_with_results_that_were_not_checked() -> None:
    assert tables.ratios(report(run("peaks", 90), run("cold", 40)))[2][-1] == "open without the results alone"


def test_a_peer_under_mps_is_shown_apart_from_the_fastest_peer() -> None:
    result = report(run("mps", 40), run("together", 90), run("together-mps", 36), workload="long")
    ratios = {row[1]: row[2:4] for row in tables.ratios(result) if row[0] == "mps"}
    assert ratios[f"{tables.BEST_PEER} (together)"] == ("2.25", "2.00")
    assert ratios["Everything at once, under MPS"] == ("0.90", "-")
    assert result.alone == result.runs[0].outcomes and result.runs[0].launcher == "together"


def test_jobs_have_names_of_their_own() -> None:
    for trainings in WORKLOADS.values():
        assert len({training.name for training in trainings}) == len(trainings)


def test_chart_is_to_scale_and_marks_lost_jobs_and_changed_results() -> None:
    svg = ElementTree.fromstring(chart.draw([full()]))
    assert {"10 s, 1 of 2 finished", "40 s, 1 of 2 results differ", "200 s"} <= set(svg.itertext())
    bars = [shape for shape in svg if shape.get("class") in ("peer", "ours", "partial")]
    widths = [float(bar.attrib["width"]) * 200 / chart.BARS_WIDTH for bar in bars]
    assert widths == pytest.approx([200, 10, 90, 48, 50, 40], abs=0.1)
