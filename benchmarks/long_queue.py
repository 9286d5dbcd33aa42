"""What a long queue costs: `status`, the governor's memory, and the time for each job.

    python benchmarks/long_queue.py [--sizes 1000 10000] [--sample N]

The jobs do nothing, so all of the time is the launcher's. It runs on a simulated GPU.
The aims are `status` within 0.5 s, a governor within 150 MiB, and a time for each job that stays flat.
"""

import argparse
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from elbowroom._config import settings
from elbowroom._protocol.client import Client

AT_ONCE = 2
ELBOWROOM = (sys.executable, "-m", "elbowroom")


def lines(count: int) -> str:
    return "".join(f"echo {n} >> done # python train.py --lr 0.001 --seed {n}\n" for n in range(count))


def seconds_per_job(folder: Path, sample: int) -> float:
    """From the first job's mark to that of the last in the sample."""
    done, first_at = folder / "done", None
    while (count := done.read_bytes().count(b"\n") if done.exists() else 0) < sample:
        first_at = first_at or (count and (time.monotonic(), count))
        time.sleep(0.005 if not first_at else 0.05)
    began, before = first_at
    return (time.monotonic() - began) / (count - before)


def elbowroom(folder: Path, size: int, sample: int) -> dict[str, float]:
    environ = os.environ | {"ELBOWROOM_HOME": str(folder / "home"), "ELBOWROOM_SIMULATE": "8G"}
    environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode

    def timed(*arguments: str, text: str | None = None) -> float:
        began = time.monotonic()
        command = [*ELBOWROOM, *arguments]
        subprocess.run(
            command, input=text, text=True, env=environ, cwd=folder, check=True, capture_output=True
        )
        return time.monotonic() - began

    try:
        timed("run", "--detach", "--alone", "sh", "-c", "until [ -e go ]; do sleep 0.1; done")
        submit = timed("batch", "--detach", "--vram", "1M", "--jobs", str(AT_ONCE), "-", text=lines(size))
        figures = {"submit, s": submit}
        for flags in ((), ("--json",)):
            name = " ".join(("status", *flags))
            figures[f"{name}, s"] = statistics.median(timed("status", *flags) for _ in range(7))
        client = Client(settings.load({}, environ), environ)
        client.connect()
        governor = psutil.Process(client.governor_pid)
        (folder / "go").touch()
        figures["each job, ms"] = 1000 * seconds_per_job(folder, sample)
        status = Path(f"/proc/{governor.pid}/status").read_text()
        figures["governor's peak, MiB"] = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        if sample == size:
            timed("wait")
            assert sorted(map(int, (folder / "done").read_text().split())) == list(range(size))
        return figures
    finally:
        timed("shutdown", "--force")


def peer(folder: Path, size: int, sample: int, program: str) -> dict[str, float]:
    (folder / "jobs.txt").write_text(lines(size))
    with (folder / "jobs.txt").open() as jobs:
        command = [program, "--gpus", *map(str, range(AT_ONCE))]
        launcher = subprocess.Popen(
            command, stdin=jobs, stdout=subprocess.DEVNULL, cwd=folder, start_new_session=True
        )
    try:
        return {"each job, ms": 1000 * seconds_per_job(folder, sample)}
    finally:
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--sample", type=int, help="time only the first N jobs, while the queue is longest")
    given = parser.parse_args()
    program = shutil.which("simple_gpu_scheduler")
    if not program:
        print("The peer is left out; `pip install '.[benchmarks]'` brings it.")
    for size in given.sizes:
        sample = min(given.sample or size, size)
        for name, measure, more in (("Elbowroom", elbowroom, ()), ("simple_gpu_scheduler", peer, (program,))):
            if None not in more:
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    figures = measure(Path(folder), size, sample, *more)
                print(
                    f"{size:,} jobs, {name}: " + "; ".join(f"{k} {v:.2f}" for k, v in figures.items()),
                    flush=True,
                )


if __name__ == "__main__":
    main()
