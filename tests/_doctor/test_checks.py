"""Facts in, findings out."""

import random
from dataclasses import replace

import pytest

from elbowroom._base.sizes import GIB, MIB
from elbowroom._cuda import driver_errors
from elbowroom._cuda.probe import DriverInfo
from elbowroom._doctor import plan
from elbowroom._doctor.checks import judge
from elbowroom._doctor.display import render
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
from elbowroom._model.readings import GpuReading, NvmlProcess

READING = GpuReading("GPU-a", 0, "H100", 80 * GIB, 0, 80 * GIB)
GPU = GpuFacts(READING, (9, 0), True, 0, 0, False, False, 35, 345, 1980, 1, 700_000, 700_000)
TORCH = FrameworkFacts("PyTorch", "/env/bin/python", "2.8", True, (12, 8), ("sm_80", "sm_90"), 1)
SESSION = "/user.slice/user-1000.slice/session-4.scope"
SERVICE = "/user.slice/user-1000.slice/user@1000.service/app.slice/terminal.scope"


def passed(*steps, **rest):
    return DeviceTest(
        **{"checked": dict.fromkeys(steps, GIB), "wrong": dict.fromkeys(steps, 0), "step": steps[-1]} | rest
    )


HEALTHY = Facts(
    NvmlFacts("570.86", (12, 8), (GPU,)),
    DriverInfo("/usr/lib/libcuda.so.1", ("GPU-a",)),
    HostFacts(
        shm_bytes=(64 * GIB, 64 * GIB), user="ann", cgroup=SESSION, logind=Logind(False), toolkit=(12, 4)
    ),
    (TORCH,),
    {0: passed("context", "memory", "arithmetic")},
    passed("load", "context", "parking", "overflow"),
    is_testing=True,
)


def changed(part, **fields):
    def change(facts):
        if part == "facts":
            return replace(facts, **fields)
        if part == "framework":
            return replace(facts, frameworks=(replace(TORCH, **fields),))
        if part in ("gpu", "reading"):
            gpu = facts.nvml.gpus[0] if facts.nvml.gpus else GPU
            gpu = replace(gpu, **fields if part == "gpu" else {"reading": replace(READING, **fields)})
            return replace(facts, nvml=replace(facts.nvml, gpus=(gpu,)))
        return replace(facts, **{part: replace(getattr(facts, part), **fields)})

    return change


def held(*listed, used_bytes=None):
    used_bytes = used_bytes or sum(entry.bytes for entry in listed)
    return {"listed": listed, "used_bytes": used_bytes, "free_bytes": 80 * GIB - used_bytes}


def on_gpu(found):
    return changed("facts", device_tests={0: found})


MINE, THEIRS = NvmlProcess(7, GIB, user="ann", mine=True), NvmlProcess(8, GIB, user="bob")
DISPLAY = NvmlProcess(9, 200 * MIB, display=True, user="root")


def stopped_at(step, **how):
    steps = list(HEALTHY.shim.checked)
    return changed("facts", shim=passed(*steps[: steps.index(step)], step=step, **how))


def without_overflow(change):
    return lambda facts: stopped_at("overflow", error="no", code=1)(change(facts))


