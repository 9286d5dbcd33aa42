"""A supervisor's side of MPS: attaches each attempt at its job, watches it, and judges it.

A fatal fault reaches every client, and the server's log names whichever met it first. So all of them run
again without MPS, where only the culprit fails.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._base.messages import say
from elbowroom._base.visible_devices import VISIBLE
from elbowroom._config.shell import commands
from elbowroom._flight import notes
from elbowroom._jobs.mps import policy
from elbowroom._jobs.mps.daemon import PrivateDaemon
from elbowroom._platform import mps, procfs
from elbowroom._protocol import requests
from elbowroom._protocol.client import BRIEF_SECONDS, Client
from elbowroom._protocol.schema import Machine

_MOST_CHECK_SECONDS = 30.0


class Plan(NamedTuple):
    """What a job of `batch --mps` is to run on, or why it cannot have a private daemon."""

    gpu: str
    obstacle: str | None
    may_rerun: bool


def plan_for(spec: Mapping[str, Any], gpus: Sequence[str], machine: Machine) -> Plan | None:
    if not (spec.get("mps") and gpus):
        return None
    own, is_exclusive = commands.own_gpus(spec["command"]), gpus[0] in machine["exclusive"]
    is_script = bool(spec.get("program_gpus"))
    may_rerun = spec["restartable"] and not is_script
    obstacle = policy.obstacle(
        gpus, own, is_exclusive=is_exclusive, is_restartable=may_rerun, is_script=is_script
    )
    return Plan(gpus[0], obstacle, may_rerun)


class Session:
    def __init__(self, client: Client, job: int, title: str, plan: Plan) -> None:
        self._client, self._job, self._title, self._gpu = client, job, title, plan.gpu
        self._obstacle, self._may_rerun = plan.obstacle, plan.may_rerun
        self._daemon: PrivateDaemon | None = None
        self._control: mps.Daemon | None = None  # while an attempt runs under MPS
        self._is_rerun = self._is_suspect = self._is_hit = False

    @property
    def is_guest(self) -> bool:
        """Whether the attempt's daemon is not ours. A rerun cannot avoid that one, so it runs alone."""
        return self._control is not None and self._daemon is None

    def attach(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return the environment for the next attempt."""
        self._began_at = self._check_at = time.time()
        self._misses = 0
        if self._is_rerun:
            return environ
        try:
            if mps.has_daemon(environ) and mps.Daemon(environ).ask("get_server_list") is not None:
                self._control = mps.Daemon(environ) if self._may_rerun else None
                self._tell("an MPS daemon is running already, so jobs use that one.", once=True)
                return environ
            if not shutil.which(mps.CONTROL, path=environ.get("PATH")):
                raise OSError(f"{mps.CONTROL} is not on PATH; it comes with NVIDIA's driver")
            if self._obstacle:
                raise OSError(self._obstacle)
            self._daemon = PrivateDaemon(self._client.places.runtime, self._gpu, environ)
        except OSError as error:
            self._tell(f"running without MPS: {error}.", once=True)
            return environ
        self._control = self._daemon.control
        # The daemon numbers its GPU 0. A client that missed the daemon must not take that for another GPU.
        visible = {} if environ.get(VISIBLE, "0") == "0" else {VISIBLE: self._gpu}
        return {**environ, **visible, mps.PIPE_VARIABLE: self._daemon.folder}

    def watch(self) -> bool:
        """Look at the running attempt, and return whether it has lost its contexts to a fault."""
        if self._daemon and self._daemon.has_faulted():
            self._is_hit = self._is_hit or self._has_used_gpu()
        elif self._control and (now := time.time()) >= self._check_at:
            self._check_at = now + min((now - self._began_at) / 10, _MOST_CHECK_SECONDS)
            with contextlib.suppress(UserError, TimeoutError):
                self._check_attachment(self._control)
        return self._is_hit

    def _check_attachment(self, control: mps.Daemon) -> None:
        """Say so if the job uses the GPU but is no client: CUDA does that without a word."""
        if not self._client.ask(requests.GetJob(job=self._job), BRIEF_SECONDS)["gpu_bytes"]:
            self._misses = 0
        elif any(os.getpid() in procfs.ancestors(pid) for pid in control.clients()):
            self._check_at = math.inf
        elif self._misses:  # the first miss may be a process that has just ended
            self._check_at = math.inf
            self._tell(f"{self._title} did not reach the MPS daemon, and runs without MPS.")
        else:
            self._misses = 1

    def _has_used_gpu(self) -> bool:
        try:
            return self._client.ask(requests.GetJob(job=self._job), BRIEF_SECONDS)["peak_bytes"] != 0
        except UserError:
            return True

    def must_rerun(self, *, failed: bool) -> bool:
        """Judge an attempt that has ended, and say what follows from that.

        After a fault not even success counts, since a program may catch the error and go on.
        """
        found = notes.read(self._client.places.flight(self._job))
        calls = [call for call in found.calls if call.at >= self._began_at]
        sticky_codes = {call.code for call in calls if call.is_sticky}
        if not self._control:
            if self._is_suspect and policy.may_be_anothers(sticky_codes):
                self._tell(f"{self._title} has a fatal GPU fault by itself too, so it is the culprit.")
            self._is_suspect = False
            return False
        self._check_at = math.inf
        self._is_suspect = self.watch() or policy.may_be_anothers(sticky_codes)
        self._is_rerun = self._is_suspect or (failed and policy.was_refused({call.code for call in calls}))
        if self._is_rerun:
            why = (
                "a fatal GPU fault reached all that shared its GPU" if self._is_suspect else "MPS refused it"
            )
            self._tell(f"{self._title} is run again {'alone' if self.is_guest else 'without MPS'}: {why}.")
        return self._is_rerun

    def detach(self) -> None:
        if self._daemon:
            self._daemon.leave()
        self._daemon, self._control, self._is_hit = None, None, False

    def _tell(self, text: str, *, once: bool = False) -> None:
        say(text)
        self._client.tell(requests.TellBatch(job=self._job, text=text, once=once))
