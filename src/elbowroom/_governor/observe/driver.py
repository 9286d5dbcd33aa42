"""Whether CUDA works on this machine, and where its driver is."""

from __future__ import annotations

import os
from collections.abc import Sequence

from elbowroom._core.state import State
from elbowroom._cuda import probe
from elbowroom._cuda.nvml import Gpus
from elbowroom._protocol.schema import Machine

_NO_GPU = "this machine has no NVIDIA GPU, so jobs are governed by host RAM and CPU load alone."
_WSL = "under WSL even oversized allocations succeed, so jobs are queued, but never wait once they run."


class DriverStatus:
    def __init__(self, state: State, gpus: Gpus, *, simulated: bool) -> None:
        self._state, self._gpus = state, gpus
        self._queue_only = not simulated and "microsoft" in os.uname().release.lower()
        self._probed = probe.DriverInfo()
        self._said: set[str] = set()

    def check(self) -> str | None:
        """Probe the driver unless it is known to work, and return its fault."""
        if self._state.gpus and not self._probed.order:
            self._probed = probe.probe()
        return self.fault

    @property
    def fault(self) -> str | None:
        fault = self._probed.fault if self._state.gpus else self._gpus.fault
        return str(fault) if fault else None

    def order(self, *, by_bus: bool) -> Sequence[str]:
        """Return the UUIDs in the order in which CUDA_VISIBLE_DEVICES numbers them."""
        return list(self._state.gpus) if by_bus or not self._probed.order else self._probed.order

    def machine(self) -> Machine:
        return {"gpus": len(self._state.gpus), "driver": None if self._queue_only else self._probed.path}

    def take_notices(self) -> list[str]:
        """Return what limits the governing on this machine, the first time only."""
        notices = {_NO_GPU} if not self._state.gpus else {_WSL} if self._queue_only else set()
        notices -= self._said
        self._said |= notices
        return list(notices)
