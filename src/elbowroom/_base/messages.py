"""Prints Elbowroom's messages, and formats the pieces that they share."""

import contextlib
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from elbowroom._base.secrets import hide

PREFIX = "elbowroom: "  # of each message; in a log, nothing else tells ours from the program's


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that none reaches the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def say(text: str) -> None:
    """Print a message to stderr, without secrets. It never raises, and never stops the process."""
    # With SIGTTOU blocked, a write from the background goes through even under `stty tostop`.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU]) if sys.platform != "win32" else None
    with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, hung up, or never open
        sys.stderr.write(f"{PREFIX}{printable(hide(text))}\n")
        sys.stderr.flush()
    if before is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def some(items: Sequence[str], most: int = 5) -> str:
    """Join the first few items with commas, and count the rest."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def tally(batch: Mapping[str, Any]) -> str:
    """Return how many of a batch's jobs are in each state, and the ids of the first that failed."""
    counts, named = batch["tally"], batch["failures"]
    order = ("finished", "failed", "lost", "cancelled", "running", "blocked", "parked", "queued")
    text = ", ".join(f"{counts[state]} {state}" for state in order if counts.get(state)) or "no jobs"
    if named:
        text += f"; see {'jobs' if named[1:] else 'job'} {', '.join(map(str, named))}"
    more = counts.get("failed", 0) + counts.get("lost", 0) - len(named)
    return f"{text} and {more} more" if more else text


def gpu_names(indices: list[int], *, simulated: bool) -> str:
    if not indices:
        return "the CPU"
    return f"{'simulated ' * simulated}GPU{'s' * (len(indices) > 1)} {','.join(map(str, indices))}"


def shortened(text: str, most: int = 160) -> str:
    """Return the text on one line and without secrets. A long one loses its middle: sweeps differ at ends."""
    text = " ".join(hide(text).split())
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"
