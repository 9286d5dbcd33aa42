"""Runs a small sweep with waits, a park, a rescue and a failure, and saves pictures of `top` and `report`.

On a real GPU, which ballast cuts to 24 GiB, the jobs are PyTorch trainings beside a notebook; that needs
torchvision and CuPy too. With no GPU, or with ELBOWROOM_SIMULATE set, stand-ins run on a simulated one, and
the pictures and their names say so.

It writes top.svg and report.html, and report.png of its charts if Chromium and Playwright are there. It exits
with 1 if the report lacks one of the four.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import importlib.util
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pynvml
from harness import ELBOWROOM, PROGRAMS, START_TIMEOUT_S, Gpu, Program, Stage, StepFailed
from sweeps.venue import Venue
from sweeps.workloads import CAPACITY_GIB, TRAIN, Training

from elbowroom._config import settings
from elbowroom._protocol.client import Client
from elbowroom._ui.report.gather import gather
from elbowroom._ui.report.page import render
from elbowroom._ui.top.app import Top
from elbowroom._ui.top.feed import Feed

ACTOR = Path(__file__).resolve().parents[1] / "tests/_jobs/programs/actor.py"
PYTHON = Path(sys.executable)
NOTEBOOK_MIB = 12 << 10
BUSY_AT_MOST_S, SWEEP_AT_MOST_S = 40, 150
SCREEN = (110, 26)

# Each with the MiB that its stand-in holds while it trains, and as it evaluates. The former is declared, so
# that they are sure to collide. The first one's evaluation does not fit beside the notebook, and the second
# one's does not fit at all.
SWEEP = (
    (Training("resnet18", 64, 200, 1792), 2500, 14000),
    (Training("resnet34", 32, 60, 60000), 2000, 34000),
    (Training("mobilenet_v2", 32, 120, 192), 3200, 4000),
    (Training("transformer", 24, 220, 384), 2600, 4500),
    (Training("resnet50", 48, 120, 256), 5200, 7000),
    (Training("efficientnet_b0", 32, 100, 256), 3600, 6000),
    (Training("vgg11", 48, 100, 128), 4800, 6500),
)


def real_gpu() -> Gpu | None:
    with contextlib.suppress(pynvml.NVMLError):
        return None if os.environ.get("ELBOWROOM_SIMULATE") else Gpu()
    return None


@contextlib.contextmanager
def staged(gpu: Gpu | None) -> Iterator[Stage]:
    if gpu is None:
        os.environ["ELBOWROOM_SIMULATE"] = f"{CAPACITY_GIB}G"
        with Stage(None) as stage:
            shutil.copy(ACTOR, stage.folder)
            yield stage
        return
    if missing := [name for name in ("torch", "torchvision", "cupy") if not importlib.util.find_spec(name)]:
        sys.exit(f"On a real GPU this needs {' and '.join(missing)}; or set ELBOWROOM_SIMULATE=24G.")
    with Stage(gpu) as base, Venue(gpu, base, cache_bytecode=True).stage() as stage:
        shutil.copy(TRAIN, stage.folder)
        shutil.copy(PROGRAMS / "notebook.py", stage.folder)
        yield stage


def start(stage: Stage) -> tuple[Program, Program]:
    """The notebook, once it has its data, and then the batch."""
    cells = ["actor.py", "cache:20000", "sleep:2", f"need:{NOTEBOOK_MIB}", "-", "work:1.5"]
    words = ["notebook.py", NOTEBOOK_MIB] if stage.gpu else cells
    run = [*ELBOWROOM, "run", "--label", "notebook", "--idle-after", "3s", "--vram", f"{NOTEBOOK_MIB}M", "--"]
    notebook = stage.start("notebook", [*run, PYTHON.name, *words])
    notebook.expect("took", START_TIMEOUT_S)
    if not stage.gpu:
        notebook.expect("took")  # the first was its cache
    with (stage.folder / "sweep.txt").open("w") as sweep:
        for training, usual_mib, peak_mib in SWEEP:
            real = f"train.py --result {training.model}.json {training.arguments}"
            steps = f"need:{usual_mib} work:{training.steps / 40} need:{peak_mib - usual_mib} work:1"
            command = real if stage.gpu else f"actor.py {steps}"
            print(
                f"[label={training.model} vram={usual_mib}M] {PYTHON.name} {command}",
                file=sweep,
            )
    return notebook, stage.start("batch", [*ELBOWROOM, "batch", "sweep.txt"])


async def watch(feed: Feed, notebook: Program, batch: Program) -> str:
    """Keeps the notebook at work until a job has to wait. Returns the frame that has the most to show."""
    began, has_waited = time.monotonic(), False
    best, top = ((0, 0), ""), Top(feed, feed.overview())
    async with top.run_test(size=SCREEN):
        while batch.process.poll() is None:
            await asyncio.sleep(0.25)
            overview, elapsed_s = top.board.overview, time.monotonic() - began
            if elapsed_s > SWEEP_AT_MOST_S:
                raise StepFailed(f"the sweep has not ended in {SWEEP_AT_MOST_S} s")
            has_waited |= "blocked" in overview["counts"]
            if not has_waited and elapsed_s < BUSY_AT_MOST_S:
                notebook.send("work:0.05")
            shares = [share for gpu in overview["devices"] for share in gpu["jobs"]]
            variety = len(overview["counts"]) + any(share["cached_bytes"] for share in shares)
            if (score := (variety + min(len(shares), 3), len(shares))) > best[0]:
                best = score, top.export_screenshot()
    return re.sub(r"@font-face \{.*?\}", "", best[1], flags=re.DOTALL)  # which would be fetched from the web


def photograph(page: Path) -> None:
    if not (chromium := shutil.which("chromium")) or not importlib.util.find_spec("playwright"):
        print(f"No browser here. Where there is one: python benchmarks/screenshots.py --photograph {page}")
        return
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        tab = browser.new_page(viewport={"width": 1200, "height": 910}, device_scale_factor=1.5)
        tab.goto(page.resolve().as_uri())
        tab.screenshot(path=page.with_suffix(".png"))
    print(f"Wrote {page.with_suffix('.png')}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--output", type=Path, metavar="FOLDER", help="where to write the pictures")
    choice.add_argument("--photograph", type=Path, metavar="HTML", help="only make the PNG of a saved report")
    options = parser.parse_args()
    if options.photograph:
        photograph(options.photograph)
        return 0

    os.environ["PATH"] = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"  # so that no picture has a path
    gpu, began = real_gpu(), time.monotonic()
    options.output.mkdir(parents=True, exist_ok=True)
    prefix = "" if gpu else "simulated-"
    picture, page = options.output / f"{prefix}top.svg", options.output / f"{prefix}report.html"
    try:
        with staged(gpu) as stage:
            notebook, batch = start(stage)
            clients = [Client(settings.load({}, stage.environment), stage.environment) for _ in range(2)]
            picture.write_text(asyncio.run(watch(Feed(clients[0]), notebook, batch)), encoding="utf-8")
            notebook.finish(START_TIMEOUT_S)
            findings = gather(clients[1], None)
            page.write_text(render(findings), encoding="utf-8")
            print(notebook.stderr, batch.stderr, sep="")
    except StepFailed as error:
        sys.exit(f"Stopped early: {error}")
    print(f"Wrote {picture} and {page}, from {gpu or 'a simulated GPU'}, in {time.monotonic() - began:.0f} s")
    photograph(page)

    seen = {
        "a wait": any(run.seconds("blocked") for run in findings.runs),
        "a park": any(run.seconds("parked") for run in findings.runs),
        "a rescue": any(run.rescues for run in findings.runs),
        "exactly one failure": sum(run.has_failed for run in findings.runs) == 1,
    }
    if lacking := [name for name, is_there in seen.items() if not is_there]:
        print(f"The report lacks {' and '.join(lacking)}.")
    return bool(lacking)


if __name__ == "__main__":
    sys.exit(main())
