"""Validates each request, and passes it to its handler."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any, cast, get_type_hints

import msgspec

from elbowroom._base.errors import UserError
from elbowroom._governor.connection import Connection
from elbowroom._governor.handlers import (
    cluster,
    control,
    overview,
    parking,
    rerun,
    shutdown,
    status,
    submit,
    supervision,
)
from elbowroom._governor.queue import ownership
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._protocol import requests, wire
from elbowroom._protocol.requests import Request

_Routes = list[tuple[type[Request[Any]], Callable[[Jobs, Connection, Any], Any]]]
_ALWAYS: _Routes = [
    requests.Status.route(status.status),
    requests.GetJob.route(status.get_job),
    requests.ListJobs.route(status.list_jobs),
    requests.Overview.route(overview.overview),
    requests.AskUsage.route(overview.ask_usage),
    requests.UnparkAll.route(parking.unpark_all),
    requests.Shutdown.route(shutdown.shut_down),
    requests.Handover.route(shutdown.hand_over),
    requests.Claim.route(supervision.claim),
    requests.Begin.route(supervision.begin),
    requests.Background.route(supervision.background),
    requests.UnfinishedPrograms.route(supervision.unfinished_programs),
    requests.Ending.route(supervision.ending),
    requests.Ended.route(supervision.ended),
    requests.Withdraw.route(supervision.withdraw),
    requests.Requeue.route(supervision.requeue),
    requests.TellBatch.route(supervision.tell_batch),
    requests.Cancel.route(control.cancel),
    requests.Watch.route(control.watch),
    requests.Logs.route(control.logs),
]
_UNTIL_SHUTDOWN: _Routes = [
    requests.NewBatch.route(submit.new_batch),
    requests.Submit.route(submit.submit),
    requests.Survivors.route(submit.survivors),
    requests.Rerun.route(rerun.rerun),
    requests.Park.route(parking.park),
    requests.GetParkState.route(parking.get_park_state),
    requests.IdentifyGpus.route(cluster.identify_gpus),
    requests.CheckFit.route(cluster.check_fit),
    requests.AllowGpus.route(cluster.allow_gpus),
    requests.GetFootprints.route(cluster.get_footprints),
    requests.AddFootprints.route(cluster.add_footprints),
    requests.UpdateRemote.route(cluster.update_remote),
]
HANDLERS = dict(_ALWAYS + _UNTIL_SHUTDOWN)
_TYPES = {each.kind: each for each in HANDLERS}
_log = logging.getLogger(__name__)


class _Header(msgspec.Struct):
    kind: str
    version: int


@functools.cache
def _fields_of(kind: str) -> type[msgspec.Struct]:
    request = _TYPES[kind]
    hints = (each for each in get_type_hints(request).items() if each[0] != "kind")
    fields = [(name, hint, getattr(request, name, msgspec.NODEFAULT)) for name, hint in hints]
    return msgspec.defstruct(request.__name__, fields, kw_only=True)


def decode(message: object) -> Request[Any]:
    """Return the request that a line's JSON stands for. A malformed one raises a ValidationError."""
    header = msgspec.convert(message, _Header)
    request = _TYPES.get(header.kind)
    if header.version != wire.VERSION and not (request and issubclass(request, requests.Stable)):
        raise UserError(
            "the governor is of another Elbowroom release; use that one until its running jobs end,"
            " or cancel them with `elbowroom shutdown --force`"
        )
    if not request:
        raise msgspec.ValidationError(f"its kind, {header.kind[:40]!r}, is unknown")
    return request(**msgspec.structs.asdict(msgspec.convert(message, _fields_of(header.kind))))


def answer(jobs: Jobs, client: Connection, message: object) -> dict[str, object]:
    """Carry out a request, and return the fields of its reply."""
    request = None
    try:
        request = decode(message)
        cast("dict[str, object]", message).clear()  # the request is a copy, and a long batch takes many MiB
        if not isinstance(request, requests.FromSupervisor):
            if client.has_hung_up():  # the command gave up on us, and told its user that the request failed
                return {}
            ownership.end_orphans(jobs)
        if jobs.closing_since is not None and type(request) in dict(_UNTIL_SHUTDOWN):
            raise UserError("the governor is shutting down; try again in a moment")
        value = HANDLERS[type(request)](jobs, client, request)
        reply = dict(value) if isinstance(request, requests.Stable) else {"value": value}
    except UserError as refusal:
        reply = {"refused": str(refusal), "version": wire.VERSION}
    except msgspec.ValidationError as error:
        reply = {"refused": f"the governor got a malformed request: {error}"}
    except (LookupError, TypeError, ValueError):
        _log.exception("a request failed")
        reply = {"refused": f"the governor failed because of a bug; please report {jobs.places.governor_log}"}
    if jobs.notices and request and not request.quietly:
        reply["say"], jobs.notices = jobs.notices, []
    return reply
