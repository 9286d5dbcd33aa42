"""A job or batch that has not ended, with the connections that are notified about it."""

from __future__ import annotations

from dataclasses import dataclass, field

from elbowroom._cuda.shared_page import SharedPage
from elbowroom._governor.connection import Connection
from elbowroom._governor.queue.store import Record
from elbowroom._model.reasons import Reason
from elbowroom._protocol.notifications import AboutJob, Notice


@dataclass(slots=True)
class LiveJob:
    record: Record
    owner_client: Connection | None = None  # `run`, a supervisor, or the batch until there is a supervisor
    batch_client: Connection | None = None
    notified_state: tuple[str, bool] = ("queued", False)
    saved_peak_bytes: int = 0
    has_tree: bool = False
    is_taken_over: bool = False  # it was running under an earlier governor
    standalone: SharedPage | None = None
    cancelled: Reason | None = None  # the reason, while its owner is ending it
    used_gpus: dict[str, int] = field(default_factory=dict)  # the latest on which it had or wanted a context
    script: LiveJob | None = None  # if it is one of a script's programs
    ending: Reason | None = None  # why a script's supervisor is ending it
    stderr: str = ""  # the path of such a program's

    @property
    def gpus(self) -> dict[str, int]:
        """The GPUs that it was given or, if it has gone to others, those that it uses."""
        return self.record.gpus if self.used_gpus.keys() <= self.record.gpus.keys() else self.used_gpus

    def notify(self, notification: AboutJob) -> None:
        for client in {self.owner_client, self.batch_client}:
            if client:
                client.notify(notification)
        if isinstance(notification, Notice):
            self.announce(notification.reason)

    def announce(self, reason: Reason) -> None:
        """Tell an attached batch about a script's program, of which it knows nothing itself."""
        if self.script and self.script.batch_client:
            self.script.batch_client.notify(Notice(job=self.script.record.id, reason=reason))
