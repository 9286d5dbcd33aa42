"""A batch's progress, with the node beside each GPU."""

from __future__ import annotations

from elbowroom._base import messages
from elbowroom._base.messages import shortened
from elbowroom._ui.progress import Progress


class ClusterProgress(Progress):
    def start_on(self, job: int, node: str, gpus: list[int], now: float, *, simulated: bool) -> None:
        row = self._active[job] = self.rows[job]
        row.state, row.started_at = "running", now
        row.where = f"{messages.gpu_names(gpus, simulated=simulated)} of {node}"
        if not self._panel:
            self.say(f"{row.heading} starts on {row.where}: {shortened(row.command)}")

    def put_back(self, job: int) -> None:
        row = self._active.pop(job)
        row.state, row.started_at = "queued", None
