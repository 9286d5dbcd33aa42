"""Unmodified programs of every kind run, are measured truly, and wait for a neighbour's memory.

Starting a framework is slow, so the programs run side by side: once with room, and once under ballast.
Each test then judges one program's record.
"""

import time

import pytest
from gpu.gpu_harness import KINDS, Troupe, each_of
from harness import MIB, Usage, poll, repeating

pytestmark = pytest.mark.gpu

each_kind = each_of(KINDS)


@pytest.fixture(scope="module")
def with_room(open_stage):
    with open_stage(shares=True) as stage:
        troupe, usage = Troupe(stage), Usage(stage.gpu)
        with repeating(usage.sample, 0.004):
            troupe.warm_up()
            troupe.proceed()
            troupe.collect_totals()
            time.sleep(0.5)  # each program is at its peak
            troupe.finish()
    for record in troupe.records.values():
        record.nvml_peak_bytes = usage.peak_bytes(record.pids)
    return troupe


@pytest.fixture(scope="module")
def under_ballast(open_stage):
    with open_stage() as stage:
        troupe = Troupe(stage)
        troupe.warm_up()
        ballast = stage.ballast()
        ballast.ask("leave", troupe.size_bytes // 8)  # too little even when every cache is given back
        troupe.proceed()
        troupe.watch_until_blocked()
        # The notice comes only once a wait has lasted a moment.
        poll(lambda: all("is waiting for" in r.program.stderr for r in troupe.active().values()), 4)
        ballast.ask("free")
        troupe.collect_totals()
        troupe.finish()
    return troupe


@each_kind
@pytest.mark.xdist_group("frameworks")
def test_runs_with_the_right_result(with_room, name):
    with_room.assert_finished(name)


@each_kind
@pytest.mark.xdist_group("frameworks")
def test_reported_peak_is_within_5_percent_of_nvml(with_room, name, capsys):
    record = with_room.records[name]
    reported_bytes, nvml_bytes = record.job.get("peak_bytes"), record.nvml_peak_bytes
    assert reported_bytes, f"no peak was reported: {record.job}"
    assert nvml_bytes, record.failure or f"NVML listed none of {record.pids}: is this another pid namespace?"
    with capsys.disabled():
        print(
            f"\n{name}: reported {reported_bytes / MIB:.0f} MiB, NVML {nvml_bytes / MIB:.0f} MiB"
            f" ({reported_bytes / nvml_bytes - 1:+.1%}) ",
            end="",
        )
    assert nvml_bytes >= with_room.size_bytes
    assert reported_bytes == pytest.approx(nvml_bytes, rel=0.05)


@each_kind
def test_waits_for_a_neighbour_and_then_finishes(under_ballast, name):
    under_ballast.assert_finished(name)
    record = under_ballast.records[name]
    assert "blocked" in record.states
    assert "is waiting for" in record.stderr
