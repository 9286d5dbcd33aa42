"""`report` as a command, and its page in Chromium."""

import os
import shutil

import pytest
from _ui.scenes import HOSTILE, findings, holds, night, run
from support.harness import AT_ONCE, acting, until

from elbowroom._diagnose.diagnosis import Diagnosis, Evidence, Location
from elbowroom._flight import timeline
from elbowroom._flight.timeline import Change, Rescue
from elbowroom._ui.report import gather
from elbowroom._ui.report.page import MOST_LANES, render


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, which must ask for nothing else and raise no complaint."""
    tabs, noise, path = [], [], tmp_path / "page.html"

    def open_page(html, width=1200, **options):
        path.write_text(html, encoding="utf-8")
        tabs.append(
            tab := browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options)
        )
        tab.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))
        tab.on("console", lambda message: noise.append(message.text))
        tab.goto(path.as_uri())
        return tab

    yield open_page
    for tab in tabs:
        tab.close()
    assert noise == []


def words(tab, selector):
    return " ".join(tab.inner_text(selector).split())


def is_too_wide(tab):
    return tab.evaluate("document.documentElement.scrollWidth > window.innerWidth")


def report(machine, *arguments):
    return machine.elbowroom("report", "--output", "-", *arguments).succeeds().out


def test_a_night_with_a_wait_a_park_a_rescue_and_a_failure(machine, visit):
    def has_recorded(number, state):
        return state in [change.state for change in timeline.read(machine.places.flight(number)).changes]

    machine.foreigner("need:512", "-").prints("took")
    holder = machine.actor("cache:6000", "need:5000", "-", flags=(*AT_ONCE, "--label", "holder"))
    holder.prints("took 5000")
    waiter = machine.actor("need:4096", "-", flags=(*AT_ONCE, "--label", "waiter"))
    until(lambda: has_recorded(2, "blocked"))
    assert "1 blocked" in words(visit(report(machine)), "h1")
    machine.elbowroom("park", "1").succeeds()
    until(lambda: has_recorded(1, "parked"))
    waiter.succeeds()
    machine.elbowroom("unpark", "1").succeeds()
    holder.succeeds()
    machine.wait(machine.detach(*AT_ONCE, "--", "python", "-c", "import no_such_module"))

    assert "wrote elbowroom-report.html, on 3 jobs" in machine.elbowroom("report").succeeds().err
    tab = visit((machine.work / "elbowroom-report.html").read_text())
    assert words(tab, "h1") == "3 jobs: 2 finished, 1 failed" and words(tab, ".badge") == "simulated GPU"
    assert [words(tab, f"#{kind} > b") for kind in ("parked", "rescued")] == ["1", "1"]
    assert "waiting for 4.0 GiB on GPU 0" in words(tab, "#events")
    assert "No module named 'no_such_module'" in words(tab, "#failures")
    for mark in ("#job-1 i.parked", "#job-1 i.rescued", "#job-2 i.blocked", "#job-3 .cross", "path.foreign"):
        assert tab.locator(mark).first.is_visible(), mark
    assert [tab.locator(f"path[data-job='{number}']").count() for number in (1, 2, 3)] == [1, 1, 0]


def test_an_id_chooses_a_batch_or_a_job_and_shows_the_rest_as_others(machine, visit):
    machine.holder(1024)
    lines = [f"[label=line{each}] {acting('need:1024', f'touch:{each}', 'await:go')}" for each in (1, 2)]
    batch = machine.detach_batch(lines, *AT_ONCE)
    machine.has("1", "2")
    until(
        lambda: all(
            any(each.own_bytes for each in timeline.read(machine.places.flight(number)).samples)
            for number in (1, 3, 4)
        )
    )
    machine.touch("go")
    machine.wait(batch)
    tab = visit(report(machine, str(batch)))
    assert words(tab, "h1") == "Both jobs finished" and "batch 2 (" in tab.title()
    assert tab.locator("path.others").is_visible()
    assert [" ".join(each.split()) for each in tab.locator(".who").all_inner_texts()] == [
        "3 line1",
        "4 line2",
    ]
    assert words(visit(report(machine, "4")), ".who") == "4 line2"


def test_a_stretch_is_followed_beyond_the_first_records(machine, monkeypatch):
    monkeypatch.setattr(gather, "LATEST_RECORDS", 2)
    machine.batch(["true"] * 5, *AT_ONCE).succeeds()
    assert len(gather.gather(machine._client(), None).runs) == 5


def test_jobs_without_a_flight_record_are_still_reported(machine):
    machine.run("--", "true").succeeds()
    shutil.rmtree(machine.places.flight(1))
    assert "no record of the memory, waits, parks or rescues of 1 job." in report(machine)


def test_refusals(machine):
    (machine.work / "elbowroom-report.html").write_text("yesterday's")
    machine.elbowroom("report").is_refused("no jobs to report on")
    machine.elbowroom("report", "9").is_refused("no job 9")
    machine.elbowroom("report", "night.html").is_refused("not a job's id")
    assert (machine.work / "elbowroom-report.html").read_text() == "yesterday's"
    machine.run("--", "true").succeeds()
    for path in ("missing/night.html", ".", "/dev/full"):
        machine.elbowroom("report", "--output", path).is_refused("cannot write", "--output")


def test_bands_are_to_scale_and_in_line_with_the_lanes(visit):
    tab = visit(render(findings([run(1, 0, 100, holds(0, 20)), run(2, 25, 75, holds(25, 40))])))
    plot, band = (tab.locator(each).bounding_box() for each in (".plot svg", "path[data-job='2']"))
    left, top, width, height = (plot[key] for key in ("x", "y", "width", "height"))
    expected = {"x": left + width / 4, "y": top + height / 4, "width": width / 2, "height": height / 2}
    assert band == pytest.approx(expected, abs=3)
    lane = tab.locator("#job-2 i.running").bounding_box()
    assert (lane["x"], lane["width"]) == pytest.approx((expected["x"], expected["width"]), abs=1)
    assert words(tab, "#saving") == "Time saved up to 50 s Took 1 min 40 s One at a time 2 min 30 s"


def test_no_saving_is_claimed_where_there_was_none(visit):
    assert words(visit(render(findings([run(1, 0, 10), run(2, 15, 25)]))), "#saving > b") == "None"


@pytest.mark.parametrize("width", [400, 1200])
def test_commands_and_labels_stay_text(visit, width):
    runs, diagnoses = [], {}
    for number, text in enumerate(HOSTILE, 1):
        texts = dict.fromkeys(("label", "name", "command", "reason", "directory"), text)
        entries = holds(0, 15), Change(5, "blocked", text), Rescue(6, text, text, 1)
        runs.append(run(number, 0, 10, *entries, state="failed", **texts))
        diagnoses[number] = Diagnosis("x", f"`{text}`", (Evidence(1, text),), (text,), Location(text, 1))
    tab = visit(render(findings(runs, diagnoses=diagnoses)), width)
    assert tab.locator("script, img").count() == 0 and tab.evaluate("window.hacked") is None
    for number in range(1, len(HOSTILE) + 1):
        tab.click(f"#job-{number} summary")
    assert tab.inner_text("#job-3 pre") == HOSTILE[2]
    assert tab.inner_text("#job-4 pre").startswith("\\u202eevil \\udcff 訓練する🚀")
    assert not is_too_wide(tab)


def test_it_follows_the_browser_into_the_dark(visit):
    html, style = render(night(8, 1)), "getComputedStyle(document.body).backgroundColor"
    light, dark = (visit(html, color_scheme=scheme).evaluate(style) for scheme in ("light", "dark"))
    assert int(light[4:].split(",")[0]) > 200 and int(dark[4:].split(",")[0]) < 50


def test_a_large_night_lists_every_failure_among_a_bounded_number_of_jobs(visit):
    found = night(2000, 8)
    tab = visit(render(found))
    assert words(tab, "h1").startswith("2,000 jobs:") and not is_too_wide(tab)
    assert (tab.locator(".chart").count(), tab.locator("details").count()) == (8, MOST_LANES)
    assert tab.locator(".cross").count() == sum(each.has_failed for each in found.runs) > 0
    assert tab.evaluate(
        "[...document.querySelectorAll('a[href]')].every(a => document.querySelector(a.getAttribute('href')))"
    )
