"""Runs the probes: first those that only read, in parallel, and then those that use a GPU, one at a time."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from elbowroom._base.errors import UserError
from elbowroom._base.sizes import GIB
from elbowroom._cuda import simulator
from elbowroom._cuda.driver_errors import Fault
from elbowroom._cuda.probe import DriverInfo
from elbowroom._doctor import plan
from elbowroom._doctor.facts import (
    DeviceTest,
    Facts,
    FrameworkFacts,
    GpuFacts,
    HostFacts,
    Logind,
    NvmlFacts,
    Opener,
)
from elbowroom._doctor.probe_process import ProbeProcess
from elbowroom._enable import health
from elbowroom._model.readings import GpuReading, NvmlProcess
from elbowroom._platform import native, paths

SECONDS = 60.0  # for each probe. Eight cold GPUs, or a framework on a network disk, take half of that
_FRAMEWORKS = Path(__file__).parent / "probes" / "frameworks.py"


def gather(
    environ: Mapping[str, str], simulated: Sequence[int], *, test: bool, seconds: float = SECONDS
) -> Facts:
    with contextlib.ExitStack() as running:
        facts = _Gatherer(environ, simulated, seconds, running).facts(test)
    return replace(facts, enable=health.examine(environ)) if facts.can_govern else facts


class _Gatherer:
    def __init__(
        self,
        environ: Mapping[str, str],
        simulated: Sequence[int],
        seconds: float,
        running: contextlib.ExitStack,
    ) -> None:
        self._simulated, self._seconds, self._running = simulated, seconds, running
        self._plain = _with_absolute_paths(native.without_shim(environ))
        self._environ = self._on_simulator(simulated) if simulated else self._plain

    def facts(self, test: bool) -> Facts:
        host = self._probe("host", self._environ) if sys.platform == "linux" else None
        nvml, driver = (self._probe(name, self._environ) for name in ("nvml", "driver"))
        frameworks = self._frameworks()
        facts = Facts(
            _nvml(nvml.answer()),
            _driver(driver.answer()),
            _host(host.answer()) if host else HostFacts(),
            frameworks,
            is_simulated=bool(self._simulated),
            is_testing=test,
            can_govern=bool(host),
            visible=self._plain.get("CUDA_VISIBLE_DEVICES"),
            slurm_job=self._plain.get("SLURM_JOB_ID"),
        )
        gpus = [gpu.reading for gpu in facts.usable_gpus if not plan.obstacle(gpu.reading)]
        gpus.sort(key=lambda gpu: gpu.used_bytes)
        device_tests = {gpu.index: self._test_gpu(gpu, test) for gpu in (gpus if test else gpus[:1])}
        if not facts.can_govern:
            return replace(facts, device_tests=device_tests)
        working = next(
            (gpu for gpu in gpus if "context" in device_tests.get(gpu.index, DeviceTest()).checked), None
        )
        try:
            return replace(facts, device_tests=device_tests, shim=self._test_shim(facts, working))
        except UserError as error:
            return replace(facts, device_tests=device_tests, shim_setup_error=str(error))

    def _start(self, command: Sequence[str], environ: Mapping[str, str]) -> ProbeProcess:
        process = ProbeProcess(command, environ, self._seconds)
        self._running.callback(process.close)
        return process

    def _probe(self, name: str, environ: Mapping[str, str], **arguments: object) -> ProbeProcess:
        return self._start(
            [sys.executable, "-m", "elbowroom._doctor.probes", name, json.dumps(arguments)], environ
        )

    def _frameworks(self) -> tuple[FrameworkFacts, ...]:
        """Describe the frameworks of the Python on PATH, which is what jobs get, and of our own."""
        path = self._plain.get("PATH")
        on_path = shutil.which("python", path=path) or shutil.which("python3", path=path)
        # By folder, since every virtual environment's executable is a link to the same file.
        pythons = {
            os.path.realpath(os.path.dirname(each)): each for each in (on_path, sys.executable) if each
        }
        lists = {each: self._start([each, str(_FRAMEWORKS)], self._plain) for each in pythons.values()}
        found = [(python, name) for python in lists for name in lists[python].answer().get("installed", ())]
        probes = {each: self._start([each[0], str(_FRAMEWORKS), each[1]], self._plain) for each in found}
        return tuple(
            FrameworkFacts(name, python, **_frozen(probe.answer()))
            for (python, name), probe in probes.items()
        )

    def _test_gpu(self, gpu: GpuReading, test: bool) -> DeviceTest:
        steps = ["context", *["memory"] * test, *["arithmetic"] * (test and not self._simulated)]
        size_bytes = plan.tested_bytes(gpu, is_simulated=bool(self._simulated))
        environ = self._environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
        return DeviceTest(**self._probe("device_test", environ, steps=steps, size_bytes=size_bytes).answer())

    def _test_shim(self, facts: Facts, gpu: GpuReading | None) -> DeviceTest:
        """Test the shim. With no GPU it is only loaded, and with no driver, over the simulated one."""
        environ = dict(self._environ) if facts.usable_gpus else self._on_simulator([GIB])
        driver = facts.driver.path if facts.usable_gpus else str(simulator.libraries() / "libcuda.so.1")
        links = native.links(self._runtime(), driver)
        native.prepend(environ, "LD_LIBRARY_PATH", links)
        environ["LD_PRELOAD"] = f"{environ.get('LD_PRELOAD', '')}:{links}/{native.PRELOAD}".lstrip(":")
        if gpu:
            environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
        steps = ["load", "context"] if gpu else ["load"]
        if gpu and (facts.is_simulated or not facts.host.is_wsl):
            steps += ["registering", "parking", "overflow"]
        probe = self._probe("device_test", environ, steps=steps, runs_kernels=not facts.is_simulated)
        return DeviceTest(**probe.answer())

    def _on_simulator(self, gpus: Sequence[int]) -> dict[str, str]:
        environ = self._plain | simulator.environment(gpus, Path(self._runtime()))
        native.prepend(environ, "LD_LIBRARY_PATH", str(simulator.libraries()))
        return environ

    def _runtime(self) -> str:
        """Return the governor's runtime folder, where jobs find the shim and share the simulated GPUs."""
        folder = paths.find(self._plain, self._simulated).runtime
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot create {folder}: {error.strerror}; make room there") from None
        return folder


