"""Whether CUDA works on this machine, where its driver is, and which GPUs can map host RAM."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from elbowroom._core.state import State
from elbowroom._cuda import probe, simulator
from elbowroom._cuda.nvml import Gpus
from elbowroom._model.readings import GpuReading
from elbowroom._platform import host
from elbowroom._protocol.schema import Machine

_NO_GPU = "this machine has no NVIDIA GPU, so jobs are governed by host RAM and CPU load alone."


class DriverStatus:
    def __init__(self, state: State, gpus: Gpus, *, simulated: bool) -> None:
        self._state, self._gpus, self.is_simulated = state, gpus, simulated
        self._is_wsl = os.environ.get(simulator.MACHINE) == "wsl" if simulated else host.is_wsl()
        self._probed = probe.DriverInfo()
        self._probe: probe.Probe | None = None
        self._said: set[str] = set()

    def check(self) -> str | None:
        """Probe the driver unless it is known to work, and return its fault."""
        if self._state.gpus and not self._probed.order:
            running = self._running_probe()
            self._probed = running.info()
            if not self._probed.order:  # a driver may be repaired while we run
                running.close()
                self._probe = None
        return self.fault

    def with_capabilities(self, gpus: tuple[GpuReading, ...], *, is_used: bool) -> tuple[GpuReading, ...]:
        """Add what the probe has found so far. The first process to use a GPU starts it, if no job has."""
        if self._is_wsl:  # the GPU is Windows's, whose own use of it is not listed
            return tuple(replace(gpu, memory="paged", has_display=True) for gpu in gpus)
        if not (is_used or self._probe) or any(gpu.overcommits for gpu in gpus):
            return gpus
        mapping = self._running_probe().mapping_host_ram()
        return tuple(replace(gpu, maps_host_ram=gpu.uuid in mapping) for gpu in gpus)

    def _running_probe(self) -> probe.Probe:
        self._probe = self._probe or probe.Probe(probe.INITIALISE, probe.MAP_HOST_RAM)
        return self._probe

    @property
    def fault(self) -> str | None:
        fault = self._probed.fault if self._state.gpus else self._gpus.fault
        return str(fault) if fault else None

    def order(self, *, by_bus: bool) -> Sequence[str]:
        """Return the UUIDs in the order in which CUDA_VISIBLE_DEVICES numbers them."""
        return list(self._state.gpus) if by_bus or not self._probed.order else self._probed.order

    def machine(self) -> Machine:
        return {
            "gpus": list(self._state.gpus),
            "fastest_first": list(self._probed.order),
            "exclusive": [uuid for uuid, gpu in self._state.gpus.items() if gpu.takes_one_process],
            "driver": self._probed.path,
        }

    def take_notices(self) -> list[str]:
        """Return what limits the governing on this machine, the first time only."""
        notices = set() if self._state.gpus else {_NO_GPU}
        notices -= self._said
        self._said |= notices
        return list(notices)
