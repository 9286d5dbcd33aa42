"""What a batch and one of its nodes say to each other. Each call carries orders, and brings back a report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from elbowroom._config.options import Options
from elbowroom._model.reasons import Reason
from elbowroom._protocol.notifications import Notice, StateChanged
from elbowroom._protocol.requests import Footprints
from elbowroom._protocol.schema import Fit, Result, Submission


class BatchInfo(NamedTuple):
    """What holds for the whole batch."""

    name: str
    directory: str
    environ: dict[str, str]


class Assignment(NamedTuple):
    job: int  # its id where it was submitted
    title: str
    command: str
    options: Options
    description: Submission
    num_gpus: int


@dataclass
class Orders:
    """An attempt is one job's stay on one node, and has a number of its own."""

    number: int = 0  # orders whose report went astray are sent again, and must be obeyed once
    footprints: Footprints = field(default_factory=dict)
    queue: dict[int, Assignment] = field(default_factory=dict)  # by attempt
    begin: list[int] = field(default_factory=list)
    withdraw: list[tuple[int, Reason]] = field(default_factory=list)
    signal: list[tuple[int, int]] = field(default_factory=list)  # with its number
    candidates: list[Assignment] = field(default_factory=list)  # is there room for these?
    most_gpus: int | None = None
    gpus: list[str] = field(default_factory=list)  # those that Ray has lent,
    has_all_gpus: bool = False  # and whether it has no others


class Declined(NamedTuple): ...


class Ready(NamedTuple):
    job: int  # its id on the node
    gpus: dict[str, int]


class Output(NamedTuple):
    data: bytes


class Finished(NamedTuple):
    result: Result
    footprint: dict[str, Any] | None
    log_bytes: int
    flight: dict[str, bytes]


News = Declined | Ready | StateChanged | Notice | Output | Finished


@dataclass
class Report:
    news: list[tuple[int, News]] = field(default_factory=list)  # each with its attempt
    fits: dict[int, Fit] = field(default_factory=dict)  # on the candidates, by job
    gpu_bytes: int = 0  # of its largest
    busy_gpus: list[str] = field(default_factory=list)
    is_simulated: bool = False