CASES = [
    (changed("nvml", gpus=(), error=driver_errors.of_nvml(18, True)), "driver", "problem", "Reboot"),
    (changed("nvml", fault="gave no answer in 60 s"), "driver", "problem", "journalctl"),
    (changed("nvml", error=driver_errors.of_nvml(15, True)), "driver", "problem", "A GPU cannot be used"),
    (changed("nvml", gpus=()), "driver", "warning", "ELBOWROOM_SIMULATE"),
    (
        changed(
            "facts", driver=DriverInfo("/x/stubs/libcuda.so.1", code=34, fault=driver_errors.of_cuda(34))
        ),
        "cuda",
        "problem",
        "/x/stubs",
    ),
    (
        changed("facts", driver=DriverInfo(code=100, fault=driver_errors.of_cuda(100)), visible=""),
        "cuda",
        "warning",
        "hides every GPU",
    ),
    (
        changed("facts", driver=DriverInfo(code=100, fault=driver_errors.of_cuda(100))),
        "cuda",
        "problem",
        "permissions",
    ),
    (changed("facts", visible="0,7"), "cuda", "warning", "shows 1 of 1"),
    (changed("host", toolkit=(13, 0)), "toolkit", "warning", "only CUDA 12.8"),
    (changed("host", toolkit=(11, 8)), "toolkit", "warning", "extensions"),
    (changed("framework", cuda=(13, 0), devices=0), "framework", "problem", "a build for CUDA 12"),
    (changed("framework", cuda=(12, 9)), "framework", "ok", "suits"),
    (changed("framework", has_cuda=False, cuda=None), "framework", "warning", "CUDA build"),
    (changed("framework", devices=0), "framework", "problem", "finds no GPU"),
    (changed("framework", conflict="a and b clash"), "framework", "problem", "Uninstall"),
    (changed("framework", fault="crashed (Aborted)"), "framework", "problem", "Reinstall"),
    (changed("framework", fault="gave no answer in 60 s", timed_out=True), "framework", "warning", "again"),
    (
        changed("framework", error="ImportError: libcudnn.so.9: cannot open shared object file"),
        "framework",
        "problem",
        "It needs cuDNN 9. Install that",
    ),
    (changed("host", shm_bytes=(64 * MIB, 64 * MIB)), "shared-memory", "warning", "--shm-size"),
    (changed("host", shm_bytes=(GIB, GIB - MIB)), "shared-memory", "ok", "1.0 GiB"),
    (changed("host", shm_bytes=(64 * GIB, MIB)), "shared-memory", "warning", "Delete"),
    (changed("host", shm_bytes=None), "shared-memory", "problem", "tmpfs"),
    (changed("host", logind=Logind(True)), "logout", "warning", "systemd-run"),
    (changed("host", logind=Logind(True), lingers=True), "logout", "warning", "systemd-run"),
    (changed("host", logind=Logind(True), user="root"), "logout", "ok", "does not kill"),
    (changed("host", logind=Logind(True, exempt=("ann",))), "logout", "ok", "does not kill"),
    (changed("host", logind=Logind(True, only=("bob",))), "logout", "ok", "does not kill"),
    (changed("host", logind=Logind(False, only=("ann",))), "logout", "warning", "would kill"),
    (changed("host", logind=None), "logout", "skipped", "does not say"),
    (changed("host", cgroup=SERVICE), "logout", "warning", "enable-linger"),
    (changed("host", cgroup=SERVICE, lingers=True), "logout", "ok", "outlive"),
    (changed("facts", slurm_job="41"), "logout", "ok", "allocation 41"),
    (changed("host", is_wsl=True), "host", "warning", "--vram"),
    (changed("host", fault="gave no answer in 60 s"), "host", "problem", "hung"),
    (changed("host", openers=(Opener(5, "nv\x1btop"),)), "holders", "ok", "pid 5"),
    (changed("reading", mode="exclusive"), "compute-mode", "warning", "-i 0 -c DEFAULT"),
    (changed("reading", mode="prohibited"), "compute-mode", "problem", "-i 0 -c DEFAULT"),
    (changed("reading", mode="mig"), "compute-mode", "warning", "MIG"),
    (changed("reading", **held(MINE, DISPLAY)), "holders", "ok", "pid 9 (root, display, 200 MiB)"),
    (changed("reading", **held(THEIRS)), "holders", "warning", "--share"),
    (changed("reading", **held(used_bytes=9 * GIB)), "holders", "warning", "cannot be seen from here (9.0"),
    (changed("reading", **held(replace(MINE, bytes=79 * GIB))), "holders", "warning", "left over"),
    (changed("gpu", uncorrected_errors=2), "ecc", "problem", "reset"),
    (changed("gpu", repair_has_failed=True), "ecc", "problem", "vendor"),
    (changed("gpu", repair_is_pending=True), "ecc", "warning", "reset"),
    (changed("gpu", corrected_errors=3), "ecc", "ok", "corrected 3"),
    (changed("gpu", corrected_errors=5000), "ecc", "warning", "5,000"),
    (changed("gpu", has_ecc=False), "ecc", "skipped", "ECC is off"),
    (changed("gpu", throttles=0x48), "clocks", "warning", "fans"),
    (changed("gpu", throttles=0x88), "clocks", "warning", "power supply"),
    (changed("gpu", throttles=0x4), "clocks", "ok", "345 of 1980 MHz and 35 C"),
    (changed("gpu", power_limit_milliwatts=350_000), "clocks", "warning", "-pl 700"),
    (
        on_gpu(passed("context", "memory", wrong={"context": 0, "memory": 3})),
        "memory-test",
        "problem",
        ": 3.",
    ),
    (on_gpu(passed("context", step="memory", fault="crashed")), "memory-test", "problem", "crashed"),
    (on_gpu(passed("context", step="memory", fault="crashed")), "arithmetic-test", "skipped", "earlier"),
    (changed("facts", shim_setup_error="no parts; install it"), "shim", "problem", "install it"),
    (changed("facts", shim=passed("load", step="context", fault="crashed")), "shim", "problem", "LD_PRELOAD"),
    (stopped_at("parking", error="no", code=801), "parking", "warning", "virtual-memory API"),
    (stopped_at("parking", error="no", code=801), "overflow", "skipped", "earlier step"),
    (stopped_at("parking", fault="crashed"), "parking", "problem", "NO_PARK"),
    (changed("shim", wrong={"parking": 1, "overflow": 0}), "parking", "problem", "NO_PARK"),
    (changed("shim", wrong={"parking": 0, "overflow": 1}), "overflow", "problem", "NO_PARK"),
    (stopped_at("overflow", fault="crashed"), "parking", "ok", "intact"),
    (stopped_at("overflow", fault="crashed"), "overflow", "warning", "NUMA support"),
    (without_overflow(changed("host", is_container=True)), "overflow", "warning", "--cap-add SYS_NICE"),
    (without_overflow(changed("nvml", cuda=(12, 0))), "overflow", "warning", "driver 535 or later. Jobs"),
]