def _with_absolute_paths(environ: dict[str, str]) -> dict[str, str]:
    """Make the search paths absolute. Probes run in /, so that no file of the user's shadows a module."""
    environ.pop("PYTHONINSPECT", None)
    for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH"):
        if environ.get(name):
            with contextlib.suppress(FileNotFoundError):  # the current directory has been removed
                environ[name] = os.pathsep.join(map(os.path.abspath, environ[name].split(os.pathsep)))
    return environ


def _frozen(reported: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in reported.items()}


def _driver(reported: dict[str, Any]) -> DriverInfo:
    if fault := reported.get("fault"):
        return DriverInfo(fault=Fault(f"a process that loaded the driver {fault}", "see `dmesg`, and reboot"))
    found = reported["driver"]
    return DriverInfo(**_frozen(found | {"fault": found["fault"] and Fault(*found["fault"])}))


def _nvml(reported: dict[str, Any]) -> NvmlFacts:
    gpus, error = [], reported.get("error")
    for gpu in reported.get("gpus", ()):
        listed = tuple(NvmlProcess(**entry) for entry in gpu["reading"]["listed"])
        reading = GpuReading(**gpu["reading"] | {"listed": listed})
        gpus.append(GpuFacts(**_frozen(gpu | {"reading": reading})))
    return NvmlFacts(**_frozen(reported | {"gpus": gpus, "error": error and Fault(*error)}))


def _host(reported: dict[str, Any]) -> HostFacts:
    openers = [Opener(*each) for each in reported.get("openers", ())]
    logind = Logind(**_frozen(reported["logind"])) if "logind" in reported else None
    return HostFacts(**_frozen(reported | {"openers": openers, "logind": logind}))
