"""Describes a command to the governor."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import shlex
import stat
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from elbowroom._base.errors import UserError
from elbowroom._base.secrets import Secrets
from elbowroom._base.units import Size
from elbowroom._config import fingerprint
from elbowroom._config.options import Options
from elbowroom._config.settings import own_keep_seconds
from elbowroom._config.shell import background, commands
from elbowroom._jobs import program
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client
from elbowroom._protocol.schema import Submission, Submitted

if TYPE_CHECKING:
    from elbowroom._model.events import Spec

_SIZES_ITSELF = re.compile(r"(vllm|ollama|sglang|lmdeploy|text-generation-launcher|trtllm-serve)\b")
_UNREADABLE = (
    "the command changes CUDA_VISIBLE_DEVICES as it runs, so it may use another GPU than it is queued for;"
    " write the number out, or use --devices instead"
)


def current_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise UserError("the current directory has been removed; change to one that exists") from None


def argv_of(command: str | Sequence[str]) -> list[str]:
    if not isinstance(command, str):
        return list(command)
    # A line must reach bash as UTF-8, also in a locale with another encoding.
    return ["bash", "-c", os.fsdecode(command.encode(errors="surrogateescape"))]


def argv_of_spec(spec: Spec) -> list[str]:
    return shlex.split(spec.command) if spec.line is None else argv_of(background.awaited(spec.command))


def redirected_streams() -> list[tuple[int, int, int]]:
    """Return the descriptor, device and inode of our stdin and stdout, where those are files or pipes."""
    streams = []
    for descriptor in (0, 1):
        with contextlib.suppress(OSError):
            if not stat.S_ISCHR((status := os.fstat(descriptor)).st_mode):  # a terminal, or /dev/null
                streams.append((descriptor, status.st_dev, status.st_ino))
    return streams


def describe(
    command: str | Sequence[str],
    options: Options,
    environ: Mapping[str, str],
    streams: Sequence[object] = (),
    **spec: object,
) -> Submission:
    """`command` is a line for bash, or an argument vector. `streams` are its inherited redirections."""
    commands.refuse_unreachable(command, options.num_gpus)
    if options.sanitize:
        from elbowroom._jobs import debug_modes

        debug_modes.check(options, environ)
    argv, directory = argv_of(command), current_directory()
    name = commands.short_name(argv)
    family = commands.family(argv, lambda word: program.which(word, environ), directory)
    text = command if isinstance(command, str) else shlex.join(command)
    hide = Secrets.of(environ, text).hide  # only the submitter has the environment
    words = _plain_words(command) if isinstance(command, str) else argv
    own = commands.own_gpus(command)
    vram, ram = options.vram or Size(), options.ram or Size()
    return {
        "spec": {
            "command": text,
            "shown_command": "" if (shown := hide(text)) == text else shown,
            "name": hide(name),
            "directory": directory,
            "label": options.label and hide(options.label),
            "exact_key": hashlib.sha256(ascii((family, directory, words)).encode()).hexdigest()[:32],
            "family_key": family,
            "fingerprint": fingerprint.fingerprint(words, directory, environ, streams),
            "vram_bytes": vram.bytes,
            "vram_fraction": vram.fraction,
            "ram_bytes": ram.bytes,
            "alone": options.alone,
            "share": options.share,
            "service": options.service,
            "sizes_itself": bool(_SIZES_ITSELF.match(name)),
            "max_wait": None if math.isinf(options.max_wait) else options.max_wait,
            "idle_after": None if math.isinf(options.idle_after) else options.idle_after,
            "restartable": options.restartable,
            "allow_duplicate": options.allow_duplicate,
            "priority": options.priority,
            "after": options.after,
            "timeout": None if math.isinf(options.timeout) else options.timeout,
            "debug": options.debug,
            "sanitize": options.sanitize,
            "keep_seconds": own_keep_seconds(environ),
            **spec,
        },
        "placement": {
            "variable": environ.get("CUDA_VISIBLE_DEVICES") if own.variable is None else own.variable,
            "is_pinned": bool(own.variable),
            "devices": options.devices,
            "num_gpus": options.num_gpus,
            "ram_fraction": ram.fraction,
        },
        "by_bus": environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" if own.by_bus is None else own.by_bus,
    }


def _plain_words(line: str) -> list[str]:
    """A line that needs nothing of the shell is the same job as its words under `run`."""
    return line.split() if re.fullmatch(r"[\w@%+=:,./ -]+", line) else [line]


def notes(command: str | Sequence[str]) -> list[str]:
    return [_UNREADABLE] if commands.own_gpus(command).is_unreadable else []


def submit(
    client: Client, jobs: list[Submission], batch: int | None = None, last_stage: int = 0
) -> Submitted:
    capacity = client.settings.capacity_bytes
    return client.ask(requests.Submit(jobs=jobs, capacity_bytes=capacity, batch=batch, last_stage=last_stage))


def check(client: Client, jobs: list[Submission], batch: int | None) -> Submitted:
    """Return the refusals that `submit` would bring."""
    capacity = client.settings.capacity_bytes
    return client.ask(requests.Submit(jobs=jobs, capacity_bytes=capacity, batch=batch, check_only=True))