def test_a_healthy_machine_has_every_check_and_passes_them():
    findings = judge(HEALTHY)
    assert {finding.status for finding in findings} == {"ok"}
    assert len({finding.check for finding in findings}) == len(findings) == 17


@pytest.mark.parametrize(
    ("change", "check", "status", "words"), CASES, ids=[" ".join(case[1:]) for case in CASES]
)
def test_each_finding(change, check, status, words):
    finding = next(each for each in judge(change(HEALTHY)) if each.check == check)
    assert finding.status == status
    assert words in f"{finding.summary} {finding.fix}"


def test_nouveau_is_named():
    facts = changed("nvml", gpus=(), error=driver_errors.of_nvml(12, True))(
        changed("host", has_nouveau=True)(HEALTHY)
    )
    assert "nouveau" in judge(facts)[0].summary


@pytest.mark.parametrize(
    ("capability", "cuda", "built", "status", "words"),
    [
        ((8, 9), (12, 1), "sm_80 sm_86 sm_90", "ok", "suits"),
        ((8, 0), (12, 1), "sm_86 sm_90", "problem", "only for sm_86, sm_90"),
        ((12, 0), (12, 4), "sm_80 sm_90", "problem", "CUDA 12.8 or later"),
        ((12, 0), (12, 4), "sm_80 compute_90", "warning", "PTX"),
        ((12, 0), (12, 4), "compute_90a", "problem", "sm_120"),
        ((10, 3), (12, 8), "sm_100a", "problem", "sm_103"),
        ((10, 3), (12, 9), "sm_100f", "ok", "suits"),
        ((12, 0), (12, 4), "", "warning", "newer than that CUDA"),
        ((12, 0), (12,), "", "ok", "suits"),
        ((3, 7), (12, 1), "", "problem", "a build for CUDA 11"),
    ],
)
def test_architectures(capability, cuda, built, status, words):
    facts = changed("framework", cuda=cuda, architectures=tuple(built.split()))(HEALTHY)
    [finding] = [
        each for each in judge(changed("gpu", capability=capability)(facts)) if each.check == "framework"
    ]
    assert finding.status == status
    assert words in f"{finding.summary} {finding.fix}"


def test_faults_in_any_mixture_get_a_fix_each_and_print_safely():
    rng = random.Random(0)
    for _ in range(300):
        facts = HEALTHY
        for change, *_ in rng.sample(CASES, 5):
            facts = change(facts)
        findings = judge(facts)
        assert all(each.fix for each in findings if each.status in ("warning", "problem")), facts
        assert render(findings, {0: "H100"}, 80).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("fields", "tested_bytes"),
    [
        ({}, 8 * GIB),
        (held(DISPLAY), 8 * GIB),
        (held(MINE), 128 * MIB),
        ({"total_bytes": 4 * GIB, "free_bytes": 4 * GIB}, 2 * GIB),
        (held(THEIRS), None),
        (held(NvmlProcess(3, GIB)), None),
        (held(used_bytes=9 * GIB), None),
        (held(replace(MINE, bytes=79 * GIB)), None),
        (held(MINE) | {"mode": "exclusive"}, None),
    ],
)
def test_nobodys_work_is_put_at_risk(fields, tested_bytes):
    gpu = replace(READING, **fields)
    assert (None if plan.obstacle(gpu) else plan.tested_bytes(gpu, is_simulated=False)) == tested_bytes


def test_the_memory_test_is_not_advised_to_one_who_is_running_it():
    facts = changed("gpu", has_ecc=False)(HEALTHY)
    idle, testing = (
        next(each.fix for each in judge(replace(facts, is_testing=flag)) if each.check == "ecc")
        for flag in (False, True)
    )
    assert "--test" in idle and testing is None
