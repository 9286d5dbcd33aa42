"""A Ray task or trial as a job of its node's governor. Ray's worker runs it, and is its supervisor too."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import socket
import threading
import time
from collections.abc import Iterator, Mapping

import ray

from elbowroom._base.errors import UserError
from elbowroom._base.messages import say
from elbowroom._config import fingerprint
from elbowroom._cuda import driver
from elbowroom._jobs import environment, submission
from elbowroom._model.reasons import from_text
from elbowroom._platform import native
from elbowroom._protocol import notifications, requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import ExitReport, Result, Submission
from elbowroom._ray.leases import SLIVER, Leases
from elbowroom._ray.node import NodeGovernor, confined
from elbowroom._runtime.guard import guard

_POLL_SECONDS = 0.1
_GATHER_SECONDS = 3.0  # each task waits so long for a GPU that other Ray work holds
_NOTICE_SECONDS = 15.0
_DEEPEST, _WIDEST = 4, 64  # of the arguments, as far as they tell one call from another
_used = threading.Lock()  # never released: CUDA's choice of GPUs is for the life of the process


class Cancelled(RuntimeError):
    def __init__(self, text: str = "its job was cancelled through Elbowroom, on its node") -> None:
        super().__init__(text)


@contextlib.contextmanager
def admitted(name: str, family: str, arguments: object) -> Iterator[None]:
    if not (names := ray.get_runtime_context().get_accelerator_ids()["GPU"]):
        yield
        return
    if not _used.acquire(blocking=False):
        raise RuntimeError(f"{name} needs a worker of its own; leave out max_calls, or Tune's reuse_actors")
    node = NodeGovernor(native.without_shim(os.environ))
    client = node.client
    with contextlib.closing(client):
        try:
            job = _queue(node, [*map(str, names)], _describe(client, name, family, arguments))
        except UserError as error:
            raise RuntimeError(f"{name} cannot run on {socket.gethostname()}: {error}") from None
        guard()
        report: Result = {"state": "failed", "exit_code": 1, "reason": None}
        try:
            with _listening(client):
                yield
            report = {"state": "finished", "exit_code": 0, "reason": None}
        except (Cancelled, KeyboardInterrupt, SystemExit, GeneratorExit):  # Tune stops a trial by the third
            report = {"state": "cancelled", "exit_code": None, "reason": from_text("it was stopped early")}
            raise
        finally:
            ram_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            ending: ExitReport = {**report, "ram_bytes": ram_bytes, "watched": client.socket is not None}
            client.tell(requests.Ended(job=job, report=ending))


def _describe(client: Client, name: str, family: str, arguments: object) -> Submission:
    options = client.settings.options._replace(devices=None, after=(), restartable=False)
    keys = {
        "family_key": fingerprint.digest(family),
        "exact_key": fingerprint.digest((family, outline(arguments))),
    }
    return submission.describe([name], options, client.environ, name=name, **keys)


def outline(value: object, depth: int = _DEEPEST) -> object:
    """Return what may decide a call's footprint: its plain values, and the shapes of its arrays."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str):
        return value[:1000]
    if depth and isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else value
        return len(value), [outline(item, depth - 1) for _, item in zip(range(_WIDEST), items, strict=False)]
    shape = getattr(value, "shape", None)
    return type(value).__name__, tuple(shape) if isinstance(shape, tuple) else None


def _has_own_gpus() -> bool:
    """Return whether the task needs no lease: Ray gave it more than a sliver, or CUDA has chosen its GPUs."""
    group = ray.util.get_current_placement_group()
    shares = [ray.get_runtime_context().get_assigned_resources(), *(group.bundle_specs if group else ())]
    cuda = driver.loaded()
    return any(each.get("GPU", 0) > 2 * SLIVER for each in shares) or bool(cuda and cuda.uuids())


def _queue(node: NodeGovernor, own: list[str], description: Submission) -> int:
    """Submit the job, and return its id once it may run, with this process's variables set."""
    client, leases = node.client, None if _has_own_gpus() else Leases(os.getpid())
    notice_at = time.monotonic() + _NOTICE_SECONDS
    while not (allowed := node.identify(leases.adjust(leases.total) if leases else own)) or (
        leases and leases.is_gathering(_GATHER_SECONDS)
    ):
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > notice_at:
            notice_at = float("inf")
            say(f"{description['spec']['name']} is queued: Ray has no whole GPU free on this node.")
    reply = submission.submit_own(client, confined(description, allowed, 1 if leases else len(own)))
    [job] = reply["jobs"]
    while (gpus := submission.poll_start(client, "it")) is None:
        client.wait(_POLL_SECONDS)
        if leases and (lent := node.identify(leases.adjust(leases.total))) != allowed:
            client.ask(requests.AllowGpus(job=job, gpus=(allowed := lent)))
    if leases:
        leases.adjust(0, [name for name, uuid in node.uuids.items() if uuid in gpus])
    no_park = client.settings.options.no_park
    os.environ.pop(native.NO_PARK_VARIABLE, None)  # Ray may have been started inside another job
    os.environ.update(
        environment.for_job(client, os.environ, job, [*gpus], reply["machine"], command=(), no_park=no_park)
    )
    return job


@contextlib.contextmanager
def _listening(client: Client) -> Iterator[None]:
    """Lend the client to a thread, which prints notices and replaces a governor that dies."""
    task = threading.get_ident()
    stop, stopper = socket.socketpair()

    def listen() -> None:
        while not client.wait(None, stop.fileno()):
            for message in client.news():
                if isinstance(message, notifications.Notice):
                    say(str(message.reason))
                elif isinstance(message, notifications.Terminate | notifications.Closing):
                    # Not a signal: Ray would take a dead worker for an accident, and run the task again.
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(task), ctypes.py_object(Cancelled)
                    )

    thread = threading.Thread(target=listen, daemon=True)
    with stop, stopper:
        thread.start()
        try:
            yield
        finally:
            stopper.send(b"!")
            thread.join()
