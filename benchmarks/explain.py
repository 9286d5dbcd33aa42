"""The CPU time and memory that `elbowroom explain` takes on huge logs, beside grep on the same file.

Each log has one device-side assert in its middle, which has to be found, at its line. grep is asked only to
count the lines that hold any of five phrases, ignoring case. No GPU is needed. Each log is written to the
temporary folder and deleted after use, so both programs read it from the page cache.
The aim is under 20 s and 200 MiB for 1 GB.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from harness import ELBOWROOM, MIB, print_table

from elbowroom._diagnose.log.transcript import plain
from elbowroom._diagnose.patterns import PATTERNS

GB = 10**9
MOST_SECONDS, MOST_BYTES = 20, 200 * MIB
FAILURE = b" RuntimeError: CUDA error: device-side assert triggered "
GREP = ["-aciE", "out of memory|cuda error|device-side assert|nccl warn|xid"]


class Log(NamedTuple):
    size_bytes: int
    filler: Callable[[random.Random], bytes]
    encoding: str = "utf-8"
    is_gzip: bool = False


def training(rng: random.Random) -> bytes:
    line = "2025-03-01 12:00:{:02} [rank{}] INFO step {} loss={:.4f} lr=3e-4 cuda:0 memory 12.3GiB run {:x}\n"
    lines = (line.format(n % 60, n % 8, n, rng.random(), rng.getrandbits(64)) for n in range(10_000))
    return "".join(lines).encode()


def prose(_: random.Random) -> bytes:
    return "\n".join(topics.values()).encode() + b"\n"  # Python's language reference


def near_misses(rng: random.Random) -> bytes:
    """Nearly every byte is a letter, and the words are those of errors."""
    words = (
        b"the of a to in is not cannot device driver failed allocate kernel tensor process library".split()
    )
    return b"".join(b" ".join(rng.choices(words, k=14)) + b".\n" for _ in range(12_000))


def fragments(rng: random.Random) -> bytes:
    """The worst case for the prefilter: the messages that it knows, each with one letter wrong."""
    phrases = sorted({plain(pattern.phrase) for pattern in PATTERNS})
    spoiled = [line for phrase in phrases for line in (f"{phrase[:-1]}q", f"q{phrase[1:]}")]
    lines = [f"{line} q" for line in spoiled if not any(phrase in line for phrase in phrases)] * 20
    rng.shuffle(lines)
    return "\n".join([*lines, ""]).encode()


def complaints(rng: random.Random) -> bytes:
    """Hard on the close reading: long errors about the GPU, no two alike, in words that it does not know."""
    lines = (f"cuda Error: no {''.join(rng.choices('abcde-', k=rng.randrange(800)))}\n" for _ in range(3000))
    return "".join(lines).encode()


def flood(rng: random.Random) -> bytes:
    line = "CUBLAS error: memory mapping error (11) in magma_dgetrf_gpu at src/dgetrf_gpu.cpp:{}\n"
    return "".join(line.format(rng.randrange(400)) for _ in range(10_000)).encode()


LOGS = {
    "training": Log(GB, training),
    "prose": Log(GB, prose),
    "near-misses": Log(GB, near_misses),
    "fragments": Log(GB, fragments),
    "complaints": Log(GB, complaints),
    "flood": Log(GB, flood),
    "short-lines": Log(GB, lambda _: b"1\n" * 500_000),
    "random-bytes": Log(GB, lambda rng: b"\n\n" + rng.randbytes(10**6) + b"\n"),
    "utf-16": Log(GB, training, encoding="utf-16-le"),
    "gzip": Log(GB, training, is_gzip=True),
    "one-line": Log(GB // 10, lambda rng: training(rng).replace(b"\n", b" ")),
}


def write(log: Log, path: Path, scale: float) -> int:
    """Returns the failure's line."""
    filler, failure = log.filler(random.Random(0)), FAILURE
    lines = filler.count(b"\n")
    if log.encoding != "utf-8":
        filler, failure = (text.decode().encode(log.encoding) for text in (filler, failure))
    copies = max(round(log.size_bytes * scale / len(filler) / 2), 1)
    if log.is_gzip:
        filler, failure = gzip.compress(filler), gzip.compress(failure)
    with path.open("wb") as file:
        file.writelines([filler] * copies + [failure] + [filler] * copies)
    return lines * copies + 1


def measure(command: list[str]) -> tuple[float, int, bytes]:
    """Seconds of CPU time, peak resident bytes, and output."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"}) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
        process.returncode = 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="*", metavar="LOG", help=f"any of {', '.join(LOGS)} (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="of the full sizes, for a quick look")
    arguments = parser.parse_args()
    if unknown := set(arguments.logs) - set(LOGS):
        parser.error(f"there is no log called {min(unknown)}; choose from {', '.join(LOGS)}")
    rows = [("log", "size", "explain", "peak memory", "grep", "result")]
    for name in arguments.logs or LOGS:
        log = LOGS[name]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "job.log")
            line = write(log, path, arguments.scale)
            seconds, peak_bytes, output = measure([*ELBOWROOM, "explain", "--json", str(path)])
            grep_seconds = measure(["zgrep" if log.is_gzip else "grep", *GREP, str(path)])[0]
        diagnosis = json.loads(output)
        is_right = diagnosis["cause"] == "device-assert" and diagnosis["evidence"][0]["line"] == line
        is_within = seconds < MOST_SECONDS and peak_bytes < MOST_BYTES
        result = "WRONG" if not is_right else "ok" if is_within else "OVER"
        size = f"{log.size_bytes * arguments.scale / 1e6:.0f} MB"
        rows.append(
            (name, size, f"{seconds:.1f} s", f"{peak_bytes / MIB:.0f} MiB", f"{grep_seconds:.1f} s", result)
        )
    print_table(rows)
    return any(row[-1] == "WRONG" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
