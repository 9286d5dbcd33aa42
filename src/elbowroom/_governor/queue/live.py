"""A job or batch that has not ended, and who is to hear of it."""

from __future__ import annotations

from dataclasses import dataclass

from elbowroom._cuda.shared_page import SharedPage
from elbowroom._governor.connection import Peer
from elbowroom._governor.queue.store import Record
from elbowroom._model.reasons import Reason
from elbowroom._protocol.notifications import AboutJob


@dataclass(slots=True)
class Live:
    record: Record
    holder: Peer | None = None  # `run`, a supervisor, or the batch while the job has no supervisor
    batch: Peer | None = None
    shown: tuple[str, bool] = ("queued", False)
    saved_peak_bytes: int = 0
    has_tree: bool = False
    standalone: SharedPage | None = None
    cancelled: Reason | None = None  # the reason, while its holder is ending it

    def notify(self, notification: AboutJob) -> None:
        for peer in {self.holder, self.batch}:
            if peer:
                peer.notify(notification)
