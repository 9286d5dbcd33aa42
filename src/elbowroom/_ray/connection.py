"""Joins a Ray cluster, or starts a private one. Ray itself would retry a bad address for many minutes."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import re
import secrets
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

from elbowroom._base.errors import UserError
from elbowroom._base.suggestions import shown
from elbowroom._config import settings

LOCAL = "local"
NO_RAY = "Ray is not installed; add the extra elbowroom[ray], or run `pip install ray`"
_ANSWER_SECONDS = 4.0
_JOIN_SECONDS = 45.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_HTTP2_SETTINGS = b"\4"
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR}
_TOKEN = secrets.token_hex(32)  # Ray reads it once in the life of a process
_FIX = "start one with `ray start --head`, or use the address local"


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise UserError(NO_RAY)


def confine() -> None:
    """Make any Ray that this process starts listen on loopback alone, and call no other host."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, Ray's only switch for that
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with no dashboard and no reporting, this server asks three clouds' metadata addresses who we are.
    node.Node.start_api_server = lambda *_, **__: None


@contextlib.contextmanager
def connected(address: str, *, for_commands: bool = False) -> Iterator[None]:
    """Join or start a cluster. `for_commands` keeps a local one small: a batch needs no cores or objects."""
    require_ray()
    with contextlib.ExitStack() as undo:
        if address == LOCAL:
            _start(undo, for_commands=for_commands)
        else:
            _join(address, for_commands=for_commands)
        import ray

        undo.callback(ray.shutdown)
        try:
            yield
        except ray.exceptions.RayError as error:
            raise UserError(f"the Ray cluster has failed: {gist(error)}") from error


def _start(undo: contextlib.ExitStack, *, for_commands: bool) -> None:
    gpus = settings.load({}, os.environ).simulated_gpus
    # Loopback is open to the machine's other users, and whoever reaches Ray can run code as us.
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
    variables["RAY_worker_niceness"] = "0"  # jobs would inherit Ray's 15
    for name, value in variables.items():
        if name not in os.environ:
            os.environ[name] = value
            undo.callback(os.environ.pop, name, None)
    confine()
    import ray

    folder = tempfile.mkdtemp(prefix="elbowroom-ray-", dir="/tmp")  # TMPDIR may be too long for a socket
    undo.callback(shutil.rmtree, folder, ignore_errors=True)
    small = {"num_cpus": 1, "object_store_memory": 100 << 20, "log_to_driver": False}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(gpus) if visible is None else min(len(gpus), len(re.findall(r"[^,]+", visible)))
    try:
        ray.init(
            LOCAL,
            num_gpus=count if gpus else None,
            resources={"TPU": 0},  # whose kind Ray would ask of a metadata address
            include_dashboard=False,
            _temp_dir=folder,
            **_QUIET | (small if for_commands else {}),
        )
    except Exception as error:
        raise UserError(
            f"Ray did not start: {gist(error)}. If the machine is busy, try again later"
        ) from error


def _join(address: str, *, for_commands: bool) -> None:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or _latest_address()
    _check_address(address)
    import ray

    outcome: Future[object] = Future()

    def join() -> None:
        try:
            outcome.set_result(ray.init(address, log_to_driver=not for_commands, **_QUIET))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    if not wait([outcome], _JOIN_SECONDS).done:
        raise UserError(
            f"{address} answers, but has not let us join in {_JOIN_SECONDS:.0f} s;"
            " name the head node's own port, from a machine that is one of its nodes"
        )
    if error := outcome.exception():
        raise UserError(f"cannot join the Ray cluster at {address}: {gist(error)}") from error


def _latest_address() -> str:
    from ray._private.services import get_ray_address_from_environment

    try:
        return str(get_ray_address_from_environment("auto", None))
    except ConnectionError:
        raise UserError(f"no Ray cluster is running on this machine; {_FIX}") from None


def _check_address(address: str) -> None:
    """Refuse an address at which no gRPC server, such as Ray's head, answers an HTTP/2 greeting."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise UserError(f"{shown(address)} is not a Ray address; give the head's HOST:PORT, auto or local")
    try:
        with socket.create_connection((match[1] or match[2], int(match[3])), _ANSWER_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_GREETING)
            with connection.makefile("rb") as answer:
                if answer.read(4)[3:] == _HTTP2_SETTINGS:
                    return
        why = "something else answers there"
    except TimeoutError:
        why = f"no answer in {_ANSWER_SECONDS:.0f} s"
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or str(error)
    raise UserError(f"there is no Ray cluster at {address} ({why}); check the address, {_FIX}")


def gist(error: BaseException) -> str:
    """Return one line for an error of Ray's, which often ends in a traceback from another process."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    raised = [line for line in lines if re.match(r"[\w.]*(Error|Exception): ", line)]
    return (raised[-1] if raised else " ".join(lines))[:400].rstrip(".")
