"""Tells a batch whose jobs take turns on a GPU, once, that it might gain from `--mps`."""

from __future__ import annotations

import contextlib
import shutil
from collections import Counter
from collections.abc import Callable, Collection

from elbowroom._base.errors import UserError
from elbowroom._platform import mps
from elbowroom._protocol import requests
from elbowroom._protocol.client import BRIEF_SECONDS, Client

LEAST_JOBS = 4
PERIOD_SECONDS = 10.0  # that many must hold memory on one GPU at two looks in a row


class Hint:
    def __init__(self, client: Client, now: float, say: Callable[[str], None]) -> None:
        self._client, self._say, self._looked_at = client, say, now
        self._is_open = not mps.has_daemon(client.environ)
        self._earlier: set[tuple[int, int]] = set()

    def consider(self, started: Collection[int], now: float) -> None:
        """`started` has the batch's running jobs."""
        if not self._is_open or len(started) < LEAST_JOBS or now - self._looked_at < PERIOD_SECONDS:
            return
        self._looked_at, present = now, set()
        with contextlib.suppress(UserError):
            jobs = self._client.ask(requests.Status(most_lined_up=0), BRIEF_SECONDS)["status"]["jobs"]
            running = (job for job in jobs if job["id"] in started and job["state"] == "running")
            present = {(job["id"], gpu) for job in running if job["gpu_bytes"] for gpu in job["devices"]}
        lasting, self._earlier = Counter(gpu for _, gpu in present & self._earlier), present
        for gpu, most in lasting.most_common(1):
            self._is_open = most < LEAST_JOBS
            if not self._is_open and shutil.which(mps.CONTROL, path=self._client.environ.get("PATH")):
                self._say(
                    f"{most} jobs take turns on GPU {gpu}. With `batch --mps` they would run side by side,"
                    " which is faster where each leaves the GPU partly idle."
                )
