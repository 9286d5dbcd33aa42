"""What the governor tells a command unasked."""

from elbowroom._model.reasons import Code, Reason
from elbowroom._model.states import LiveState
from elbowroom._protocol.schema import Result
from elbowroom._protocol.wire import Message

SHUT_DOWN = Reason(Code.CANCELLED_BY, what="`elbowroom shutdown --force`")  # it goes with `Closing`


class Notification(Message): ...


class AboutJob(Notification):
    job: int


class Start(AboutJob):
    """The job may run. It is sent again after each `Claim`."""

    gpus: dict[str, int]  # nvidia-smi's number for each UUID


class StateChanged(AboutJob):
    state: LiveState
    waiting: bool  # its --timeout stands still


class Notice(AboutJob):
    """Something that the job's user should read."""

    reason: Reason
    once: bool = False  # a batch prints it for the first of its jobs only


class Restart(AboutJob):
    """Kill the job, and send `Requeue`."""


class Terminate(AboutJob):
    """End the job or batch, which has been cancelled."""

    reason: Reason


class Over(AboutJob):
    """The job or batch has ended, or will never start."""

    result: Result


class Closing(Notification):
    """End your jobs, and start no other governor."""


class Unreachable(Notification):
    """No governor could be started. The client makes this one itself."""

    text: str


BY_KIND = {each.kind: each for each in (Start, StateChanged, Notice, Restart, Terminate, Over, Closing)}
